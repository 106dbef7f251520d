"""The kernels that users attach to an op with ``Op.implementation``."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from optest.backends.adapter import Tensors, adapter_for
from optest.backends.attributes import in_classes
from optest.backends.bridge import Bridge
from optest.backends.devices import cuda_device_count, device_of, parse_device
from optest.backends.modules import trained_parameters
from optest.core.call import Call
from optest.core.kernel import Kernel
from optest.core.op import OWN_KERNEL, Framework, Implementation
from optest.ops import is_builtin

__unittest = True


def implementation_kernel(call: Call, impl: Implementation) -> Kernel:
    """``impl`` bound to the attrs and slots of ``call``."""
    device = device_of(impl.device)
    traits: dict[str, Any] = {name: getattr(impl, name) for name in ("dtypes", "contiguous", "precision")}
    traits["in_place"] = call.overwritable(impl.in_place)
    if impl.framework == "numpy":
        return as_given(
            call, call.kernel(impl.name, impl.forward, impl.backward_kernel, device=device, **traits)
        )
    attrs = call.attrs_for(impl.forward, len(call.layout))

    def function(tensors: Tensors) -> Tensors:
        return call.named_outputs(impl.forward(*call.arguments(tensors), **attrs), partial=True)

    bridge = Bridge.of_call(call, impl.framework, function, device, impl.contiguous)
    parameters = trained_parameters(impl.forward, bridge.adapter)
    return bridge.kernel(impl.name, hidden_parameters=parameters, **traits)


def as_given(call: Call, kernel: Kernel) -> Kernel:
    """A NumPy kernel, on the test's inputs in their own layouts. A user's gets their classes too."""
    kernel = replace(kernel, layouts={} if kernel.contiguous else dict(call.memory_layouts))
    if kernel.name == OWN_KERNEL and is_builtin(call.op):
        return kernel
    # A declaration's byte order is no more the kernel's than its dtype need be.
    arrays = {name: a for name, a in call.given.items() if isinstance(a, np.ndarray) and a.dtype.isnative}
    return in_classes(kernel, arrays)


def unavailable(impl: Implementation) -> str | None:
    """Why ``impl`` cannot run here, or None if it can."""
    device = device_of(impl.device)
    if impl.framework == "numpy":
        # It moves its own data. Only CUDA has a driver that can be asked without a framework.
        kind, index = parse_device(device)
        return f"there is no {device} device" if kind == "cuda" and index >= cuda_device_count() else None
    if find_spec(impl.framework) is None:
        return f"{impl.framework} is not installed"
    return lacks_device(impl.framework, device)


def lacks_device(framework: Framework, device: str) -> str | None:
    present = device == "cpu" if framework == "numpy" else adapter_for(framework).has_device(device)
    return None if present else f"{framework} has no {device} device"
