"""Right kernels that break what a check assumes are not blamed, and wrong ones of their kind still fail."""

from functools import partial
from unittest import mock

import numpy as np
from parameterized import parameterized

import optest.run
from optest import compare, gradcheck
from optest.core.dtypes import as_dtype
from tests.support.cases import FLOATS, Case, Verdicts, gaussian
from tests.support.markers import needs
from tests.zoo.assumptions import LAYERS, eigenvalues_grad, positive_definite, row_mask, softmax_with
from tests.zoo.specimen import probabilities, row_sum, times


def scaled_gradient(x, factor=1.1):
    """``x`` itself, with a gradient that is wrong by ``factor``."""
    return x.detach() + factor * (x - x.detach())


class TestCachedForward(Verdicts, Case):
    @parameterized.expand([(kind, dtype) for kind in LAYERS for dtype in FLOATS])
    def test_a_layer(self, kind, dtype):
        layer, x = LAYERS[kind](), gaussian(6, 7, dtype=dtype)
        self.gives("passed", layer.forward, x, backward=layer.backward)
        self.gives("failed", layer.forward, x, backward=times(layer.backward, 1.1), saying="constant factor")

    def test_no_probe_changes_the_sign_of_a_positive_input(self):
        """An iteration for a root might then never end."""
        least = []
        forward = lambda x: least.append(x.min()) or np.sqrt(x)
        with mock.patch.object(optest.run, "diagnose", lambda result: result):
            self.gives("failed", forward, 1 + np.abs(gaussian(6, 7)), backward=lambda g, y, x: g / y)
        self.assertGreater(min(least), 0)

    def test_as_a_registered_op(self):
        layer = LAYERS["output"]()
        self.use(layer.forward, layer.backward)
        self.inputs = {"X": gaussian(6, 7)}
        self.assertEqual(self.check_grad("X", "Out").allowances, ("cached forward",))


class TestSymmetricInputs(Verdicts):
    @parameterized.expand(["float64", "float32", "complex128"])
    def test_a_function_that_reads_one_triangle(self, dtype):
        a, kind = positive_definite(4, dtype, (2,)), "Hermitian" if "complex" in dtype else "symmetric"
        self.gives(
            "weak", np.linalg.eigvalsh, a, backward=eigenvalues_grad, saying=f"along {kind} directions"
        )
        wrong = lambda *args: 1.01 * eigenvalues_grad(*args)
        self.gives("failed", np.linalg.eigvalsh, a, backward=wrong)

    def test_a_gradient_in_the_triangle_that_forward_ignores(self):
        self.gives("failed", np.tril, positive_definite(4), backward=lambda g, y, a: np.tril(g).T)

    def test_a_function_that_refuses_asymmetry(self):
        def forward(a):
            if not np.allclose(a, a.T, rtol=0, atol=1e-14):
                raise ValueError("not symmetric")
            return np.linalg.eigvalsh(a)

        folded = lambda *args: np.triu(eigenvalues_grad(*args)) + np.triu(eigenvalues_grad(*args), 1)
        self.gives("weak", forward, positive_definite(4), backward=folded)
        self.gives("failed", forward, positive_definite(4), backward=times(folded, 1.5))

    def test_a_missing_transpose_is_not_excused(self):
        a, w = positive_definite(4), gaussian(4, 4)
        self.gives("failed", lambda a: a * w, a, backward=lambda g, y, a: (g * w).T)

    @parameterized.expand([(1.0,), (1e-6,)])
    def test_a_function_that_takes_the_symmetric_part_itself(self, jitter):
        """It is defined for any matrix, also where a long step would leave its domain."""
        b = gaussian(4, 2)
        forward = lambda a: np.log(np.diag(np.linalg.cholesky((a + a.T) / 2))).sum()
        right = lambda g, y, a: g * np.linalg.inv((a + a.T) / 2) / 2
        folded = lambda *args: np.tril(right(*args)) + np.tril(right(*args), -1)
        self.gives("passed", forward, b @ b.T + jitter * np.eye(4), backward=right)
        self.gives("failed", forward, b @ b.T + jitter * np.eye(4), backward=folded)

    @parameterized.expand([("float64", 1), ("float32", 1), ("complex128", 1), ("float64", 2)])
    @needs("torch")
    def test_cholesky(self, dtype, order):
        import torch

        a = torch.tensor(positive_definite(4, dtype))
        self.gives("weak", torch.linalg.cholesky, a, order=order, saying="directions")
        self.gives("failed", lambda a: torch.linalg.cholesky(scaled_gradient(a)), a, order=order)


FILLS = [-1e4, -1e6, -1e9, -1e30]


class TestMaskedRows(Verdicts):
    @parameterized.expand([(dtype, str(fill)) for dtype in FLOATS for fill in FILLS])
    def test_a_mask_inside_the_function(self, dtype, fill):
        forward, backward = softmax_with(row_mask(float(fill)))
        x = gaussian(6, 8, dtype=dtype)
        self.gives("passed weak", forward, x, backward=backward)
        self.gives("failed", forward, x, backward=times(backward, 1.5))
        self.gives("failed", forward, x, backward=times(backward, 1.5, slice(32, 40)))

    def test_what_was_left_out_is_said(self):
        forward, backward = softmax_with(row_mask(-1e30))
        self.gives(
            "weak", forward, gaussian(6, 8), backward=backward, saying="8 of 48 elements of out were left"
        )

    @parameterized.expand([(d, fill) for d in FLOATS for fill in ("-1e4", "-1e9", "lowest")])
    @needs("torch")
    def test_attention(self, dtype, fill):
        import torch

        dtype = getattr(torch, dtype)
        lowest = torch.finfo(dtype).min
        mask = torch.tensor(row_mask(lowest if fill == "lowest" else max(float(fill), lowest))).to(dtype)
        q, k, v = (torch.tensor(gaussian(2, n, 4, seed=n + i)).to(dtype) for i, n in enumerate((6, 8, 8)))
        attention = lambda q, k, v, mask: (q @ k.mT / 2 + mask).softmax(-1) @ v
        wrong = lambda q, k, v, mask: attention(scaled_gradient(q, 1.5), k, v, mask)
        args, checked = (q, k, v, mask), ["q", "k", "v"]
        for check, more in ((gradcheck, ()), (compare, (attention,))):
            self.gives("passed weak", attention, *more, args, check=check, inputs_to_check=checked)
            self.gives("failed", wrong, *more, args, check=check, inputs_to_check=checked)

    def test_a_loss_that_sums_such_a_row_with_the_others(self):
        args, w = (gaussian(6, 8), row_mask(-1e30)), gaussian(6, 8, seed=1)
        loss = lambda x, mask: (w * probabilities(x + mask)).sum()

        def backward(g, y, x, mask):
            p = probabilities(x + mask)
            return g * p * (w - row_sum(w * p)), None

        check = partial(self.gives, inputs_to_check="x")
        check("weak", loss, args, backward=backward, saying="1 of 6 rows of mask are wholly masked")
        check("failed", loss, args, backward=times(backward, 1.01))
        lost = lambda g, y, x, mask: (
            backward(g, y, x, mask)[0] * (row_sum(mask == 0) / row_sum(mask == 0)),
            None,
        )
        check("failed", loss, args, backward=lost)

    @needs("torch")
    def test_a_fused_attention_whose_paths_differ_on_such_a_row(self):
        import torch

        mask = torch.tensor(row_mask(-1e9)).float()
        args = [torch.tensor(gaussian(1, 2, n, 4, seed=n + i)).float() for i, n in enumerate((6, 8, 8))]
        fused = lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        plain = lambda q, k, v: (q @ k.mT / 2 + mask).softmax(-1) @ v
        self.gives("weak", fused, plain, args, check=compare, saying="left out")


class TestOwnDtypes(Verdicts):
    """A dispatch of the form "float32, or else 16 bits"."""

    def stored(self, array, like, other):
        return array.astype(like.dtype if like.dtype == np.float32 else as_dtype(other)).astype(like.dtype)

    @parameterized.expand([(side, other) for side in ("forward", "backward") for other in FLOATS[2:]])
    def test_a_wide_run_that_stores_coarsely(self, side, other):
        forward, backward = np.sin, lambda g, y, x: g * np.cos(x)
        if side == "forward":
            forward = lambda x: self.stored(np.sin(x), x, other)
        else:
            backward = lambda g, y, x: self.stored(g * np.cos(x), x, other)
        x = gaussian(8, 9, dtype="float32")
        self.gives("weak", forward, x, backward=backward)
        self.gives("passed", forward, x, backward=backward, dtypes=["float32"])
        self.gives("failed", forward, x, backward=times(backward, 1.01))
        self.gives("failed", forward, x, backward=times(backward, 1.01), dtypes=["float32"])

    def test_a_forward_that_is_nan_in_float64(self):
        forward, x = lambda x: np.sin(x) * (1 if x.itemsize == 4 else np.nan), gaussian(8, 9, dtype="float32")
        self.gives("weak", forward, x, backward=lambda g, y, x: g * np.cos(x), saying="dtypes=")
        self.gives("failed", forward, x, backward=lambda g, y, x: 1.01 * g * np.cos(x))

    def test_a_backward_that_is_garbage_in_float64(self):
        backward = lambda g, y, x: g * np.cos(x.view(np.float32)[:, :9])
        x = gaussian(8, 9, dtype="float32")
        self.gives(
            "weak", np.sin, x, backward=backward, saying="wrong in float64, though not in float32.*dtypes="
        )
        self.gives("failed", np.sin, x, backward=times(backward, 1.01))


class TestRandomNumbers(Verdicts):
    @parameterized.expand([("large", 1.0), ("small", 0.05)])
    def test_a_generator_of_its_own(self, _, size):
        noise = lambda x: size * np.random.default_rng(0).standard_normal(x.shape, x.dtype)
        forward, backward = lambda x: x * (1 + noise(x)), lambda g, y, x: g * (1 + noise(x))
        x = gaussian(8, 9, dtype="float32")
        self.gives("weak", forward, x, backward=backward, saying="in a wider dtype")
        self.gives("failed", forward, x, backward=times(backward, 1.1))

    @parameterized.expand(["float32", "bfloat16"])
    @needs("torch")
    def test_torchs_generator(self, dtype):
        import torch

        sample = lambda mean, spread: mean + torch.randn_like(mean) * spread.exp()
        args = tuple(torch.tensor(gaussian(8, 9, seed=i) - 2 * i).to(getattr(torch, dtype)) for i in (0, 1))
        self.gives("passed weak", sample, args)
        self.gives("failed", lambda mean, spread: sample(mean, scaled_gradient(spread, 1.5)), args)

    @needs("jax")
    def test_a_jax_key(self):
        import jax

        sample = lambda x: x * (1 + 0.1 * jax.random.normal(jax.random.key(0), x.shape, x.dtype))
        x = jax.numpy.asarray(gaussian(8, 9, dtype="float32"))
        self.gives("weak", sample, x)
        gumbel = lambda x: jax.nn.softmax(x + jax.random.gumbel(jax.random.key(0), x.shape, x.dtype))
        self.gives("weak", gumbel, x.astype("bfloat16"))
        self.gives("failed", lambda x: sample(1.1 * x - 0.1 * jax.lax.stop_gradient(x)), x)


def with_fill(fill):
    return np.where(np.tri(4, 8, dtype=bool), gaussian(4, 8), fill)


EXTREMES = {
    "tiny": gaussian(4, 8) * 1e-300,
    "subnormal": gaussian(4, 8) * 1e-310,
    "small": gaussian(4, 8) * 1e-200,
    "large": gaussian(4, 8) * 1e200,
    "huge": gaussian(4, 8) * 1e307,
    "lowest_fill": with_fill(np.finfo(float).min),
    "subnormal_fill": with_fill(1e-320),
}
KERNELS = {
    "linear": (lambda x: x / 3, lambda g, y, x: g / 3),
    "softmax": (probabilities, lambda g, y, x: y * (g - row_sum(g * y))),
    "log": (lambda x: np.log(np.abs(x)), lambda g, y, x: g / x),
    "reciprocal": (np.reciprocal, lambda g, y, x: -g * y * y),
}


class TestMagnitudes(Verdicts):
    @parameterized.expand([(kernel, inputs) for kernel in KERNELS for inputs in EXTREMES])
    def test_near_the_ends_of_float64(self, kernel, inputs):
        (forward, backward), x = KERNELS[kernel], EXTREMES[inputs]
        self.gives("passed weak", forward, x, backward=backward)
        self.gives("failed weak", forward, x, backward=times(backward, 2))

    @parameterized.expand([(1e-30,), (1e-12,)])
    def test_tiny_inputs_of_a_reference_that_is_differenced(self, size):
        x = size * gaussian(7)
        self.gives("passed", np.exp, np.exp, x, check=compare, backward=lambda g, y, x: g * y)
        self.gives("failed", np.exp, np.exp, x, check=compare, backward=lambda g, y, x: 0 * g)

    @parameterized.expand([(dtype, fill) for dtype in ("float64", "float32") for fill in (-1e9, -3e38)])
    def test_a_fault_among_the_few_outputs_that_are_no_fill(self, dtype, fill):
        x, backward = with_fill(fill).astype(dtype), lambda g, y, x: g / 3
        self.gives("passed", lambda x: x / 3, x, backward=backward)
        self.gives("failed", lambda x: x / 3, x, backward=times(backward, 1.0001, x.reshape(-1) > fill / 2))

    def test_a_fault_beside_elements_that_have_no_slope(self):
        self.gives("failed", np.sin, with_fill(-1e30), backward=lambda g, y, x: 2 * g * np.cos(x))
