"""An op with its right and wrong backward kernels, and how to ask optest about one."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from optest import CheckError, OpTest, WeakCheckWarning, register_op
from optest.core.dtypes import as_dtype, is_floating

ALL = ("float64", "float32", "float16", "bfloat16")
FULL, HALF = ALL[:2], ALL[2:]
NO_FLOAT16 = (*FULL, "bfloat16")


@dataclass(frozen=True)
class Specimen:
    name: str
    make: Callable  # a generator in, a list of inputs out
    forward: Callable
    right: dict
    wrong: dict = field(default_factory=dict)  # a kernel, or (kernel, the dtypes in which it is wrong)
    dtypes: tuple = ALL
    raw: bool = False  # the kernels choose their own precision


@dataclass(frozen=True)
class Trial:
    name: str
    dtype: str
    is_wrong: bool
    make: Callable
    forward: Callable
    backward: Callable

    def inputs(self, seed):
        arrays = [np.asarray(a) for a in self.make(np.random.default_rng(seed))]
        return [a.astype(as_dtype(self.dtype)) if is_floating(a.dtype) else a for a in arrays]

    def check(self, seed=0, **options):
        arrays = self.inputs(seed)
        return check(self.forward, self.backward, arrays, name=f"{self.name}_{seed}", **options)

    def verdict(self, seed=0):
        """One of "passed", "weak" and "failed"."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", WeakCheckWarning)
            try:
                return self.check(seed).status
            except CheckError:
                return "failed"


def check(forward, backward, arrays, name="specimen", **options):
    """Run check_grad on all floating inputs. ``name`` seeds the checker."""
    inputs = {f"X{i}": array for i, array in enumerate(arrays)}
    count = len(outs) if isinstance(outs := forward(*(a.copy() for a in arrays)), tuple) else 1
    op = register_op("zoo", list(inputs), [f"Out{i}" for i in range(count)], replace=True)(forward)
    op.backward(backward)
    test = type(name, (OpTest,), {"op_type": "zoo", "inputs": inputs})()
    checked = [slot for slot, array in inputs.items() if is_floating(array.dtype)]
    return test.check_grad(checked, [slot.name for slot in op.outputs], **options)


def trials(specimens):
    for specimen in specimens:
        wrap = (lambda kernel: kernel) if specimen.raw else working_in(None)
        for label, kernel in {**specimen.right, **specimen.wrong}.items():
            kernel, dtypes = kernel if isinstance(kernel, tuple) else (kernel, specimen.dtypes)
            for dtype in dtypes:
                name, is_wrong = f"{specimen.name}_{label}", label in specimen.wrong
                yield Trial(name, dtype, is_wrong, specimen.make, wrap(specimen.forward), wrap(kernel))


def convert(value, dtype):
    if isinstance(value, tuple):
        return tuple(convert(item, dtype) for item in value)
    if value is None or not is_floating(np.asarray(value).dtype):
        return value
    return np.asarray(value).astype(dtype)


def working_in(precision):
    """Compute in ``precision`` (None: float32 or wider), and return the dtype that came in."""

    def wrap(kernel):
        def run(*arrays):
            dtype = next(a.dtype for a in reversed(arrays) if hasattr(a, "dtype") and is_floating(a.dtype))
            work = precision or (np.float32 if dtype.itemsize == 2 else dtype)
            with np.errstate(all="ignore"):
                return convert(kernel(*convert(arrays, work)), dtype)

        return run

    return wrap


def times(backward, factor, where=slice(None)):
    """``backward`` with its first gradient multiplied by ``factor`` at the flat positions ``where``."""

    def run(*arrays):
        gradients = backward(*arrays)
        first = np.array(gradients[0] if isinstance(gradients, tuple) else gradients, order="C")
        first.reshape(-1)[where] = first.reshape(-1)[where].astype(np.float64) * factor
        return (first, *gradients[1:]) if isinstance(gradients, tuple) else first

    return run


def gaussians(*shapes, scale=1.0, shift=0.0):
    return lambda rng: [shift + scale * rng.standard_normal(shape) for shape in shapes]


def between(low, high, *shapes):
    return lambda rng: [rng.uniform(low, high, shape) for shape in shapes]


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def row_sum(x):
    return x.sum(-1, keepdims=True)


def row_mean(x):
    return x.mean(-1, keepdims=True)


def probabilities(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / row_sum(weights)
