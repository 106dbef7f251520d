"""The devices that a test runs on."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from optest.backends import device_of, unavailable
from optest.core.op import Op
from optest.declare.registry import get_op, list_ops


def _get_places(self: Any) -> list[Any]:
    """The CPU, and each device on which the op has an implementation that can run."""
    name = getattr(self, "op_type", None)
    op = get_op(name) if isinstance(name, str) and name in list_ops() else name
    others = op.implementations.values() if isinstance(op, Op) else ()
    devices = dict.fromkeys(impl.device for impl in others if impl.device != "cpu" and not unavailable(impl))
    paddle = sys.modules.get("paddle")
    return [paddle.CPUPlace() if paddle else "cpu", *devices]


def overrides_places(test: Any) -> bool:
    """In its class, or as device suites do, in ``OpTest`` itself."""
    return getattr(test._get_places, "__func__", None) is not _get_places


def chosen_devices(test: Any) -> list[str]:
    try:
        places = test._get_places()
    except ValueError as error:
        if "use wrong place" not in str(error):
            raise
        return ["accelerator"]  # Paddle cannot even name a device that it lacks
    if isinstance(places, str) or not isinstance(places, Iterable):
        raise TypeError(f"_get_places must return a list of places, not {places!r}")
    devices = [device_of(place) for place in places]
    if not devices:
        raise ValueError("_get_places gave no place, so nothing can be checked; skip the test instead")
    return devices


def get_places() -> list[Any]:
    """Paddle's CPU, and its accelerator if it has one."""
    import paddle

    place = get_device_place()
    return [paddle.CPUPlace(), *[place] * (device_of(place) != "cpu")]


def get_device_place(device_id: int = 0) -> Any:
    """Paddle's GPU, or else its custom device, or else the CPU."""
    import paddle

    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        return paddle.CUDAPlace(device_id)
    kinds = paddle.device.get_all_custom_device_type()
    return paddle.CustomPlace(kinds[0], device_id) if kinds else paddle.CPUPlace()


def is_custom_device() -> bool:
    """Whether Paddle has loaded the plugin of a custom device."""
    import paddle

    return bool(paddle.device.get_all_custom_device_type())
