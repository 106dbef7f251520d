"""Right kernels that break an assumption of the checks."""

import numpy as np

from tests.support.cases import gaussian
from tests.zoo.noisy import usual
from tests.zoo.specimen import probabilities, row_sum


class Layer:
    """Backward reads what the latest forward has left."""

    def __init__(self, keep, forward, backward):
        self.keep, self._forward, self._backward = keep, forward, backward

    def forward(self, x):
        self.kept = self.keep(x)
        return self._forward(x)

    def backward(self, dout, out, x):
        return self._backward(dout, self.kept).astype(dout.dtype)


class Stack:
    def __init__(self):
        self.saved = []

    def forward(self, x):
        self.saved = [x]
        return np.sin(x)

    def backward(self, dout, out, x):
        return dout * np.cos(self.saved.pop())


LAYERS = {
    "output": lambda: Layer(usual(np.exp), usual(np.exp), np.multiply),
    "input": lambda: Layer(lambda x: x, usual(np.sin), usual(lambda g, x: g * np.cos(x))),
    "mask": lambda: Layer(lambda x: x > 0, lambda x: np.maximum(x, 0), np.multiply),
    "popped": Stack,
}


def positive_definite(n, dtype="float64", batch=()):
    a = gaussian(*batch, n, 2 * n)
    a = a + 1j * gaussian(*batch, n, 2 * n, seed=1) if "complex" in dtype else a
    a = a @ a.swapaxes(-1, -2).conj() / n + np.eye(n)
    return (a / 2 + a.swapaxes(-1, -2).conj() / 2).astype(dtype)


def eigenvalues_grad(g, y, a):
    vectors = np.linalg.eigh(a)[1]
    return (vectors * g[..., None, :]) @ vectors.swapaxes(-1, -2).conj()


def softmax_with(mask):
    """The mask is added in the working precision, as a kernel's is."""
    forward = usual(lambda x: probabilities(x + mask.astype(x.dtype)))
    return forward, usual(lambda g, y, x: y * (g - row_sum(g * y)))


def row_mask(fill):
    mask = np.where(np.tri(6, 8, dtype=bool), 0, fill)
    mask[2] = fill
    return mask
