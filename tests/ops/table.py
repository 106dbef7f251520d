"""What the tables of cases are written in, and the tests that run them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from parameterized import parameterized

from optest import OpTest, WeakCheckWarning
from optest.core.dtypes import FLOATS, as_dtype, is_floating
from optest.ops import BUILTINS
from tests.support.markers import slow


@dataclass(frozen=True)
class Random:
    """An input drawn in the test's dtype, or in a fixed one. A bare shape stands for the default range."""

    shape: tuple
    low: float = -2.0
    high: float = 2.0
    dtype: str | None = None

    def draw(self, dtype):
        dtype = as_dtype(self.dtype or dtype)
        values = np.random.uniform(self.low, self.high, (2, *self.shape))
        if dtype.kind == "b":
            return np.asarray(values[0] > (self.low + self.high) / 2)
        if dtype.kind in "iu":  # never zero, and small enough for int8 to hold the results
            magnitudes = np.minimum(np.ceil(np.abs(values[0])), 2)
            return np.asarray(magnitudes * (np.sign(values[0]) if dtype.kind == "i" else 1)).astype(dtype)
        return np.asarray(values[0] + 1j * values[1] if dtype.kind == "c" else values[0]).astype(dtype)


def positive(*shape):
    return Random(shape, 0.25, 2.0)


@dataclass(frozen=True)
class Case:
    """One use of an op. An op's first case runs in all its dtypes, and later ones in ``dtypes``."""

    op: str
    label: str
    inputs: dict
    attrs: dict = field(default_factory=dict)
    dtypes: tuple = ("float64", "float16")
    # Further inputs to differentiate by. Those that are drawn always are.
    also: tuple = ()
    outputs: tuple | None = None
    reference: Callable | None = None

    @property
    def name(self):
        return f"{self.op}_{self.label}" if self.label else self.op

    def draw(self, dtype):
        def draw(spec):
            if isinstance(spec, list):
                return [(name, draw(item)) for name, item in spec]
            spec = Random(spec) if isinstance(spec, tuple) else spec
            return spec.draw(dtype) if isinstance(spec, Random) else spec

        return {slot: draw(spec) for slot, spec in self.inputs.items()}

    def checked(self):
        named = [item for slot, spec in self.inputs.items() for item in _named(slot, spec)]
        return [name for name, spec in named if isinstance(spec, tuple | Random)] + list(self.also)


def _named(slot, spec):
    return spec if isinstance(spec, list) else [(slot, spec)]


def tensors(prefix, *values):
    """A list slot that holds one number a tensor."""
    return [(f"{prefix}{i}", np.array([value], np.int32)) for i, value in enumerate(values)]


def each(function):
    """A reference that applies ``function`` to one Python number after another."""

    def apply(*arrays):
        return np.array([function(*(v.item() for v in values)) for values in np.broadcast(*arrays)]).reshape(
            np.broadcast(*arrays).shape
        )

    return apply


def build(shape, element):
    """The array whose value at each index is ``element(index)``."""
    return np.array([element(index) for index in np.ndindex(*shape)]).reshape(shape)


def replaced(index, axis, value):
    index = list(index)
    index[axis] = value
    return tuple(index)


def runs(cases):
    """Every (name, case, dtype) that ``cases`` are run in."""
    seen = set()
    for case in cases:
        dtypes = case.dtypes if case.op in seen else [dtype.name for dtype in BUILTINS[case.op].dtypes]
        seen.add(case.op)
        yield from ((f"{case.name}_{dtype}", case, dtype) for dtype in dtypes)


def has_gradient(case, dtype):
    return BUILTINS[case.op].backward_kernel is not None and is_floating(as_dtype(dtype))


class StrictTest(OpTest):
    """A weak check or a warning from NumPy is an error."""

    def setUp(self):
        context = warnings.catch_warnings()
        context.__enter__()
        self.addCleanup(context.__exit__, None, None, None)
        warnings.simplefilter("error", WeakCheckWarning)
        warnings.simplefilter("error", RuntimeWarning)


def table_test(module, cases, references):
    """The test class for a table: values, gradients, and both at hard inputs and other sizes."""

    def expand(selected):
        return parameterized.expand(selected, name_func=lambda test, _, p: f"{test.__name__}_{p.args[0]}")

    differentiable = [run for run in runs(cases) if has_gradient(*run[1:])]

    class TestTable(StrictTest):
        def declare(self, case, dtype):
            self.op_type, self.attrs, self.dtype = case.op, case.attrs, dtype
            self.inputs, self.reference = case.draw(dtype), case.reference or references[case.op]
            slots = BUILTINS[case.op].outputs
            return list(case.outputs or [s.name for s in slots if s.name not in NO_GRADIENT])

        @expand(runs(cases))
        def test(self, _, case, dtype):
            outputs = self.declare(case, dtype)
            self.check_output()
            if has_gradient(case, dtype):
                self.check_grad(case.checked(), outputs, ties="strict")

        @expand([run for run in differentiable if as_dtype(run[2]) in FLOATS])
        @slow
        def test_edges(self, _, case, dtype):
            self.check_edges(case.checked(), self.declare(case, dtype))

        @expand([(case.name, case) for case in {case.op: case for case in cases[::-1]}.values()])
        @slow
        def test_sweep(self, _, case):
            """With small arrays only. benchmarks/sweeps.py makes the whole sweep."""
            self.declare(case, "float32")
            self.reference = None if BUILTINS[case.op].backward_kernel else self.reference
            self.assertGreater(self.check_sweep(skip="values", max_cases=30).cases, 1)

    TestTable.__module__, TestTable.__qualname__, TestTable.cases = module, "TestTable", cases
    return TestTable


NO_GRADIENT = ("XShape", "Indices", "Mask", "ReserveSpace")
