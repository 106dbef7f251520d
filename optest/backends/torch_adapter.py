"""PyTorch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from optest.backends.adapter import Adapter, Named, Tensors
from optest.backends.devices import parse_device
from optest.backends.torch_arithmetic import Narrow, Wide
from optest.core.dtypes import BFLOAT16, FLOAT8S, KNOWN, Array, DType
from optest.core.kernel import Arithmetic

__unittest = True

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in KNOWN if hasattr(torch, dtype.name)}
# Those that PyTorch cannot exchange with NumPy, and the integers that carry their bits.
_AS_BITS = {BFLOAT16: "int16"} | dict.fromkeys(FLOAT8S, "int8")


class _Alias(torch.autograd.Function):  # type: ignore[misc]
    """The same memory as a tensor that is no leaf: autograd forbids in-place work on a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Any) -> Any:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


class Torch(Adapter):
    name = "torch"
    keeps_strides = True
    recasts = True
    module_types = (torch.nn.Module,)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def dtype_of(self, tensor: Any) -> DType | None:
        return _DTYPES.get(tensor.dtype) if tensor.layout == torch.strided and not tensor.is_nested else None

    def native_dtype(self, dtype: DType) -> Any:
        return getattr(torch, dtype.name)

    def place_of(self, tensor: Any) -> Any:
        return tensor.device

    def has_device(self, device: str) -> bool:
        kind, index = parse_device(device)
        module = getattr(torch, kind, None)
        available = getattr(module, "is_available", lambda: False)()
        return kind == "cpu" or bool(available and index < getattr(module, "device_count", lambda: 1)())

    def shares_memory(self, device: str) -> bool:
        return device == "cpu"

    def from_numpy(self, array: Array, device: str) -> Any:
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        if not array.size:  # NumPy gives an empty array strides of zero, which PyTorch reads as overlap
            tensor = torch.empty(array.shape, dtype=self.native_dtype(array.dtype), device="cpu")
        elif array.dtype in _AS_BITS:
            tensor = torch.from_numpy(array.view(_AS_BITS[array.dtype])).view(self.native_dtype(array.dtype))
        else:
            tensor = torch.from_numpy(array)
        if device == "cpu":
            return tensor
        # ``to`` would close the gaps of a strided array.
        moved = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        return moved.copy_(tensor)

    def to_numpy(self, tensor: Any) -> Array:
        tensor = _plain(tensor.detach())
        if (dtype := _DTYPES[tensor.dtype]) in _AS_BITS:
            bits: Array = tensor.resolve_neg().view(getattr(torch, _AS_BITS[dtype])).numpy(force=True)
            return bits.view(dtype)
        array: Array = tensor.numpy(force=True)
        return array

    @contextmanager
    def calling(self, device: str, seed: int) -> Iterator[Callable[[], bool]]:
        generators = _generators(device)
        saved = [generator.get_state() for generator in generators]
        try:
            seeded = [generator.manual_seed(seed).get_state() for generator in generators]
            with torch.inference_mode(False), torch.enable_grad():
                yield lambda: not all(map(torch.equal, seeded, (g.get_state() for g in generators)))
        finally:
            for generator, state in zip(generators, saved, strict=True):
                generator.set_state(state)

    def recast(self, function: Named, arithmetic: Arithmetic, dtype: DType) -> tuple[Named, Adapter]:
        native, hardware = self.native_dtype(dtype), arithmetic == "hardware" and dtype.itemsize == 2
        mode = partial(Wide, native) if arithmetic == "wide" else partial(Narrow, native, hardware)

        def run(tensors: Tensors) -> Tensors:
            with mode():
                return function(tensors)

        return run, _Recast(mode)

    def track(self, tensor: Any) -> Any:
        return _Alias.apply(_leaf(tensor))

    def requires_grad(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def reached(self, outputs: list[Any], tensors: Tensors) -> set[str]:
        seen = _graph(outputs)
        leaves = {id(node.variable) for node in seen if hasattr(node, "variable")}
        return {name for name, tensor in tensors.items() if tensor.grad_fn in seen or id(tensor) in leaves}

    def is_stock(self, outputs: list[Any]) -> bool:
        kinds = {type(node) for node in _graph(outputs)} - {_Alias._backward_cls}
        return all(getattr(torch._C._functions, kind.__name__, None) is kind for kind in kinds)

    def history(self, tensor: Any) -> object:
        return tensor.grad_fn

    def zeros_like(self, tensor: Any) -> Any:
        return torch.zeros_like(tensor)

    def vjp(
        self, function: Named, inputs: Tensors, wrt: Collection[str], cotangents: Tensors, *, graph: bool
    ) -> Tensors:
        leaves = {name: _leaf(inputs[name]) for name in wrt}
        outputs = function(inputs | {name: _Alias.apply(leaf) for name, leaf in leaves.items()})
        live = {name: _plain(outputs[name]) for name in cotangents if outputs[name].requires_grad}
        if not live:
            return {}
        douts = [cotangents[name].to(output.device) for name, output in live.items()]
        gradients = self._grad(list(live.values()), list(leaves.values()), douts, graph)
        return {name: g for name, g in zip(leaves, gradients, strict=True) if g is not None}

    def signatures(self, function: Any) -> list[inspect.Signature]:
        if hasattr(function, "_schema"):
            schemas = [function._schema]
        else:
            packet = function
            if not hasattr(function, "overloads"):
                packet = getattr(torch.ops.aten, getattr(function, "__name__", "unnamed"), None)
            schemas = [getattr(packet, name)._schema for name in packet.overloads()] if packet else []
        return [
            _signature(schema)
            for schema in schemas
            if any("Tensor" in str(a.type) for a in schema.arguments)
            and not any(a.is_out for a in schema.arguments)
        ]

    def _grad(self, outputs: list[Any], leaves: list[Any], douts: list[Any], graph: bool) -> Any:
        return torch.autograd.grad(outputs, leaves, douts, allow_unused=True, create_graph=graph)


class _Recast(Torch):
    """Keeps ``mode`` on for the Python in a backward pass: a custom Function's, or a checkpoint's."""

    def __init__(self, mode: Callable[[], Any]) -> None:
        self.mode = mode

    def _grad(self, outputs: list[Any], leaves: list[Any], douts: list[Any], graph: bool) -> Any:
        # With tensors in place of edges, grad would be handed to the mode, and so run outside it.
        ends, starts = ([*map(torch.autograd.graph.get_gradient_edge, group)] for group in (outputs, leaves))
        with self.mode():
            return super()._grad(ends, starts, douts, graph)


def _graph(outputs: list[Any]) -> set[Any]:
    seen, stack = set(), [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return seen


def _leaf(tensor: Any) -> Any:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _plain(tensor: Any) -> Any:
    """The tensor in a layout and a dtype that NumPy has."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype not in _DTYPES:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor


class _DeviceGenerator:
    """The default generator of an accelerator, with the methods of ``torch.Generator``."""

    def __init__(self, device: Any) -> None:
        self.device, self.module = device, getattr(torch, device.type)

    def get_state(self) -> Any:
        return self.module.get_rng_state(self.device)

    def set_state(self, state: Any) -> None:
        self.module.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> _DeviceGenerator:
        self.set_state(torch.Generator(self.device).manual_seed(seed).get_state())
        return self


def _generators(device: str) -> list[Any]:
    kind, index = parse_device(device)
    if kind == "cuda":
        torch.cuda.init()
    generators = [torch.default_generator, *torch.cuda.default_generators]
    others = [] if kind in ("cpu", "cuda") else [_DeviceGenerator(torch.device(kind, index))]
    return generators + others


def _signature(schema: Any) -> inspect.Signature:
    """An operator's schema as a signature, annotated with the schema's types."""
    parameter = inspect.Parameter
    parameters = [
        parameter(
            {"self": "input", "from": "from_"}.get(a.name, a.name),
            parameter.KEYWORD_ONLY if a.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
            default=a.default_value if a.has_default_value() else parameter.empty,
            annotation=str(a.type),
        )
        for a in schema.arguments
    ]
    return inspect.Signature(parameters, __validate_parameters__=False)


ADAPTER = Torch()
