"""Right kernels to time, and meters for the time that is spent inside them and for memory."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    name: str
    forward: Callable
    backward: Callable
    shapes: list

    @property
    def size(self):
        return sum(int(np.prod(shape)) for shape in self.shapes)

    def arrays(self):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape) for shape in self.shapes]


@dataclass
class Meter:
    calls: int = 0
    seconds: float = 0.0

    def around(self, kernel):
        def metered(*arrays):
            self.calls += 1
            self.seconds -= time.perf_counter()
            try:
                return kernel(*arrays)
            finally:
                self.seconds += time.perf_counter()

        return metered


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def linear(rows, inner, columns):
    backward = lambda g, y, x, w, b: (g @ w.T, x.T @ g, g.sum(0))
    shapes = [(rows, inner), (inner, columns), (columns,)]
    return Workload(f"linear {rows}x{inner}x{columns}", lambda x, w, b: x @ w + b, backward, shapes)


def softmax(rows, columns):
    def forward(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    backward = lambda g, y, x: y * (g - (g * y).sum(-1, keepdims=True))
    return Workload(f"softmax {rows}x{columns}", forward, backward, [(rows, columns)])


def rms_norm(rows, columns):
    inverse_rms = lambda x: ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5

    def backward(g, y, x, scale):
        r = inverse_rms(x)
        unit, inner = x * r, g * scale
        return r * (inner - unit * (inner * unit).mean(-1, keepdims=True)), (g * unit).sum(0)

    forward = lambda x, scale: x * inverse_rms(x) * scale
    return Workload(f"rms_norm {rows}x{columns}", forward, backward, [(rows, columns), (columns,)])


def silu(count):
    def backward(g, y, x):
        gate = 1 / (1 + np.exp(-x))
        return g * (gate + y * (1 - gate))

    return Workload(f"silu {count:,}", lambda x: x / (1 + np.exp(-x)), backward, [(count,)])


def square(count):
    """About the cheapest kernel there is, so the checker's own work shows most."""
    return Workload(f"square {count:,}", np.square, lambda g, y, x: 2 * x * g, [(count,)])


def max_pool_2x2(image):
    return image.reshape(image.shape[0] // 2, 2, -1, 2).max((1, 3))


def max_pool_2x2_grad(dout, out, image):
    windows = image.reshape(image.shape[0] // 2, 2, -1, 2)
    winners = windows == out[:, None, :, None]
    return (winners * (dout / winners.sum((1, 3)))[:, None, :, None]).reshape(image.shape)
