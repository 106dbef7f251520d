"""An op's attr as the value that a function's parameter takes for it."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from optest.backends.adapter import adapter_for
from optest.compat import spellings
from optest.compat.arguments import MismatchError
from optest.core.call import Call
from optest.core.op import Framework
from optest.ops._arguments import UNSET, coded_dtype

# The attr says what leaving the argument out does.
OMITTED: Any = object()


def converted(
    call: Call, attr: str, value: Any, parameter: inspect.Parameter, framework: Framework, own: bool
) -> Any:
    """``own`` says that the function is the framework's, and no wrapper."""
    key, op, is_optional = spellings.key(attr), call.op.name, parameter.default is not parameter.empty
    if key in spellings.AXIS and _is_flat(value):
        value = tuple(int(axis) for axis in np.ravel(value))
        if not value and own and op == "squeeze2":
            return OMITTED
        if len(value) == 1 and own and spellings.key(parameter.name) in ("axis", "dim"):
            value = value[0]
    elif key in spellings.DTYPE:
        if isinstance(value, int | np.integer) and value == UNSET:
            return OMITTED if is_optional else None
        dtype = coded_dtype(value, attr)
        value = dtype if framework == "numpy" else adapter_for(framework).native_dtype(dtype)
    elif key == "approximate" and isinstance(value, bool) and framework == "torch":
        value = "tanh" if value else "none"
    elif key == "paddings" and own and op == "pad" and framework != "paddle":
        pairs = np.reshape(value, (-1, 2))  # PyTorch's start at the last axis
        value = pairs[::-1].ravel().tolist() if framework == "torch" else pairs.tolist()
    elif key == "paddingidx" and value == -1:
        return OMITTED
    elif key == "shape" and op == "reshape2" and framework != "paddle":
        shape = next(iter(call.sample.inputs.values())).shape
        value = [shape[i] if size == 0 and i < len(shape) else size for i, size in enumerate(value)]
    return fitted(value, parameter, framework, own)


def fitted(value: Any, parameter: inspect.Parameter, framework: Framework, own: bool) -> Any:
    """Hold the value against the type in an operator's schema, so that the right overload is chosen."""
    if not own or framework != "torch":
        return value
    if parameter.annotation in ("int", "Optional[int]") and isinstance(value, list | tuple):
        if len(value) != 1:
            raise MismatchError(f"takes one integer for {parameter.name!r}, not {value!r}")
        return value[0]
    if isinstance(value, str) and "int" in str(parameter.annotation):
        raise MismatchError(f"takes no string for {parameter.name!r}")
    if value is None and parameter.annotation == "int":
        raise MismatchError(f"takes one integer for {parameter.name!r}, and cannot work over all axes")
    return value


def _is_flat(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value)
    return is_list or isinstance(value, np.ndarray)
