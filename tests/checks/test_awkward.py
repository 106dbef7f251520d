"""However awkward the arguments, a backward that is plainly wrong never gets a plain "passed"."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optest import OpTest, compare, gradcheck, register_op
from optest.core.dtypes import as_dtype
from tests.support.cases import FLOATS, Verdicts, gaussian, verdict
from tests.support.markers import RUNS_SLOW, needs
from tests.support.properties import seeded_examples
from tests.zoo.noisy import usual
from tests.zoo.specimen import probabilities, row_sum


def some(x, value):
    return np.where(gaussian(*x.shape, seed=1) > 0, value, x)


VALUES = {
    "plain": lambda x: x,
    "zeros": np.zeros_like,
    "ones": np.ones_like,
    "whole": np.rint,
    "negative": lambda x: -np.abs(x),
    "tiny": lambda x: 1e-30 * x,
    "least": lambda x: 1e-310 * x,
    "large": lambda x: 1e4 * x,
    "largest": lambda x: 1e300 * x,
    "offset": lambda x: x + 1e6,
    "symmetric": lambda x: x + x.T if x.shape == x.shape[::-1] else x,
    "nan": lambda x: x * np.nan,
    "infinite": lambda x: x * np.inf,
    "some_nan": lambda x: some(x, np.nan),
    "some_zeros": lambda x: some(x, 0),
    "masked": lambda x: some(x, -1e9),
    "masked_by_infinity": lambda x: some(x, -np.inf),
}
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: np.array(x, order="F"),
    "reversed": lambda x: np.flip(x) if x.ndim else x,
    "gaps": lambda x: np.stack([x, x], -1)[..., 0],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape) if x.ndim else x,
}
KERNELS = {
    "identity": (lambda x: x + 0, lambda g, y, x: g + 0),
    "square": (np.square, lambda g, y, x: 2 * g * x),
    "tanh": (np.tanh, lambda g, y, x: g * (1 - y * y)),
    "exp": (np.exp, lambda g, y, x: g * y),
    "log": (np.log, lambda g, y, x: g / x),
    "root": (np.sqrt, lambda g, y, x: g / (2 * y)),
    "relu": (lambda x: np.maximum(x, 0), lambda g, y, x: g * (x > 0)),
    "sum": (np.sum, lambda g, y, x: g * np.ones_like(x)),
    "softmax": (probabilities, lambda g, y, x: y * (g - row_sum(g * y))),
}
# None is a subgradient of these kernels, or a rounding of their gradient.
FAULTS = {"five_times": lambda gradient: 5 * gradient, "negated": lambda gradient: -3 * gradient}


def one_of(table):
    return st.sampled_from(list(table))


@st.composite
def arrays(draw):
    shape = draw(st.sampled_from([(), (0,), (1,), (7,), (1, 1), (3, 0), (4, 4), (3, 6), (2, 1, 5)]))
    x = gaussian(*shape, seed=draw(st.integers(0, 2**16)))
    with np.errstate(all="ignore"):
        x = np.asarray(VALUES[draw(one_of(VALUES))](x)).astype(as_dtype(draw(one_of(FLOATS))))
    return LAYOUTS[draw(one_of(LAYOUTS))](x)


def as_op(name, forward, backward):
    op = register_op(name, ["X"], replace=True)(forward)
    op.backward(backward)
    return op


def declared(forward, backward, x):
    as_op("awkward", forward, backward)
    return type("Awkward", (OpTest,), {"op_type": "awkward", "inputs": {"X": x}})()


DOORS = {
    "gradcheck": lambda f, right, wrong, x: gradcheck(f, x, backward=wrong),
    "compare": lambda f, right, wrong, x: compare(f, f, x, backward=wrong),
    "compare_to_op": lambda f, right, wrong, x: compare(f, as_op("right", f, right), x, backward=wrong),
    "check_grad": lambda f, right, wrong, x: declared(f, wrong, x).check_grad("X", "Out"),
    "check_edges": lambda f, right, wrong, x: declared(f, wrong, x).check_edges("X", "Out"),
}


class TestAwkwardArguments(Verdicts):
    def assert_not_passed(self, check, *args):
        try:
            status, found = verdict(check, *args)
        except ValueError as error:  # the arguments were refused, by the check or by the kernel
            status, found = "refused", error
        self.assertNotEqual(status, "passed", found)

    @seeded_examples(600 if RUNS_SLOW else 60)
    @given(arrays(), one_of(KERNELS), one_of(FAULTS), one_of(DOORS))
    def test_numpy(self, x, kernel, fault, door):
        forward, right = map(usual, KERNELS[kernel])
        wrong = usual(lambda *args: FAULTS[fault](KERNELS[kernel][1](*args)))
        self.assert_not_passed(DOORS[door], forward, right, wrong, x)

    @needs("torch")
    @seeded_examples(150 if RUNS_SLOW else 30)
    @given(arrays(), one_of(["exp", "log", "sqrt", "square", "sum", "relu"]), one_of(FAULTS), st.booleans())
    def test_torch(self, x, name, fault, has_reference):
        import torch

        class Wrong(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, gradient: FAULTS[fault](gradient))

        right, x = getattr(torch, name), torch.tensor(x.astype(float).copy()).to(getattr(torch, x.dtype.name))
        kernel, x = lambda x: right(Wrong.apply(x)), x.movedim(0, -1) if x.ndim else x
        self.assert_not_passed(*((compare, kernel, right, x) if has_reference else (gradcheck, kernel, x)))
