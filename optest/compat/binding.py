"""Match an op's inputs and attrs with the parameters of a public function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optest.compat import spellings
from optest.compat.arguments import POSITIONAL, Binding, Input, MismatchError
from optest.compat.attr_values import OMITTED, converted, fitted
from optest.compat.paddle_ops import Order
from optest.core.call import Call
from optest.core.op import Framework

_P = inspect.Parameter
# Parameters of Paddle's functions that no op's attr is meant for.
_NOT_THE_OPS = ("name", "out", "output")


class Binder:
    """Each step moves some inputs and attrs to parameters that are still free.

    ``own`` says that the function is the framework's, and not a wrapper written for the op's attrs.
    ``given`` has the attrs that the test sets.
    """

    def __init__(
        self,
        call: Call,
        signature: inspect.Signature,
        framework: Framework,
        own: bool,
        given: Mapping[str, Any],
        order: Order | None,
    ) -> None:
        self.call, self.framework, self.own, self.given = call, framework, own, set(given)
        self.order: tuple[str, ...] = (*order.inputs, *order.attrs) if order else ()
        self.parameters = list(signature.parameters.values())
        self.free = {p.name: p for p in self.parameters if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)}
        self.as_paddle_does = bool(order) and not call.op.has_kernel
        self.slots = {
            slot.name: Input(i, self.as_paddle_does and not own, bool(order and slot.name in order.attrs))
            for i, slot in enumerate(call.op.inputs)
        }
        self.present = [
            s.name for s, names in zip(call.op.inputs, call.layout, strict=True) if names is not None
        ]
        self.shape: tuple[int, ...] = next((a.shape for a in call.sample.inputs.values()), ())
        # Paddle's defaults are for its ops, and often mean nothing to its functions.
        self.attrs = {n: v for n, v in call.attrs.items() if call.op.has_kernel or n in self.given}
        self.ignored = {name: value for name, value in given.items() if name not in call.attrs}
        self.values: dict[str, Any] = {}
        self.kept: dict[str, str] = {}

    def bind(self, matters: Callable[[str, Any], bool]) -> Binding:
        """``matters`` tells whether an attr with this value changes the op's result."""
        folded = [] if self.as_paddle_does else self._fold_mirrors()
        self.given.update(folded)
        if self.as_paddle_does:
            self._place_as_paddle_does()
        for name in [name for name in self.attrs if name in self.free and not self.own]:
            if name not in spellings.AXIS or not self._everywhere(name):
                self._place_attr(name, self.free[name], as_it_is=True)
        rest = self._place_inputs()
        self._place_derived()
        for name in list(self.attrs):
            if name in self.attrs and (parameter := self._find(spellings.attr_synonyms(name))):
                self._place_attr(name, parameter)
        if not self.own:
            self._place_in_order()
        self._place_what_is_needed(lambda name: name in folded or matters(name, self.attrs[name]))
        # What the op ignores may still mean something to Paddle's function, after the op's arguments.
        for parameter in self.parameters[len(self.order) :] if self.order else ():
            if parameter.name in self.free and parameter.name in self.ignored:
                self._set(parameter.name, self.ignored[parameter.name])
        if not self.own and any(p.kind is _P.VAR_KEYWORD for p in self.parameters):
            self.values |= {name: self.attrs.pop(name) for name in list(self.attrs) if name in self.given}
        for name, parameter in self.free.items():
            if parameter.default is _P.empty:
                raise MismatchError(f"needs the argument {name!r}, which is no input or attr of the op")
        return Binding(self.parameters, self.values, rest, self.attrs, self.kept)

    def _place_as_paddle_does(self) -> None:
        """For one of Paddle's ops whose attrs we know nothing of. A name goes before a position."""
        if self.own:
            self._place_derived()
        for name in self.order:
            found = self.free.get(name) or self._find([spellings.key(name)])
            if found and (name in self.present or name in self.attrs):
                self._place(name, found)
        self._place_by_position(self.order)

    def _place_what_is_needed(self, matters: Callable[[str], bool]) -> None:
        """For an op that we know, Paddle's order is the last resort."""
        needed = (
            name
            if p.default is _P.empty or (name in self.attrs and p.name in self.free and matters(name))
            else ""
            for name, p in zip(self.order, self.parameters, strict=False)
        )
        self._place_by_position(list(needed))

    def _place_by_position(self, order: Sequence[str]) -> None:
        positional = (p for p in self.parameters if p.kind in POSITIONAL)
        for name, parameter in zip(order, positional, strict=False):
            if parameter.name not in self.free or self._is_for_another(parameter.name, name):
                continue
            is_required = parameter.default is _P.empty
            if name in self.attrs or (name in self.slots and (is_required or name in self.present)):
                self._place(name, parameter)
            elif is_required and name not in self.given and name in self.call.attrs:
                self._set(parameter.name, self.call.attrs[name])

    def _is_for_another(self, parameter: str, name: str) -> bool:
        """Whether a parameter's name shows that it is not meant for the argument in its position."""
        if parameter == "dtype":
            return spellings.key(name) not in spellings.DTYPE
        others = set(map(spellings.key, self.call.attrs)) - {spellings.key(name)}
        return parameter in _NOT_THE_OPS or (
            self.own and name in self.attrs and spellings.key(parameter) in others
        )

    def _place(self, name: str, parameter: inspect.Parameter) -> None:
        if name in self.slots:
            self._set(parameter.name, self.slots.pop(name))
        else:
            self._place_attr(name, parameter, as_it_is=not self.own)

    def _find(self, keys: Iterable[str], *attrs: str) -> inspect.Parameter | None:
        """A free parameter of one of these names, which wants what ``attrs`` say, if any are named."""
        by_key = {spellings.key(n): p for n, p in self.free.items() if not attrs or self._wants(p, *attrs)}
        return next((by_key[key] for key in keys if key in by_key), None)

    def _set(self, parameter: str, value: Any) -> None:
        del self.free[parameter]
        self.values[parameter] = value

    def _fold_mirrors(self) -> list[str]:
        """Turn inputs such as ``ShapeTensor`` into the attrs that they override."""
        folded = []
        for slot, value in zip(
            self.call.op.inputs, self.call.arguments(self.call.sample.inputs), strict=True
        ):
            attr = spellings.mirrored_attr(slot.name, self.attrs) if slot.optional else None
            if attr is None:
                continue
            keys = {spellings.key(slot.name), spellings.key(slot.name).removesuffix("list")}
            if parameter := self._find(sorted(keys - {spellings.key(attr)}, reverse=True)):
                if value is not None:  # the function takes the tensor itself
                    self._place(slot.name, parameter)
                    del self.attrs[attr]
                continue
            if value is not None:
                items = [
                    item for part in (value if slot.is_list else [value]) for item in np.ravel(part).tolist()
                ]
                listed = slot.is_list or len(items) != 1 or isinstance(self.attrs[attr], list | tuple)
                self.attrs[attr] = items if listed else items[0]
                self.present.remove(slot.name)
                self.order = tuple(attr if name == slot.name else name for name in self.order)
                folded.append(attr)
            del self.slots[slot.name]
        return folded

    def _place_inputs(self) -> list[Input]:
        """By name, and then in order. Gives those that are left for ``*args``."""
        unplaced = []
        first = next((slot.name for slot in self.call.op.inputs), None)
        for slot in list(self.slots):
            keys = spellings.input_synonyms(slot)
            # The first input is the data, whatever else its name may mean.
            parameter = self._find(keys[:1] if slot == first else keys)
            if parameter and (slot in self.present or parameter.default is _P.empty):
                self._place(slot, parameter)
            elif slot in self.present:
                unplaced.append(slot)
        rest = []
        for slot in unplaced:
            if self.as_paddle_does and slot not in self.order:
                continue  # Paddle's kernel does not take it
            if parameter := next((p for p in self.free.values() if p.kind in POSITIONAL), None):
                self._place(slot, parameter)
            elif any(p.kind is _P.VAR_POSITIONAL for p in self.parameters):
                rest.append(self.slots.pop(slot))
            else:
                raise MismatchError(f"has no parameter for the input {slot!r}")
        return rest

    def _place_derived(self) -> None:
        """Parameters that say the same as the op's attrs in other terms."""
        attrs = self.attrs
        attrs.pop("in_dtype", None)  # it only describes the input
        if "sections" in attrs and "num" in attrs:
            if parameter := self._find(["numorsections"]):
                sections, num = attrs.pop("sections"), attrs.pop("num")
                self._set(parameter.name, list(sections) or num)
            elif parameter := self._find(["splitsizeorsections", "indicesorsections"]):
                sections, num = attrs.pop("sections"), attrs.pop("num")
                length = self.shape[attrs.get("axis", self.values.get("axis", 0))]
                rest = length - sum(sections) - 1  # what a section of -1 stands for
                sizes = [rest if n == -1 else n for n in sections] or [length // num] * num
                by_size = "size" in parameter.name
                self._set(parameter.name, sizes if by_size else np.cumsum(sizes[:-1]).tolist())
        if "begin_norm_axis" in attrs and (parameter := self._find(["normalizedshape"], "begin_norm_axis")):
            self._set(parameter.name, list(self.shape[attrs.pop("begin_norm_axis") :]))
        algorithm = attrs.get("padding_algorithm")
        if self.own and algorithm in ("SAME", "VALID") and (parameter := self._find(["padding"])):
            self._set(parameter.name, attrs.pop("padding_algorithm").lower())
            attrs.pop("paddings", None)
        if "is_test" in attrs and (parameter := self._find(["training"], "is_test", "use_global_stats")):
            self._set(parameter.name, not attrs.pop("is_test") and not attrs.pop("use_global_stats", False))
            attrs.pop("use_global_stats", None)
        for name in [name for name in attrs if spellings.key(name) in spellings.AXIS]:
            if self._everywhere(name):
                self._place_all_axes(name)

    def _everywhere(self, axis: str) -> bool:
        """True if the op works over all axes, and the function has no flag of its own for that."""
        attrs = self.call.attrs
        flags = [flag for flag in ("reduce_all", "flatten") if flag in attrs and flag in self.attrs]
        if not flags or any(flag in self.free or flag in self.values for flag in flags):
            return False
        return any(attrs[flag] for flag in flags) or np.size(self.attrs[axis]) == 0 or not self.shape

    def _place_all_axes(self, axis: str) -> None:
        parameter = self._find(spellings.attr_synonyms(axis))
        reduces = "reduce_all" in self.attrs
        if parameter is None and not reduces:
            return
        if parameter is not None:
            # None means all axes in every framework, but PyTorch's operators do not all take it.
            takes_none = parameter.default is None or (self.own and self.framework != "torch")
            everything = tuple(range(len(self.shape))) if reduces and not takes_none else None
            self._set(parameter.name, fitted(everything, parameter, self.framework, self.own))
        for name in (axis, "reduce_all", "flatten"):
            self.attrs.pop(name, None)

    def _place_attr(self, name: str, parameter: inspect.Parameter, as_it_is: bool = False) -> None:
        value = self.attrs.pop(name)
        # An unset dtype is -1 in an op, which no function takes.
        if not as_it_is or (name not in self.given and spellings.key(name) in spellings.DTYPE):
            value = converted(self.call, name, value, parameter, self.framework, self.own)
        if not self._wants(parameter, name):
            del self.free[parameter.name]
            self.kept[parameter.name] = name
        elif value is not OMITTED:
            self._set(parameter.name, value)

    def _wants(self, parameter: inspect.Parameter, *attrs: str) -> bool:
        """A wrapper keeps its own default, unless the test sets one of ``attrs``."""
        return self.own or parameter.default is _P.empty or not self.given.isdisjoint(attrs)

    def _place_in_order(self) -> None:
        """A wrapper's required parameters take the test's other attrs in order, if their numbers agree."""
        required = [name for name, p in self.free.items() if p.default is _P.empty]
        left = [name for name in self.attrs if name in self.given]
        if len(required) == len(left):
            for parameter, name in zip(required, left, strict=True):
                self._set(parameter, self.attrs.pop(name))
