"""Paddle, in eager mode."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import paddle

from optest.backends import paddle_static
from optest.backends.adapter import Adapter, Loan, Named, Notes, Tensors
from optest.backends.devices import device_of, parse_device
from optest.core.dirty import dirtied
from optest.core.dtypes import BFLOAT16, FLOAT8S, KNOWN, Array, DType
from optest.core.kernel import Arrays, Forward
from optest.core.memory import MemoryLayout, block_of

__unittest = True

_Parameter = paddle.base.framework.EagerParamBase
_DTYPES = {f"paddle.{dtype.name}": dtype for dtype in KNOWN}
_SEEDS = 2**31  # a seed must fit a signed 32-bit integer
_FALLBACK = "FLAGS_enable_api_kernel_fallback"
_MISSING = re.compile(r"kernel with key \((\w+), .*, (\w+)\) of kernel `(\w+)`")


class Paddle(Adapter):
    name = "paddle"
    keeps_strides = True
    module_types = (paddle.nn.Layer,)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor)

    def dtype_of(self, tensor: Any) -> DType | None:
        return _DTYPES.get(str(tensor.dtype)) if tensor.is_dense() and _has_data(tensor) else None

    def native_dtype(self, dtype: DType) -> Any:
        return dtype.name

    def place_of(self, tensor: Any) -> Any:
        return tensor.place

    def has_device(self, device: str) -> bool:
        present = ["cpu", *paddle.device.get_available_device(), *paddle.device.get_available_custom_device()]
        return device in map(device_of, present)

    def layout_of(self, tensor: Any) -> MemoryLayout | None:
        offset = tensor.offset // tensor.element_size()
        return MemoryLayout(tuple(tensor.shape), tuple(tensor.strides), offset)

    @contextmanager
    def lent(self, loans: Mapping[str, Loan]) -> Iterator[Tensors]:
        kinds = tuple((id(loan.like), loan.array.dtype, loan.wants_gradient) for loan in loans.values())
        with paddle_static.workspace(kinds) as space:
            tensors = {name: self.from_numpy(loan.array, loan.device) for name, loan in loans.items()}
            for name, loan in loans.items():
                if loan.is_held or isinstance(loan.like, _Parameter):
                    tensors[name] = _stand_in(space, loan.like, tensors[name], loan.wants_gradient)
            yield tensors

    def tidy(self) -> None:
        paddle_static.tidy()

    def from_numpy(self, array: Array, device: str) -> Any:
        block = block_of(array)
        if block is not None and block.layout.is_plain and _can_share(array, device):
            return paddle.Tensor(value=_as_bits(array), place=paddle.CPUPlace(), zero_copy=True)
        if block is None or block.layout.is_plain or block.layout.first:
            return _copy(array, device)
        memory, layout = _copy(block.memory()[block.margin :], device), block.layout
        return paddle.as_strided(memory, layout.shape, layout.strides, layout.offset * array.itemsize)

    def to_numpy(self, tensor: Any) -> Array:
        if (dtype := self.dtype_of(tensor)) is not None and dtype in FLOAT8S:
            return np.asarray(tensor.astype("float32").numpy()).astype(dtype)
        array: Array = tensor.numpy()
        return array.view(BFLOAT16) if self.dtype_of(tensor) is BFLOAT16 else array

    @contextmanager
    def calling(self, device: str, seed: int) -> Iterator[Callable[[], bool]]:
        with ExitStack() as stack:
            before = paddle.get_device()
            if not paddle.in_dynamic_mode():  # Paddle's op tests switch to static mode on import
                paddle.disable_static()
                stack.callback(paddle.enable_static)
            if device_of(before) != device:
                paddle.set_device(_spelling(device))
                stack.callback(paddle.set_device, before)
            for place in {"cpu", before, _spelling(device)}:
                stack.callback(paddle.set_rng_state, paddle.get_rng_state(place), place)
            paddle.seed(seed % _SEEDS)
            stack.enter_context(paddle.enable_grad())
            yield lambda: False

    def attempt(
        self, run: Callable[[], Arrays], inputs: Arrays, notes: Notes, forward: Forward, own: Arrays
    ) -> Arrays:
        """Where a device lacks a kernel, Paddle runs the CPU's and says nothing. Only wider runs may."""
        is_own_dtype = all(inputs[name].dtype == array.dtype for name, array in own.items() if name in inputs)
        if notes.weaknesses or not (is_own_dtype and _has_accelerator()):
            return run()
        try:
            with paddle.base.framework.flag_guard(_FALLBACK, False):
                return run()
        except RuntimeError as error:
            if not (_FALLBACK in str(error) and (missing := _MISSING.search(str(error)))):
                raise
        result = run()
        notes.weaknesses.append(
            "Paddle has no {} kernel of {} for {}, and ran the CPU's".format(*missing.group(1, 3, 2))
        )
        return result

    def track(self, tensor: Any) -> Any:
        return _handed(_leaf(tensor))

    def requires_grad(self, tensor: Any) -> bool:
        # Integer outputs, like the indices of topk, claim to have one.
        return not tensor.stop_gradient and bool(tensor.is_floating_point() or tensor.is_complex())

    def reached(self, outputs: list[Any], tensors: Tensors) -> set[str]:
        gradients = paddle.grad(
            _distinct(outputs), list(tensors.values()), allow_unused=True, retain_graph=True
        )
        return {name for name, gradient in zip(tensors, gradients, strict=True) if gradient is not None}

    def history(self, tensor: Any) -> object:
        # Some ops, like exponential_, leave the version as it was.
        return tensor.inplace_version, _node(tensor)

    def zeros_like(self, tensor: Any) -> Any:
        return paddle.zeros_like(tensor)

    def vjp(
        self, function: Named, inputs: Tensors, wrt: Collection[str], cotangents: Tensors, *, graph: bool
    ) -> Tensors:
        leaves = {name: _leaf(inputs[name]) for name in wrt}
        handed = {name: _handed(leaf) for name, leaf in leaves.items()}
        before = {name: self.history(tensor) for name, tensor in handed.items()}
        outputs = function(inputs | handed)
        overwritten = {n for n, t in handed.items() if t.inplace_version or self.history(t) != before[n]}
        live = [name for name in cotangents if self.requires_grad(outputs[name])]
        if not live:
            return {}
        # Some ops, like meshgrid, crash unless each of their outputs has a cotangent.
        nodes = {_node(outputs[name]) for name in live} - {None}
        for name, out in outputs.items():
            if name not in live and self.requires_grad(out) and _node(out) in nodes:
                cotangents, live = cotangents | {name: paddle.zeros(out.shape, out.dtype)}, [*live, name]
        gradients = paddle.grad(
            _distinct([outputs[name] for name in live]),
            # Go back through the alias only if it was overwritten: its backward takes no sparse gradient.
            [leaves[name] if name in overwritten else tensor for name, tensor in handed.items()],
            [cotangents[name].astype(outputs[name].dtype) for name in live],
            allow_unused=True,
            retain_graph=True,  # a tensor that the function closes over may have a graph, which is not ours
            create_graph=graph,
        )
        found = zip(leaves, gradients, strict=True)
        return {name: _dense(gradient, leaves[name]) for name, gradient in found if gradient is not None}

    def pull_back(self, outputs: list[Any], inputs: list[Any], cotangent: float) -> None:
        douts = [paddle.full(out.shape, cotangent, "float32").astype(out.dtype) for out in outputs]
        paddle.grad(_distinct(outputs), inputs, douts, allow_unused=True, retain_graph=True)

    def dirty_memory(self) -> AbstractContextManager[object]:
        return dirtied(paddle, _nan_filled)


def _copy(array: Array, device: str) -> Any:
    if array.dtype in FLOAT8S:  # float32 holds each of their values
        return paddle.to_tensor(array.astype(np.float32), place=_spelling(device)).astype(array.dtype.name)
    return paddle.to_tensor(_as_bits(array), place=_spelling(device))


def _as_bits(array: Array) -> Array:
    """Paddle reads uint16 as the bits of bfloat16."""
    return array.view(np.uint16) if array.dtype == BFLOAT16 else array


def _nan_filled(tensor: Any) -> Any:
    return paddle.full_like(tensor, float("nan")) if tensor.is_floating_point() else tensor


@cache
def _has_accelerator() -> bool:
    return bool(paddle.device.get_available_device())


def _can_share(array: Array, device: str) -> bool:
    """Whether a tensor can lie on the array's own memory, between its guards."""
    return device == "cpu" and array.size > 0 and array.ndim > 0 and array.dtype not in FLOAT8S


def _has_data(tensor: Any) -> bool:
    """False for a placeholder, like a recurrent layer's dropout state."""
    return bool(tensor._is_initialized()) or (0 in tensor.shape and "undefined" not in str(tensor.place))


def _node(tensor: Any) -> int | None:
    """Which step of autograd's graph gave ``tensor``."""
    return None if tensor.grad_fn is None else int(tensor.grad_fn.node_ptr())


def _distinct(outputs: list[Any]) -> list[Any]:
    """``paddle.grad`` refuses an output that is listed twice, and miscounts one that is an input too."""
    return [output.clone() for output in outputs]


def _dense(gradient: Any, like: Any) -> Any:
    if not gradient.is_selected_rows():
        return gradient
    rows, values = paddle.to_tensor(gradient.rows(), "int64"), paddle.to_tensor(gradient.numpy())
    return paddle.index_add(paddle.zeros_like(like), rows, 0, values)


def _stand_in(space: paddle_static.Workspace, like: Any, values: Any, wants_gradient: bool) -> Any:
    """The same tensor in every call, with new values."""
    if id(like) not in space.stand_ins:
        made = _Parameter(values.shape, values.dtype) if isinstance(like, _Parameter) else values.detach()
        made.__class__ = type(like)
        made.persistable, made.stop_gradient = like.persistable, not wants_gradient
        space.stand_ins[id(like)] = made
    made = space.stand_ins[id(like)]
    made.get_tensor()._share_data_with(values.get_tensor())
    vars(made).clear()
    return made


def _handed(leaf: Any) -> Any:
    """If possible, the same memory as a tensor that is no leaf: autograd forbids in-place work on a leaf."""
    if isinstance(leaf, _Parameter):
        return leaf
    if not leaf.ndim or 0 in leaf.shape:
        return leaf.clone()
    if leaf.offset or not leaf.is_contiguous():  # ``view`` would lose the layout
        return leaf.transpose(list(range(leaf.ndim)))
    return leaf.view(leaf.shape)


def _leaf(tensor: Any) -> Any:
    if tensor.stop_gradient:
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


def _spelling(device: str) -> str:
    kind, index = parse_device(device)
    return "cpu" if kind == "cpu" else f"{'gpu' if kind == 'cuda' else kind}:{index}"


ADAPTER = Paddle()
