"""A framework's function over named tensors, as a kernel over NumPy arrays."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from optest.backends.adapter import Adapter, Loan, Named, Notes, Tensors, adapter_for
from optest.backends.transforms import applied
from optest.core.call import Call
from optest.core.dtypes import FLOAT64, Array, DType, is_floating
from optest.core.errors import ContractError
from optest.core.fatal import tolerated
from optest.core.kernel import Arithmetic, Arrays, Forward, Kernel, copies, grad_name
from optest.core.memory import Layouts, arranged, block_of, is_watched, stand_in
from optest.core.op import Framework
from optest.core.transforms import Jvp, Transform, Vmap
from optest.numerics.guards import all_guarded

__unittest = True

# How the frameworks say that a function takes some argument as a constant, like a loss's class weights.
_CONSTANT_ARGUMENT = re.compile(
    r"not differentiable with respect to|derivative for .* is not implemented"
    r"|ConcretizationTypeError|Tracer\w+ConversionError"
)


@dataclass(frozen=True)
class Bridge:
    """Calls ``function`` on NumPy arrays, and differentiates it with its framework's autograd.

    What the function does to its tensors shows in the arrays, if they are watched, as the contract's are.
    """

    adapter: Adapter
    function: Named
    device: str
    seed: int
    # The inputs that want a gradient. If None, backward gives one for each floating input that can have one.
    wrt: tuple[str, ...] | None = None
    # Inputs that the function may overwrite: it gets copies.
    private: frozenset[str] = frozenset()
    # Inputs that live on another device than ``device``.
    devices: Mapping[str, str] = field(default_factory=dict)
    # The user's inputs: their values, their tensors if they are this framework's, and their layouts.
    own: Arrays = field(default_factory=dict)
    likes: Tensors = field(default_factory=dict)
    layouts: Layouts = field(default_factory=dict)
    held: frozenset[str] = frozenset()  # the inputs that modules hold
    # Inputs outside ``wrt`` that require a gradient in the user's own calls, where backward can see that.
    asking: tuple[str, ...] = ()
    # Entered round each call, forward and backward together.
    scope: Callable[[], AbstractContextManager[object]] = nullcontext
    # Whether forward's inputs want a gradient too, as they do when it is followed by backward.
    tracks: bool = True
    # Those of ``wrt`` that the function may take as constants.
    may_lack: frozenset[str] = frozenset()
    # The function with another draw from the generators among its arguments.
    reseeded: Callable[[int], Named] | None = None
    notes: Notes = field(default_factory=Notes)  # shared by its variants

    @classmethod
    def of_call(
        cls, call: Call, framework: Framework, function: Named, device: str, dense: bool = False
    ) -> Bridge:
        """For a declared test's inputs. With ``dense``, their layouts are not kept."""
        adapter = adapter_for(framework)
        likes = {name: value for name, value in call.given.items() if adapter.is_tensor(value)}

        def with_attributes(tensors: Tensors) -> Tensors:
            adapter.carry_attributes(tensors, likes)
            return function(tensors)

        kept = call.memory_layouts if adapter.keeps_strides and not dense else {}
        layouts = {name: layout.ascending() for name, layout in kept.items()}
        return cls(
            adapter,
            with_attributes,
            device,
            call.sample.seed,
            own=call.sample.inputs,
            likes=likes,
            layouts=layouts,
        )

    def as_reference(self) -> Kernel:
        """In the kernel's layouts, unless it refuses them: random numbers are drawn in memory order."""
        bridge, takes_layouts = self, False
        with tolerated(), np.errstate(all="ignore"):
            takes_layouts = not self.layouts or bool(self.forward(arranged(copies(self.own), self.layouts)))
        if not takes_layouts:
            bridge = replace(self, layouts={})
        return bridge.kernel("reference", contiguous=True)

    def kernel(self, name: str, *, contiguous: bool = False, **traits: Any) -> Kernel:
        """``traits`` are ``Kernel``'s other fields."""

        def made(bridge: Bridge) -> Kernel:
            return bridge.kernel(name, contiguous=contiguous, **traits)

        def recast(arithmetic: Arithmetic | None, dtype: DType) -> Kernel:
            return replace(made(self._recast(arithmetic, dtype)), recast=recast)

        def derived(change: Callable[[Bridge], Bridge]) -> Kernel:
            def recast_derived(arithmetic: Arithmetic | None, dtype: DType) -> Kernel:
                kernel = made(change(self._recast(arithmetic, dtype)))
                return replace(kernel, recast=recast_derived if self.adapter.recasts else None)

            return recast_derived(None, FLOAT64)

        def second_order(checked: Sequence[str], outputs: Sequence[str]) -> Kernel:
            return derived(lambda bridge: bridge._differentiated(checked, outputs))

        def transformed(transform: Transform) -> Kernel | None:
            is_possible = (
                self.adapter.has_modes if isinstance(transform, Jvp | Vmap) else self.adapter.mutable
            )
            return derived(lambda bridge: bridge._transformed(transform)) if is_possible else None

        return Kernel(
            name,
            self.forward,
            self.backward,
            device=self.device,
            contiguous=contiguous or not self.adapter.keeps_memory,
            autograd=True,
            second_order=second_order,
            transformed=transformed,
            dirty_memory=self.adapter.dirty_memory,
            recast=recast if self.adapter.recasts else None,
            reseeded=self._reseeded,
            autocast=lambda inputs: self.adapter.autocast_dtype(partial(self.forward, inputs)),
            weaknesses=lambda: self.notes.weaknesses,
            layouts=self.layouts,
            **traits,
        )

    def forward(self, inputs: Arrays) -> Arrays:
        return self._call(self._forward, inputs, {})

    def backward(self, douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        # A zero cotangent is left out: times an infinite slope, it would turn every gradient to NaN.
        if len(douts) > 1:
            douts = {name: dout for name, dout in douts.items() if np.any(dout)} or douts

        def gradients(wrt: Sequence[str]) -> Arrays:
            return self._call(partial(self._backward, wrt, outs), inputs, douts)

        wrt = self.wrt or [name for name, array in inputs.items() if is_floating(array.dtype)]
        try:
            found = gradients(wrt)
        except Exception as error:
            unsure = self.may_lack if self.wrt else wrt
            if not (unsure and _is_constant_argument(error)):
                raise
            wrt = [name for name in wrt if name not in unsure or _is_differentiable(gradients, name)]
            if not wrt:
                raise
            found = gradients(wrt)
        return {name: found.get(name) for name in inputs}

    def has_own_rules(self) -> bool:
        with self.adapter.calling(self.device, self.seed), self.scope(), self._lent(self.own, ()) as tensors:
            return self.adapter.has_own_rules(self.function, tensors)

    @contextmanager
    def _lent(self, arrays: Arrays, wanting: Collection[str]) -> Iterator[Tensors]:
        with ExitStack() as stack:
            loans = {
                name: Loan(
                    stack.enter_context(stand_in(array)) if name in self.private else np.asarray(array),
                    self.devices.get(name, self.device),
                    self.likes.get(name),
                    name in wanting,
                    name in self.held,
                )
                for name, array in arrays.items()
            }
            yield stack.enter_context(self.adapter.lent(loans))

    def _call(self, step: Callable[[Arrays, Arrays], Arrays], inputs: Arrays, douts: Arrays) -> Arrays:
        def bare_forward(arrays: Arrays) -> Arrays:
            return self._attempt(self._forward, arrays, {})

        run = partial(self._attempt, step, inputs, douts)
        return self.adapter.attempt(run, inputs, self.notes, bare_forward, self.own)

    def _attempt(self, step: Callable[[Arrays, Arrays], Arrays], inputs: Arrays, douts: Arrays) -> Arrays:
        """If the function refuses a trial layout, or draws random numbers, it gets the user's layout."""
        adapter = self.adapter
        if adapter.keeps_memory and any(map(_is_trial, (*inputs.values(), *douts.values()))):
            usual_inputs = cache(partial(all_guarded, inputs, self.layouts, "large"))
            # One that refuses strided inputs may still be handed a strided cotangent, and misread it.
            for is_usual in (False, True) if douts else (False,):
                arrays = usual_inputs() if is_usual else inputs
                with tolerated(), adapter.calling(self.device, self.seed) as drew, self.scope():
                    result = step(arrays, douts)
                    if not drew():  # random masks are drawn in memory order, so they would be others
                        return result
            inputs, douts = usual_inputs(), all_guarded(douts, {}, "large")
        with adapter.calling(self.device, self.seed), self.scope():
            return step(inputs, douts)

    def _forward(self, inputs: Arrays, douts: Arrays) -> Arrays:
        tracked = (*(self.wrt or ()), *self.asking) if self.tracks else ()
        with self._lent(inputs, tracked) as lent:
            tensors = lent | {name: self.adapter.track(lent[name]) for name in tracked}
            outputs = self._arrays(self.function(tensors))
            self._write_back(tensors, inputs)
        return outputs

    def _backward(self, wrt: Sequence[str], outs: Arrays, inputs: Arrays, douts: Arrays) -> Arrays:
        handed: Tensors = {}
        saved: Tensors = {}  # the outputs whose overwriting is to show
        before: dict[str, bytes] = {}

        def watched(tensors: Tensors) -> Tensors:
            handed.update(tensors)
            outputs = self.function(tensors)
            saved.update(
                {name: out for name, out in outputs.items() if name in outs and is_watched(outs[name])}
            )
            before.update({name: array.tobytes() for name, array in self._arrays(saved).items()})
            return outputs

        adapter = self.adapter
        loans = {
            name: Loan(np.asarray(dout), self.device, None, False, False) for name, dout in douts.items()
        }
        with adapter.lent(loans) as cotangents, self._lent(inputs, (*wrt, *self.asking)) as lent:
            tensors = lent | {name: adapter.track(lent[name]) for name in self.asking}
            function = watched if adapter.mutable else self.function
            gradients = self._arrays(adapter.vjp(function, tensors, wrt, cotangents, graph=False))
            self._write_back(handed, inputs)
            self._write_back(cotangents, douts)
        # Autograd saves the outputs of its own run of forward, and not ``outs``.
        for name, array in self._arrays(saved).items():
            if array.tobytes() != before[name]:
                _overwrite(outs[name], array)
        return gradients

    def _arrays(self, tensors: Tensors) -> Arrays:
        for name, tensor in tensors.items():
            if not self.adapter.is_tensor(tensor):
                due = f"a {self.adapter.name} tensor is due"
                raise ContractError(f"forward returned a {type(tensor).__name__} for {name}, but {due}")
        return {name: self.adapter.to_numpy(tensor) for name, tensor in tensors.items()}

    def _write_back(self, tensors: Tensors, arrays: Arrays) -> None:
        if self.adapter.mutable and not self.adapter.keeps_memory:
            for name in arrays.keys() - self.private:
                if is_watched(arrays[name]):
                    _overwrite(arrays[name], self.adapter.to_numpy(tensors[name]))

    def _recast(self, arithmetic: Arithmetic | None, dtype: DType) -> Bridge:
        if not arithmetic:
            return self
        function, adapter = self.adapter.recast(self.function, arithmetic, dtype)

        def reseeded(draw: int) -> Named:
            return self.adapter.recast(self._drawing(draw), arithmetic, dtype)[0]

        return replace(self, adapter=adapter, function=function, reseeded=reseeded)

    def _reseeded(self, draw: int) -> Forward:
        return replace(self, seed=self.seed ^ draw, function=self._drawing(draw)).forward

    def _drawing(self, draw: int) -> Named:
        return self.reseeded(draw) if self.reseeded else self.function

    def _transformed(self, transform: Transform) -> Bridge:
        def changed(function: Named) -> Named:
            return partial(applied, transform, self.adapter, function, self.held)

        bridge = replace(
            self, function=changed(self.function), reseeded=lambda draw: changed(self._drawing(draw))
        )
        # These two are calls of their own, which no backward follows.
        return replace(bridge, tracks=False) if isinstance(transform, Jvp | Vmap) else bridge

    def _differentiated(self, checked: Sequence[str], outputs: Sequence[str]) -> Bridge:
        """The backward as a function of its own, of the inputs and the cotangents."""
        cotangent_names = {name: grad_name(name) for name in outputs}

        def backward(tensors: Tensors) -> Tensors:
            inputs = {name: t for name, t in tensors.items() if name not in cotangent_names.values()}
            cotangents = {name: tensors[key] for name, key in cotangent_names.items()}
            found = self.adapter.vjp(self.function, inputs, checked, cotangents, graph=True)
            return {
                grad_name(name): found[name] if name in found else self.adapter.zeros_like(inputs[name])
                for name in checked
            }

        wrt = (*checked, *cotangent_names.values())
        return replace(self, function=backward, wrt=wrt, tracks=True, may_lack=frozenset(), reseeded=None)


def _is_trial(array: Array) -> bool:
    block = block_of(array)
    return not array.flags.c_contiguous if block is None else block.is_trial


def _overwrite(target: Any, source: Array) -> None:
    if isinstance(target, np.ndarray) and target.flags.writeable and target.shape == source.shape:
        target[...] = source


def _is_constant_argument(error: Exception) -> bool:
    return bool(_CONSTANT_ARGUMENT.search(f"{type(error).__name__}: {error}"))


def _is_differentiable(gradients: Callable[[Sequence[str]], Arrays], name: str) -> bool:
    try:
        gradients([name])
    except Exception as error:
        if _is_constant_argument(error):
            return False
        raise
    return True
