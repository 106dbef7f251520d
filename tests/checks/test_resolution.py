"""A fault of three times the resolution that a pass claims fails or warns, in any dtype's branch."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest import compare, gradcheck, register_op
from optest.core.dtypes import as_dtype
from tests.support.cases import FLOATS, Verdicts, gaussian, verdict
from tests.support.markers import RUNS_SLOW, needs
from tests.support.properties import seeded_examples
from tests.zoo.noisy import single, usual
from tests.zoo.planted import planted, with_error
from tests.zoo.specimen import logistic, probabilities, row_mean, row_sum

MARGIN = 3


def scale(x):
    return np.sqrt(row_mean(x * x) + 1e-6)


KERNELS = {
    "tanh": (np.tanh, lambda g, y, x: g / np.cosh(x) ** 2),
    "softplus": (lambda x: np.logaddexp(0, 8 * x), lambda g, y, x: 8 * g * logistic(8 * x)),
    "quick_sine": (lambda x: np.sin(30 * x), lambda g, y, x: 30 * g * np.cos(30 * x)),
    "relu": (lambda x: np.maximum(x, 0), lambda g, y, x: g * (x > 0)),
    "softmax": (probabilities, lambda g, y, x: probabilities(x) * (g - row_sum(g * probabilities(x)))),
    "rms_norm": (
        lambda x: x / scale(x),
        lambda g, y, x: (g - x * row_mean(g * x) / scale(x) ** 2) / scale(x),
    ),
    "gram": (lambda x: x @ x.T, lambda g, y, x: (g + g.T) @ x),
    "mean_loss": (lambda x: np.mean(x * x), lambda g, y, x: 2 * g * x / x.size),
}
shapes = st.tuples(st.integers(1, 12), st.integers(4, 40))
# On fewer elements, the resolution of compare is at times too fine: see the limits in docs/method.md.
larger_shapes = st.tuples(st.integers(4, 12), st.integers(16, 40))
seeds = st.integers(0, 2**16)


class TestResolution(Verdicts):
    def assert_true(self, check, seed, only):
        """``check`` takes a wrapper for backward."""
        result = check("passed weak", lambda backward: backward)
        if result.status == "passed":
            self.assertLessEqual(result.uniform_resolution, result.resolution)
            for size, element in ((result.uniform_resolution, None), (result.resolution, seed)):
                check("failed weak", lambda b, s=size, e=element: planted(b, MARGIN * s, e, only))

    @seeded_examples(150 if RUNS_SLOW else 20)
    @given(
        st.sampled_from(list(KERNELS)), st.sampled_from(FLOATS), shapes, seeds, st.booleans(), st.booleans()
    )
    def test_of_gradcheck(self, name, dtype, shape, seed, float32_inside, in_its_branch):
        forward, backward = map(single if float32_inside else usual, KERNELS[name])
        x = gaussian(*shape, dtype=dtype, seed=seed)
        check = lambda due, wrap: self.gives(due, lambda x: forward(x), x, backward=wrap(backward))
        self.assert_true(check, seed, x.dtype if in_its_branch else None)

    @seeded_examples(150 if RUNS_SLOW else 20)
    @given(st.sampled_from(list(KERNELS)), st.sampled_from(FLOATS), larger_shapes, seeds, st.booleans())
    def test_of_compare(self, name, dtype, shape, seed, has_backward):
        forward, backward = KERNELS[name]
        op = register_op("resolved", ["X"], replace=True)(forward)
        op.backward(backward)
        args = usual(forward), op if has_backward else forward, gaussian(*shape, dtype=dtype, seed=seed)

        def check(due, wrap):
            status, found = verdict(compare, *args, backward=wrap(usual(backward)))
            # Another of those limits: in 16 bits, a steep slope may be taken for a kink.
            if not (status == "passed" and dtype.endswith("16") and "crossed kink" in found.allowances):
                self.assertIn(status, due.split(), found)
            return found

        self.assert_true(check, seed, None)

    @parameterized.expand(FLOATS)
    @needs("torch")
    def test_against_a_torch_reference(self, dtype):
        import torch

        def with_fault(size, element):
            def change(gradient):
                return torch.tensor(with_error(gradient.double().numpy(), size, element)).to(gradient.dtype)

            def kernel(x):
                if (x := x.clone()).requires_grad:
                    x.register_hook(change)
                return reference(x)

            return kernel

        reference, x = lambda x: x.softmax(-1), torch.tensor(gaussian(20, 64)).to(getattr(torch, dtype))
        result = self.gives("passed", with_fault(0, None), reference, x, check=compare)
        for size, element in ((result.uniform_resolution, None), (result.resolution, 77)):
            self.gives("failed", with_fault(MARGIN * size, element), reference, x, check=compare)

    @parameterized.expand(
        [("float64", 1e-6, 1e-6), ("float32", 2e-5, 1e-4), ("float16", 5e-3, 0.05), ("bfloat16", 0.04, 0.4)]
    )
    def test_it_is_that_of_the_shipped_dtype(self, dtype, uniform, element):
        forward, backward = map(usual, KERNELS["tanh"])
        result = gradcheck(forward, gaussian(20, 30, dtype=dtype), backward=backward)
        self.assertTrue(uniform / 10 < result.uniform_resolution < uniform, result)
        self.assertTrue(element / 10 < result.resolution < element, result)
        self.assertRegex(str(result), "in all elements alike, or .* in one")

    def test_a_steep_gradient_that_is_taken_for_jumps(self):
        x = (10 ** np.random.default_rng(0).uniform(-14, 3, 200)).astype(np.float32)
        loss, backward = lambda x: np.log(x).sum(), lambda g, y, x: g / x
        self.gives("passed", loss, x, backward=backward)
        self.gives("weak failed", loss, x, backward=planted(backward, 0.01, only=x.dtype))

    def test_where_the_whole_gradient_lies_on_ties(self):
        x = np.repeat(gaussian(30, 1), 2, axis=1).astype(as_dtype("float16"))
        backward = lambda g, y, x: g[:, None] * (np.arange(2) == x.argmax(1)[:, None])
        self.assert_true(
            lambda due, wrap: self.gives(due, lambda x: x.max(1), x, backward=wrap(backward)), 0, x.dtype
        )
