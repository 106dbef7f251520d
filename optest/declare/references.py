"""A test's ``reference`` as a kernel: a registered op, or a function of NumPy or of a framework."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.backends.attributes import in_classes
from optest.backends.bridge import Bridge
from optest.backends.detect import framework_of
from optest.checks.reference import fill_caches
from optest.core.call import Call
from optest.core.dtypes import is_floating
from optest.core.kernel import Kernel, Sample
from optest.core.op import Framework, Function, Op
from optest.core.precision import FP64
from optest.core.runner import Runner

__unittest = True


def declared_reference(call: Call, function: Function, inputs_from: tuple[Framework, str] | None) -> Kernel:
    """``inputs_from`` are the framework and the device of the test's inputs, unless those are NumPy's.

    Much code runs on arrays and tensors alike, so the reference is tried on the test's own kind first.
    """
    if isinstance(function, Op) and function.backward_kernel:
        return call.kernel("reference", function.forward, function.backward_kernel)
    arrays = {name: array for name, array in call.given.items() if isinstance(array, np.ndarray)}
    on_arrays = in_classes(Kernel("reference", call.reference(function), None), arrays)
    framework, device = inputs_from or (framework_of(function), "cpu")
    if framework is None or framework == "numpy":
        return on_arrays
    if not inputs_from and _runs(on_arrays, call.sample):
        return on_arrays
    floating = tuple(name for name, array in call.sample.inputs.items() if is_floating(array.dtype))
    bridge = Bridge.of_call(call, framework, call.reference(function), device)
    fill_caches(bridge.kernel("reference"), call.sample.inputs)
    # A NumPy function may take a tensor as an array, but not one that wants a gradient.
    tracked = replace(bridge, wrt=floating, layouts={}).kernel("reference")
    if inputs_from and not _runs(tracked, call.sample) and _runs(on_arrays, call.sample):
        return on_arrays
    return bridge.as_reference()


def _runs(kernel: Kernel, sample: Sample) -> bool:
    with Runner(kernel, sample) as runner:
        return runner.attempt(runner.widened(sample.inputs, FP64)) is not None
