"""One spelling for the devices of every framework."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

_SYNONYMS = {"gpu": "cuda", "rocm": "cuda", "gpu_pinned": "cpu", "cudapinned": "cpu"}


def device_of(place: Any) -> str:
    """A Paddle place, a PyTorch or JAX device, or a string, as "cpu", "cuda", "cuda:1", "npu" and so on."""
    kind, index = parse_device(_spelling(place))
    return f"{kind}:{index}" if index else kind


@cache
def parse_device(device: str) -> tuple[str, int]:
    """The kind of device and its index."""
    match = re.fullmatch(r"(?:place\()?([a-z]\w*)(?::(\d+))?\)?", device.strip().lower())
    if not match:
        raise ValueError(f"cannot read {device!r} as a device; write it like 'cpu', 'cuda' or 'cuda:1'")
    kind = _SYNONYMS.get(match[1], match[1])
    return kind, 0 if kind == "cpu" else int(match[2] or 0)


@cache
def cuda_device_count() -> int:
    """Ask the driver, where there is one."""
    import ctypes

    for library in ("libcuda.so.1", "nvcuda.dll"):
        try:
            driver = ctypes.CDLL(library)
        except OSError:
            continue
        count = ctypes.c_int()
        return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value
    return 0


def _spelling(place: Any) -> str:
    if isinstance(place, str):
        return place
    if isinstance(getattr(place, "platform", None), str):  # JAX
        return f"{place.platform}:{place.id}"
    if isinstance(getattr(place, "type", None), str):  # PyTorch
        return f"{place.type}:{getattr(place, 'index', None) or 0}"
    if hasattr(place, "get_device_type"):  # Paddle's CustomPlace
        return f"{place.get_device_type()}:{place.get_device_id() if hasattr(place, 'get_device_id') else 0}"
    if str(place).startswith("Place("):
        return str(place)
    # Any other class that is named like Paddle's: CPUPlace, CUDAPlace.
    if kind := re.fullmatch(r"(\w+)Place", type(place).__name__):
        return f"{kind[1]}:{place.get_device_id() if hasattr(place, 'get_device_id') else 0}"
    raise TypeError(f"a place must be a framework's device or a string such as 'cpu', not {place!r}")
