"""What ``compare`` says of a wrong kernel, and of a test that is declared wrongly."""

import numpy as np
from parameterized import parameterized

from optest import CheckError, compare, get_op
from optest.report import journal
from tests.compare.helpers import Compared, TorchCase, chopped, custom, normal, running_sum, tensor, widened
from tests.support.markers import needs

# Tolerances, and what only OpTest and gradcheck have.
BAD_ADVICE = (
    r"max_relative_error|[ar]tol|tolerance|self\.|check_grad|check_output|register_op|no_grad_set|no_check_set"
    r"|numeric_grad_delta|user_defined|dtypes=|exhaustive|ties=|numerically_differentiable|output_dtype"
)


def sine(x):
    return np.sin(x)


def total(x):
    return x.sum(-1)


def scaled_at(shape, where, factor):
    gain = np.ones(shape)
    gain[where] = factor
    return gain


class Explained(Compared):
    def explains(self, cause, *arguments, **options):
        entries = []
        with journal.listening(entries.append):
            self.message = message = self.rejects("", *arguments, **options)
        failure = entries[0].result.failure
        self.assertRegex(failure.cause or "", cause, message)
        self.assertIn(f"  cause: {failure.cause}\n", message)
        self.assertIn(f"{failure.tensor}[{', '.join(map(str, failure.index))}]", message)
        self.assertRegex(message, r"got \S+, expected \S+")
        self.assertRegex(message, r"rms error \S+ relative, where the reference's own in \w+ is \d")
        self.assertIn(f"  extent: {failure.extent}\n", message)
        self.assertGreater(failure.error_map().max(), 0)
        self.assertNotRegex(message, BAD_ADVICE)
        self.assertLessEqual(len(message.splitlines()), 20)
        return failure

    def refuses(self, pattern, *arguments, **options):
        with self.assertRaisesRegex((TypeError, ValueError), pattern) as caught:
            compare(*arguments, **options)
        self.assertNotIsInstance(caught.exception, CheckError)
        self.assertNotRegex(str(caught.exception), BAD_ADVICE)


class TestOutputs(Explained):
    def test_gross_factor(self):
        x = normal(32, 48, dtype="float16")
        failure = self.explains(r"factor.* 2 times", widened(sine, 2), sine, x)
        self.assertEqual(failure.actual, widened(sine, 2)(x)[failure.index])
        self.assertAlmostEqual(failure.expected, np.sin(float(x[failure.index])), 3)
        self.assertAlmostEqual(failure.errors.kernel, 1, 2)
        self.assertLess(failure.errors.reference, 2**-9)

    def test_one_slice(self):
        x, gain = normal(4, 8, 64, dtype="bfloat16"), scaled_at((4, 8, 64), np.s_[:, 5], 1.5)
        failure = self.explains(r"out\[:, 5(, :)?\]", widened(lambda x: np.sin(x) * gain), sine, x)
        self.assertEqual((failure.index[1], failure.error_map().sum((0, 2)).argmax()), (5, 5))

    def test_one_slice_slightly(self):
        x, gain = normal(8, 2048, dtype="bfloat16"), scaled_at((8, 2048), 5, 1.012)
        failure = self.explains(r"out\[5(, :)?\]", widened(lambda x: np.sin(x) * gain), sine, x)
        self.assertEqual(failure.index[0], 5)

    def test_tail_of_the_tensor(self):
        x, gain = normal(1000, dtype="float16"), scaled_at(1000, np.s_[896:], 0)
        failure = self.explains(r"last 104|896:", widened(lambda x: np.sin(x) * gain), sine, x)
        self.assertIn("104 of 1,000", failure.extent)
        self.assertGreater(failure.error_map()[896:].mean(), 100 * failure.error_map()[:896].mean())

    @parameterized.expand(["float32", "bfloat16"])
    def test_tail_of_a_sum(self, dtype):
        self.explains(
            r"tail.*(128|-5):", widened(lambda x: total(x[:, :128])), total, normal(48, 133, dtype=dtype)
        )

    @parameterized.expand([("float16",) * 2, ("bfloat16",) * 2, ("float32", "bfloat16")])
    def test_accumulator(self, dtype, accumulator):
        self.explains("accumulat", lambda x: running_sum(x, accumulator), total, normal(64, 512, dtype=dtype))

    def test_truncation(self):
        kernel = lambda x: chopped(np.sin(x.astype("float32")), 7).astype(x.dtype)
        self.explains("truncat|towards? zero", kernel, sine, normal(64, 64, dtype="bfloat16"))

    def test_tf32(self):
        pair = normal(32, 96, dtype="float32"), normal(96, 48, dtype="float32", seed=1)
        kernel = lambda a, b: chopped(a, 10) @ chopped(b, 10)
        self.explains("TF32", kernel, np.matmul, pair, precision="float32")

    def test_a_little_noise_is_not_called_bfloat16(self):
        x = normal(32, 64, dtype="float16")
        noisy = lambda above: widened(
            lambda x: np.tanh(x) + 0.005 * (np.cos(1e5 * x) > above) * np.sign(x - 0.7)
        )
        for above, is_named in ((0.9999, False), (0.98, True)):
            message = self.rejects("out", noisy(above), np.tanh, x)
            self.assertEqual('precision="bfloat16"' in message, is_named, message)

    def test_no_cause_is_made_up(self):
        x = normal(32, 48, dtype="float16")
        message = self.rejects("", widened(lambda x: np.sin(x) + 0.1 * np.cos(x)), sine, x)
        self.assertNotRegex(message, f"cause:|precision=|{BAD_ADVICE}")

    @parameterized.expand([("function", sine), ("op", get_op("sin"))])
    def test_gradient(self, _, reference):
        slope = widened(lambda dout, out, x: dout * np.cos(x), 0.5)
        x = normal(32, 48, dtype="float16")
        self.explains(r"factor.* (0\.5|1/2)", widened(sine), reference, x, backward=slope)


class TestTorch(Explained, TorchCase):
    def wrong_gradient(self, change):
        """sin(x), whose float32 gradient goes through ``change`` before it is rounded."""
        apply = custom(lambda x: x.sin(), lambda d, x: change(d.float() * x.float().cos()).to(x.dtype))
        return lambda x: apply(x), lambda x: x.sin(), tensor(64, 64, dtype="bfloat16")

    def test_factor_below_one_rounding(self):
        kernel, x = lambda x: (x.float().sin() * 1.003).to(x.dtype), tensor(128, 128, dtype="bfloat16")
        self.explains(r"factor.* 1\.00(3|2[5-9])", kernel, lambda x: x.sin(), x)

    def test_factor_in_a_gradient(self):
        self.explains(r"factor.* 1\.00[56]", *self.wrong_gradient(lambda dx: dx * 1.006))

    def test_one_slice_of_a_gradient(self):
        change = lambda dx: dx * dx.new_tensor(scaled_at((64, 64), np.s_[:, 9], -1))
        failure = self.explains(r"x\[:, 9\]", *self.wrong_gradient(change))
        self.assertEqual(failure.error_map().sum(0).argmax(), 9)

    def test_truncated_gradient(self):
        change = lambda dx: dx.new_tensor(chopped(dx.numpy(), 7))
        self.explains("truncat|towards? zero", *self.wrong_gradient(change))

    @parameterized.expand([("accumulat", lambda d: sum(d)), ("tail", lambda d: d[:512].sum(0))])
    def test_gradient_of_a_bias(self, cause, reduce):
        add, arguments = lambda x, b: x + b, (tensor(520, 64, dtype="bfloat16"), tensor(64, dtype="bfloat16"))
        apply = custom(add, lambda dout, x, b: (dout.clone(), reduce(dout)))
        self.assertEqual(self.explains(cause, lambda x, b: apply(x, b), add, arguments).tensor, "b")

    def test_tf32(self):
        cut = lambda x: x.new_tensor(chopped(x.detach().numpy(), 10))
        pair = tensor(32, 96), tensor(96, 48, seed=1)
        self.explains(
            "TF32", lambda a, b: cut(a) @ cut(b), lambda a, b: a @ b, pair, precision="float32", modes=[]
        )
        self.assertNotIn('precision="tf32"', self.message)

    def test_advice_on_the_contract(self):
        x, sine = tensor(9, 7), lambda x: x.sin()
        strides = custom(sine, lambda dout, x: dout.as_strided((9, 7), (7, 1)) * x.cos())
        message = self.rejects("contiguous", strides, sine, x)
        message += self.rejects("in_place", custom(sine, lambda dout, x: dout.mul_(x.cos())), sine, x)
        self.assertNotRegex(message, BAD_ADVICE)


class BadReferences:
    """A subclass gives ``x``, the module ``xp``, ``cast`` and the ``options`` that give a gradient."""

    def blames_the_reference(self, pattern, reference, kernel=None):
        self.refuses(f"(?s)(?=.*reference)(?=.*({pattern}))", kernel or self.xp.sin, reference, self.x)

    def test_raises(self):
        def reference(x):
            raise RuntimeError("no such table")

        self.blames_the_reference("no such table", reference)

    def test_asserts(self):
        def reference(x):
            raise AssertionError("needs three axes")

        self.blames_the_reference("needs three axes", reference)

    def test_signature(self):
        self.blames_the_reference("argument", lambda x, w: x * w)

    def test_not_finite(self):
        self.blames_the_reference("finite|NaN", lambda x: x * np.nan)
        self.blames_the_reference("finite|inf", lambda x: x * np.inf)

    def test_not_finite_in_places(self):
        self.blames_the_reference("finite|NaN", lambda x: self.xp.where(x > 0, x, np.nan), lambda x: x * 1)

    def test_shape(self):
        self.blames_the_reference("shape", lambda x: self.xp.sin(x).T)
        self.blames_the_reference("shape", lambda x: self.xp.sin(x)[None])

    def test_count(self):
        self.blames_the_reference("output", lambda x: (self.xp.sin(x), x * 2))
        self.blames_the_reference("output", self.xp.sin, lambda x: (self.xp.sin(x), x * 2))
        self.blames_the_reference("no tensor|None", lambda x: None)

    def test_nesting(self):
        self.blames_the_reference("nest|out", lambda x: (x * 2, (x * 3,)), lambda x: (x * 2, x * 3))
        self.blames_the_reference("nest|out", lambda x: {"a": x * 2}, lambda x: {"b": x * 2})

    @parameterized.expand(
        [
            ("modes", ["revers"], "unknown mode 'revers'.*'reverse'"),
            ("modes", ["vmpa"], "vmap"),
            ("precision", "tf23", "unknown precision 'tf23'.*'tf32'"),
            ("precision", "int8", "precision"),
            ("output_names", ["ot"], "unknown output 'ot'.*'out'"),
            ("inputs_to_check", ["y"], "unknown input 'y'.*'x'"),
            ("in_place", ["dot"], "unknown.*'dot'.*'dout'"),
            ("order", 3, "order"),
            ("max_calls", 0, "max_calls"),
            ("precison", "tf32", "did you mean 'precision'"),
        ]
    )
    def test_option(self, name, value, pattern):
        sine = lambda x: self.xp.sin(x)
        self.refuses(pattern, sine, sine, self.x, **{name: value}, **self.options)

    def test_name_of_an_op(self):
        self.refuses("reference must be", self.xp.sin, "sin", self.x)

    def is_weak(self, kernel, reference, x):
        with self.weak("reference is itself off|cannot resolve|zeros would have passed") as caught:
            compare(kernel, reference, x)
        self.assertNotRegex(str(caught.warning), BAD_ADVICE)

    def test_ill_conditioned(self):
        wave = lambda x: self.xp.sin(x * 1.1e7)
        self.is_weak(wave, wave, self.x)

    @parameterized.expand(["float32", "float64"])
    def test_too_inaccurate(self, dtype):
        # A NumPy reference that is coarser than this in float32 is taken to round on purpose.
        shift = 2e15 if dtype == "float64" else 3e3 if self.xp is np else 3e6
        cancelling = lambda x: (self.cast(x, dtype) + shift) - shift
        self.is_weak(lambda x: x * 1, cancelling, self.cast(self.x, dtype))


class TestBadNumpy(BadReferences, Explained):
    xp, x = np, normal(9, 7, dtype="float32")
    options = {"backward": lambda dout, out, x: dout * np.cos(x)}

    def cast(self, x, dtype):
        return x.astype(dtype)

    @needs("torch")
    def test_reference_from_torch(self):
        import torch

        self.blames_the_reference("(?i:torch|framework)", torch.sin)
        self.blames_the_reference("(?i:torch|framework)", lambda x: torch.tensor(x).sin())


class TestBadTorch(BadReferences, Explained, TorchCase):
    options = {}

    def setUp(self):
        import torch

        self.xp, self.x = torch, tensor(9, 7)

    def cast(self, x, dtype):
        return x.to(getattr(self.xp, dtype))

    def test_reference_from_numpy(self):
        self.blames_the_reference("(?i:numpy|framework)", lambda x: np.sin(x.detach().numpy()))

    @needs("jax")
    def test_reference_from_jax(self):
        from jax import numpy as jnp

        self.blames_the_reference("(?i:jax|framework)", jnp.sin)
        self.blames_the_reference("(?i:jax|framework)", lambda x: jnp.sin(x.detach().numpy()))

    def test_gradient_is_not_finite(self):
        reference = lambda x: self.xp.where(x > 0, x.sqrt(), 0)
        self.blames_the_reference("finite|NaN", reference, lambda x: self.xp.where(x > 0, x.abs().sqrt(), 0))

    def test_backward_raises(self):
        self.blames_the_reference("division by zero", custom(self.xp.sin, lambda dout, x: 1 / 0))
