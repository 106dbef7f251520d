"""Makes a PyTorch reference compute in one precision, whatever casts it was written with.

``f(x.float()).to(x.dtype)`` would otherwise give a float32 truth, and too good a 16-bit run. These modes act
above autograd, so the backward of PyTorch's own ops follows them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from optest.core.fatal import is_fatal

_CASTS = {"double": torch.float64, "float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_WIDE = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64)
_WIDE[torch.complex64] = torch.complex128
# Random ops, whose numbers depend on the dtype that they are drawn in: factories, and those of a tensor.
_RANDOM = {"rand", "randn", "rand_like", "randn_like"}
_RANDOM_OF = {"normal", "normal_", "uniform_", "bernoulli", "bernoulli_", "exponential_", "multinomial"}
_ATOMS = {int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device, torch.Size}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "radd", "rmul"}


class AutocastWatch(TorchFunctionMode):  # type: ignore[misc]
    """Changes nothing, and notes the dtype of a result that autocast has narrowed."""

    dtype: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and torch.amp.is_autocast_available(device := result.device.type):
            is_on = torch.is_autocast_enabled(device)
            if is_on and result.dtype == torch.get_autocast_dtype(device):
                self.dtype = result.dtype
        return result


class Wide(TorchFunctionMode):  # type: ignore[misc]
    """All in float64, for a test in ``dtype``. A cast to something coarser than that is meant, and rounds."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.dtype = dtype
        # Tensors that the function closes over, and their stand-ins, which in-place work goes to.
        self.widened: dict[int, tuple[Any, Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = tuple(map(self._widen_all, args))
        kwargs = {key: self._widen_all(value) for key, value in (kwargs or {}).items()}
        target = _target(name := _name(func), args, kwargs)
        if name == "view" and target is not None:
            if args[0].dtype == torch.float64 and target.itemsize in (2, 4):  # it reads the bits
                args = (args[0].to(torch.float32 if target.itemsize == 4 else self.dtype), *args[1:])
        elif name in _RANDOM:
            # Here x.dtype is float64, but the kernel draws in the test's.
            follows = (
                args[0].is_floating_point() and not target
                if name.endswith("_like")
                else target == torch.float64
            )
            kwargs |= {"dtype": self.dtype} if follows else {}
        elif name in _RANDOM_OF and target is None:
            narrow, kwargs = tree_map_only(torch.Tensor, self._narrow, (args, kwargs), is_leaf=_is_size)
            drawn = func(*narrow, **kwargs)
            return args[0].copy_(drawn) if name.endswith("_") else self._widen(drawn)
        elif target in _WIDE and torch.finfo(target).eps <= torch.finfo(self.dtype).eps:
            func, args, kwargs = _retargeted(func, args, kwargs, _WIDE[target])
        result = func(*args, **kwargs)
        return self._widen(result) if isinstance(result, torch.Tensor) else result

    def _narrow(self, tensor: Any) -> Any:
        return tensor.to(self.dtype) if tensor.dtype == torch.float64 else tensor

    def _widen_all(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._widen(value)
        if type(value) in _ATOMS:  # walking a tree takes longer than most ops
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self._widen_all, value))
        return tree_map_only(torch.Tensor, self._widen, value, is_leaf=_is_size)

    def _widen(self, tensor: Any) -> Any:
        if tensor.dtype not in _WIDE:
            return tensor
        if id(tensor) not in self.widened:
            self.widened[id(tensor)] = tensor, tensor.to(_WIDE[tensor.dtype])
        return self.widened[id(tensor)][1]


class Narrow(TorchFunctionMode):  # type: ignore[misc]
    """What is in ``dtype`` stays in it. With ``hardware``, so do constants and the steps of fused ops."""

    def __init__(self, dtype: Any, hardware: bool) -> None:
        super().__init__()
        self.dtype, self.hardware = dtype, hardware

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(func)
        if not any(isinstance(arg, torch.Tensor) and arg.dtype == self.dtype for arg in args):
            return func(*args, **kwargs)
        target = _target(name, args, kwargs)
        is_wider = target in (torch.float32, torch.float64) and target.itemsize > self.dtype.itemsize
        if is_wider and name not in ("view", *_RANDOM) and getattr(args[0], "dtype", None) == self.dtype:
            func, args, kwargs = _retargeted(func, args, kwargs, self.dtype)
        if self.hardware and name in _ARITHMETIC:
            args = [torch.tensor(arg, dtype=self.dtype).item() if type(arg) is float else arg for arg in args]
        if self.hardware and name in _UNFUSED:
            return _UNFUSED[name](*args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if is_fatal(error):
                raise
            # The op lacks this dtype, or it has met a float32 tensor that it was cast for.
            return self._in_float32(func, args, kwargs)

    def _in_float32(self, func: Any, args: Any, kwargs: Any) -> Any:
        def cast(old: Any, new: Any) -> Callable[[Any], Any]:
            return lambda tensor: tensor.to(new) if tensor.dtype == old else tensor

        args, kwargs = tree_map_only(
            torch.Tensor, cast(self.dtype, torch.float32), (args, kwargs), is_leaf=_is_size
        )
        return tree_map_only(torch.Tensor, cast(torch.float32, self.dtype), func(*args, **kwargs))


def _gelu(input: Any, approximate: str = "none") -> Any:
    """The hardware's tanh has 11 bits, which shows where 1 + tanh cancels. So does a rounded one."""
    if approximate == "tanh":
        return input / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (input + 0.044715 * input**3)))
    return input / 2 * (1 + torch.erf(input / 2**0.5))


def _softmax(input: Any, dim: int | None = None, *_: Any, **__: Any) -> Any:
    if dim is None:
        return torch.nn.functional.softmax(input)
    shifted = (input - input.amax(dim, keepdim=True)).exp()
    return shifted / shifted.sum(dim, keepdim=True)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        is_flag = attn_mask.dtype == torch.bool
        scores = (
            scores.masked_fill(~attn_mask, -torch.inf) if is_flag else scores + attn_mask.to(scores.dtype)
        )
    return torch.dropout(scores.softmax(-1), dropout_p, True) @ value


# Fused ops that keep in float32 what other right kernels round.
_UNFUSED: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "softmax": _softmax,
    "silu": lambda input, inplace=False: (input.mul_ if inplace else input.mul)(torch.sigmoid(input)),
    "scaled_dot_product_attention": _attention,
}


def _name(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return name[2:-2] if name.startswith("__") else name


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.Size)


def _target(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The dtype that the call asks for, if any."""
    for value in (*args, *kwargs.values()):
        if type(value) is torch.dtype:
            return value
    return _CASTS.get(name)


def _retargeted(func: Any, args: Sequence[Any], kwargs: dict[str, Any], dtype: Any) -> tuple[Any, Any, Any]:
    if _name(func) in _CASTS:
        return torch.Tensor.to, (args[0], dtype), kwargs

    def swap(value: Any) -> Any:
        return dtype if isinstance(value, torch.dtype) else value

    return func, [swap(arg) for arg in args], {name: swap(value) for name, value in kwargs.items()}
