"""The kernels that users attach to an op with ``Op.implementation``."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from optest.backends.adapter import Tensors, adapter_for
from optest.backends.bridge import Bridge
from optest.backends.devices import cuda_device_count, device_of, parse_device
from optest.core.call import Call
from optest.core.kernel import Kernel
from optest.core.op import Implementation

__unittest = True


def implementation_kernel(call: Call, impl: Implementation) -> Kernel:
    """``impl`` bound to the attrs and slots of ``call``."""
    device = device_of(impl.device)
    traits: dict[str, Any] = {
        name: getattr(impl, name) for name in ("dtypes", "contiguous", "in_place", "precision")
    }
    if impl.framework == "numpy":
        return call.kernel(impl.name, impl.forward, impl.backward_kernel, device=device, **traits)
    attrs = call.attrs_for(impl.forward, len(call.layout))

    def function(tensors: Tensors) -> Tensors:
        return call.named_outputs(impl.forward(*call.arguments(tensors), **attrs), partial=True)

    bridge = Bridge(adapter_for(impl.framework), function, device, call.sample.seed)
    return bridge.kernel(impl.name, **traits)


def unavailable(impl: Implementation) -> str | None:
    """Why ``impl`` cannot run here, or None if it can."""
    device = device_of(impl.device)
    if impl.framework == "numpy":
        # It moves its own data. Only CUDA has a driver that can be asked without a framework.
        kind, index = parse_device(device)
        return f"there is no {device} device" if kind == "cuda" and index >= cuda_device_count() else None
    if find_spec(impl.framework) is None:
        return f"{impl.framework} is not installed"
    present = adapter_for(impl.framework).has_device(device)
    return None if present else f"{impl.framework} has no {device} device"
