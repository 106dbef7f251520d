"""PyTorch."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from optest.backends import torch_compile
from optest.backends.adapter import Adapter, Loan, Named, Notes, Tensors
from optest.backends.devices import parse_device
from optest.backends.torch_arithmetic import AutocastWatch, Narrow, Wide
from optest.backends.torch_memory import AS_BITS, NATIVE, mirrored, shared
from optest.backends.torch_subclasses import PLAIN, in_class_of, is_opaque, stripped, unseen
from optest.core.dtypes import Array, DType
from optest.core.fatal import tolerated
from optest.core.kernel import Arithmetic, Arrays, Forward
from optest.core.memory import MemoryLayout

__unittest = True

_DTYPES = {native: dtype for dtype, native in NATIVE.items()}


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
    keeps_strides = keeps_memory = True
    recasts = has_modes = True
    module_types = (torch.nn.Module,)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def dtype_of(self, tensor: Any) -> DType | None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("a lazy module has no parameters yet; call it once before the check")
        with unseen():
            is_dense = tensor.layout == torch.strided and not tensor.is_nested and not is_opaque(tensor)
            return _DTYPES.get(tensor.dtype) if is_dense else None

    def native_dtype(self, dtype: DType) -> Any:
        return NATIVE[dtype]

    def place_of(self, tensor: Any) -> Any:
        with unseen():
            return tensor.device

    def layout_of(self, tensor: Any) -> MemoryLayout | None:
        plain = stripped(tensor)
        return MemoryLayout(tuple(plain.shape), plain.stride(), plain.storage_offset())

    def has_device(self, device: str) -> bool:
        kind, index = parse_device(device)
        module = getattr(torch, kind, None)
        available = getattr(module, "is_available", lambda: False)()
        return kind == "cpu" or bool(available and index < getattr(module, "device_count", lambda: 1)())

    def shares_memory(self, device: str) -> bool:
        return device == "cpu"

    def from_numpy(self, array: Array, device: str) -> Any:
        return shared(array).to(device)

    @contextmanager
    def lent(self, loans: Mapping[str, Loan]) -> Iterator[Tensors]:
        with ExitStack() as stack, unseen():
            tensors = {}
            for name, (array, device, like, *_) in loans.items():
                conj, neg = (False, False) if like is None else (like.is_conj(), like.is_neg())
                if self.shares_memory(device) and not (conj or neg):
                    tensor = shared(array)
                else:
                    tensor = stack.enter_context(mirrored(array, device, conj=conj, neg=neg))
                tensors[name] = tensor if like is None else in_class_of(like, tensor)
            # A subclass may need its attributes for any step.
            subclassed = {name: loans[name].like for name, t in tensors.items() if type(t) not in PLAIN}
            self.carry_attributes(tensors, subclassed)
            mirrors = stack.pop_all()
        with mirrors:
            yield tensors

    @contextmanager
    def values_restored(self, tensor: Any) -> Iterator[None]:
        if type(tensor) is not torch.Tensor or tensor.is_inference() or tensor.requires_grad:
            yield
            return
        version, values = tensor._version, tensor.clone()
        try:
            yield
        finally:
            with tolerated():  # an expanded one is put back through the tensor that it views
                if tensor._version != version:
                    tensor.detach().copy_(values)

    def to_numpy(self, tensor: Any) -> Array:
        tensor = _plain(stripped(tensor))
        if (dtype := _DTYPES[tensor.dtype]) in AS_BITS:
            bits: Array = tensor.resolve_neg().view(getattr(torch, AS_BITS[dtype])).numpy(force=True)
            return bits.view(dtype)
        array: Array = tensor.numpy(force=True)
        return array

    def attempt(
        self, run: Callable[[], Arrays], inputs: Arrays, notes: Notes, forward: Forward, own: Arrays
    ) -> Arrays:
        return torch_compile.compiling(run, notes)

    def autocast_dtype(self, run: Callable[[], object]) -> DType | None:
        with AutocastWatch() as watch:
            run()
        return _DTYPES.get(watch.dtype)

    def tidy(self) -> None:
        torch_compile.tidy()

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
        return _handed(_leaf(tensor))

    def requires_grad(self, tensor: Any) -> bool:
        with unseen():
            return bool(tensor.requires_grad)

    def reached(self, outputs: list[Any], tensors: Tensors) -> set[str]:
        seen = _graph(outputs)
        leaves = {id(node.variable) for node in seen if hasattr(node, "variable")}
        return {name for name, t in tensors.items() if self.history(t) in seen or id(t) in leaves}

    def is_stock(self, outputs: list[Any]) -> bool:
        kinds = {type(node) for node in _graph(outputs)} - {_Alias._backward_cls}
        return all(getattr(torch._C._functions, kind.__name__, None) is kind for kind in kinds)

    def history(self, tensor: Any) -> object:
        with unseen():
            return tensor.grad_fn

    def zeros_like(self, tensor: Any) -> Any:
        return torch.zeros_like(tensor)

    def vjp(
        self, function: Named, inputs: Tensors, wrt: Collection[str], cotangents: Tensors, *, graph: bool
    ) -> Tensors:
        leaves = {name: _leaf(inputs[name]) for name in wrt}
        outputs = function(inputs | {name: _handed(leaf) for name, leaf in leaves.items()})
        with unseen():
            live = {name: _plain(outputs[name]) for name in cotangents if outputs[name].requires_grad}
            douts = [cotangents[name].to(output.device) for name, output in live.items()]
        if not live:
            return {}
        gradients = self._grad(list(live.values()), list(leaves.values()), douts, graph)
        return {name: g for name, g in zip(leaves, gradients, strict=True) if g is not None}

    def jvp(self, function: Named, inputs: Tensors, tangents: Tensors) -> Tensors:
        # Unlike torch.func.jvp, dual tensors also suit a Function whose forward takes the context.
        with forward_ad.dual_level():
            with warnings.catch_warnings():  # the first one loads scripted functions, which are deprecated
                warnings.simplefilter("ignore", DeprecationWarning)
                duals = {
                    name: forward_ad.make_dual(self._apart(inputs[name]), v.clone())
                    for name, v in tangents.items()
                }
            outputs = function(inputs | duals)
            pairs = {
                name: forward_ad.unpack_dual(out)
                for name, out in outputs.items()
                if out.is_floating_point() or out.is_complex()
            }
        if all(tangent is None for _, tangent in pairs.values()):
            raise NotImplementedError("no output has a tangent")
        # A tangent that is known to be zero has no memory.
        return {name: torch.zeros_like(out) if t is None else t.clone() for name, (out, t) in pairs.items()}

    def vmap(self, function: Named, inputs: Tensors, axes: Mapping[str, int]) -> Tensors:
        batched = torch.func.vmap(
            lambda members: function(inputs | members), (dict(axes),), randomness="same"
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            outputs: Tensors = batched({name: inputs[name] for name in axes})
        return outputs

    def pull_back(self, outputs: list[Any], inputs: list[Any], cotangent: float) -> None:
        douts = [torch.full_like(output, cotangent) for output in outputs]
        torch.autograd.grad(outputs, inputs, douts, retain_graph=True, allow_unused=True)

    @contextmanager
    def dirty_memory(self) -> Iterator[None]:
        # In its deterministic mode PyTorch fills what it allocates, in extensions and on any device.
        # The public switch would import the compiler.
        was = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        filled = torch.utils.deterministic.fill_uninitialized_memory
        try:
            torch.utils.deterministic.fill_uninitialized_memory = True
            torch._C._set_deterministic_algorithms(True, warn_only=True)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*deterministic")
                yield
        finally:
            torch._C._set_deterministic_algorithms(was[0], warn_only=was[1])
            torch.utils.deterministic.fill_uninitialized_memory = filled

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

    def _apart(self, tensor: Any) -> Any:
        """A tangent gets its tensor's layout, so the elements of that must not share memory."""
        layout = self.layout_of(tensor)
        return tensor.contiguous() if layout and layout.may_overlap else tensor

    def _grad(self, outputs: list[Any], leaves: list[Any], douts: list[Any], graph: bool) -> Any:
        # A subclass would be handed grad itself, and switch its overrides off for the whole backward pass.
        if any(type(tensor) not in PLAIN for tensor in (*outputs, *leaves) if self.is_tensor(tensor)):
            outputs, leaves = _edges(outputs), _edges(leaves)
        return torch.autograd.grad(outputs, leaves, douts, allow_unused=True, create_graph=graph)


class _Recast(Torch):
    """Keeps ``mode`` on for the Python in a backward pass: a custom Function's, or a checkpoint's."""

    def __init__(self, mode: Callable[[], Any]) -> None:
        self.mode = mode

    def _grad(self, outputs: list[Any], leaves: list[Any], douts: list[Any], graph: bool) -> Any:
        # With tensors in place of edges, grad would be handed to the mode, and so run outside it.
        ends, starts = _edges(outputs), _edges(leaves)
        with self.mode():
            return super()._grad(ends, starts, douts, graph)


def _graph(outputs: list[Any]) -> set[Any]:
    with unseen():
        seen, stack = set(), [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return seen


def _edges(tensors: list[Any]) -> list[Any]:
    with unseen():
        return [*map(torch.autograd.graph.get_gradient_edge, tensors)]


def _leaf(tensor: Any) -> Any:
    """The tensors of a call are optest's own, so they may be changed."""
    with unseen():
        return tensor if tensor.requires_grad else tensor.requires_grad_()


def _handed(leaf: Any) -> Any:
    """What the function gets for a leaf. A parameter is one in the user's own calls too."""
    if type(leaf) is torch.Tensor:
        return _Alias.apply(leaf)
    if isinstance(leaf, torch.nn.Parameter):
        return leaf
    with unseen():
        alias = _Alias.apply(leaf)
        return alias if type(alias) is type(leaf) else alias.as_subclass(type(leaf))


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
