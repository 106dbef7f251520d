"""Match an op's inputs and attrs with the parameters of a public function."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from optest.backends.adapter import adapter_for
from optest.compat import spellings
from optest.core.call import Call
from optest.core.op import Framework

_P = inspect.Parameter
_POSITIONAL = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)


class MismatchError(ValueError):
    """The function cannot be called with the op's inputs and attrs."""


@dataclass(frozen=True)
class Input:
    """Stands for the tensor, or the list of tensors, in one of the op's slots."""

    position: int


@dataclass(frozen=True)
class Binding:
    """The arguments for one call of the function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    unmapped: dict[str, Any]  # the attrs that no parameter takes

    def apply(self, function: Any, inputs: list[Any]) -> Any:
        def fill(value: Any) -> Any:
            return inputs[value.position] if isinstance(value, Input) else value

        return function(*map(fill, self.args), **{name: fill(value) for name, value in self.kwargs.items()})


def bind(
    call: Call, signature: inspect.Signature, framework: Framework, own: bool, given: Collection[str]
) -> Binding:
    """``own`` says that the function is the framework's, and not a wrapper written for the op's attrs."""
    return _Binder(call, signature, framework, own).bind(given)


class _Binder:
    """Each step moves some inputs and attrs to parameters that are still free."""

    def __init__(self, call: Call, signature: inspect.Signature, framework: Framework, own: bool) -> None:
        self.call, self.framework, self.own = call, framework, own
        self.parameters = list(signature.parameters.values())
        self.free = {p.name: p for p in self.parameters if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)}
        self.slots = {slot.name: Input(i) for i, slot in enumerate(call.op.inputs)}
        self.present = [
            s.name for s, names in zip(call.op.inputs, call.layout, strict=True) if names is not None
        ]
        self.shape: tuple[int, ...] = next((a.shape for a in call.sample.inputs.values()), ())
        self.attrs = dict(call.attrs)
        self.values: dict[str, Any] = {}

    def bind(self, given: Collection[str]) -> Binding:
        given = {*given, *self._fold_mirrors()}
        for name in [name for name in self.attrs if name in self.free and not self.own]:
            if name not in spellings.AXIS or not self._everywhere(name):
                self._set(name, self.attrs.pop(name))
        rest = self._place_inputs()
        self._place_derived()
        for name in list(self.attrs):
            if name in self.attrs and (parameter := self._find(spellings.attr_synonyms(name))):
                self._place_attr(name, parameter)
        if not self.own:
            self._place_in_order(given)
        extra = {}
        if not self.own and any(p.kind is _P.VAR_KEYWORD for p in self.parameters):
            extra = {name: self.attrs.pop(name) for name in list(self.attrs) if name in given}
        args, kwargs = self._arguments(rest)
        return Binding(args, kwargs | extra, self.attrs)

    def _find(self, keys: Iterable[str]) -> inspect.Parameter | None:
        by_key = {spellings.key(name): parameter for name, parameter in self.free.items()}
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
            if spellings.key(slot.name) != spellings.key(attr) and self._find([spellings.key(slot.name)]):
                continue  # the function takes the tensor itself
            if value is not None:
                items = [
                    item for part in (value if slot.is_list else [value]) for item in np.ravel(part).tolist()
                ]
                listed = slot.is_list or len(items) != 1 or isinstance(self.attrs[attr], list | tuple)
                self.attrs[attr] = items if listed else items[0]
                self.present.remove(slot.name)
                folded.append(attr)
            del self.slots[slot.name]
        return folded

    def _place_inputs(self) -> list[Input]:
        """By name, and then in order. Gives those that are left for ``*args``."""
        unplaced = []
        first = next(iter(self.slots))
        for slot, marker in self.slots.items():
            keys = spellings.input_synonyms(slot)
            # The first input is the data, whatever else its name may mean.
            parameter = self._find(keys[:1] if slot == first else keys)
            if parameter and (slot in self.present or parameter.default is _P.empty):
                self._set(parameter.name, marker)
            elif slot in self.present:
                unplaced.append(slot)
        rest = []
        for slot in unplaced:
            if parameter := next((p for p in self.free.values() if p.kind in _POSITIONAL), None):
                self._set(parameter.name, self.slots[slot])
            elif any(p.kind is _P.VAR_POSITIONAL for p in self.parameters):
                rest.append(self.slots[slot])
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
                sizes = [length - sum(sections) - 1 if n == -1 else n for n in sections] or [
                    length // num
                ] * num
                by_size = "size" in parameter.name
                self._set(parameter.name, sizes if by_size else np.cumsum(sizes[:-1]).tolist())
        if "begin_norm_axis" in attrs and (parameter := self._find(["normalizedshape"])):
            self._set(parameter.name, list(self.shape[attrs.pop("begin_norm_axis") :]))
        algorithm = attrs.get("padding_algorithm")
        if self.own and algorithm in ("SAME", "VALID") and (parameter := self._find(["padding"])):
            self._set(parameter.name, attrs.pop("padding_algorithm").lower())
            attrs.pop("paddings", None)
        if "is_test" in attrs and (parameter := self._find(["training"])):
            self._set(parameter.name, not attrs.pop("is_test") and not attrs.pop("use_global_stats", False))
            attrs.pop("use_global_stats", None)
        for name in [name for name in attrs if spellings.key(name) in spellings.AXIS]:
            if self._everywhere(name):
                self._place_all_axes(name)

    def _everywhere(self, axis: str) -> bool:
        """True if the op works over all axes, and the function has no flag of its own for that."""
        attrs = self.call.attrs
        flags = [flag for flag in ("reduce_all", "flatten") if flag in attrs]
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
            self._set(parameter.name, self._fit(everything, parameter))
        for name in (axis, "reduce_all", "flatten"):
            self.attrs.pop(name, None)

    def _place_attr(self, name: str, parameter: inspect.Parameter) -> None:
        value, key = self.attrs.pop(name), spellings.key(name)
        if key in spellings.AXIS and isinstance(value, list | tuple | np.ndarray):
            value = tuple(int(axis) for axis in np.ravel(value))
            if not value and self.own and self.call.op.name == "squeeze2":
                return  # all axes, which is what leaving the argument out means
            if len(value) == 1 and self.own and spellings.key(parameter.name) in ("axis", "dim"):
                value = value[0]
        elif key in ("outdtype", "dtype"):
            dtype = spellings.dtype_of_code(value)
            if dtype is None and parameter.default is not _P.empty:
                return
            numpy = dtype is None or self.framework == "numpy"
            value = dtype if dtype is None or numpy else adapter_for(self.framework).native_dtype(dtype)
        elif key == "approximate" and isinstance(value, bool) and self.framework == "torch":
            value = "tanh" if value else "none"
        elif key == "paddings" and self.own and self.call.op.name == "pad" and self.framework != "paddle":
            pairs = np.reshape(value, (-1, 2))  # PyTorch's start at the last axis
            value = pairs[::-1].ravel().tolist() if self.framework == "torch" else pairs.tolist()
        elif key == "paddingidx" and value == -1:
            return
        elif key == "shape" and self.call.op.name == "reshape2" and self.framework != "paddle":
            value = [
                self.shape[i] if size == 0 and i < len(self.shape) else size for i, size in enumerate(value)
            ]
        self._set(parameter.name, self._fit(value, parameter))

    def _fit(self, value: Any, parameter: inspect.Parameter) -> Any:
        """Hold the value against the type in an operator's schema, so that the right overload is chosen."""
        if not self.own or self.framework != "torch":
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

    def _place_in_order(self, given: Collection[str]) -> None:
        """A wrapper's required parameters take the test's other attrs in order, if their numbers agree."""
        required = [name for name, p in self.free.items() if p.default is _P.empty]
        left = [name for name in self.attrs if name in given]
        if len(required) == len(left):
            for parameter, name in zip(required, left, strict=True):
                self._set(parameter, self.attrs.pop(name))

    def _arguments(self, rest: list[Input]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Leading values go by position: compiled functions do not always take keywords."""
        for name, parameter in self.free.items():
            if parameter.default is _P.empty:
                raise MismatchError(f"needs the argument {name!r}, which is no input or attr of the op")
        values, args = dict(self.values), []
        for parameter in self.parameters:
            leading = isinstance(values.get(parameter.name), Input) or parameter.default is _P.empty or rest
            if parameter.kind is _P.POSITIONAL_ONLY:
                args.append(values.pop(parameter.name, parameter.default))
            elif parameter.kind in _POSITIONAL and parameter.name in values and leading:
                args.append(values.pop(parameter.name))
            else:
                break
        return (*args, *rest), values
