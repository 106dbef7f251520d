"""An op: its slots, its kernels and rules, and its other implementations."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from optest.core.dtypes import DType, as_dtype
from optest.core.errors import Names, name_list, suggests_keywords, unknown
from optest.core.kernel import InPlace
from optest.core.options import NAME_TYPES, read_in_place
from optest.core.precision import Precision, PrecisionLike, read_precision

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

Framework: TypeAlias = Literal["numpy", "torch", "jax", "paddle"]
RuleKind: TypeAlias = Literal["comp", "prim"]  # a forward rule, or a backward rule

FRAMEWORKS: tuple[Framework, ...] = get_args(Framework)
# Names of the implementations that every op may have; an attached one cannot take them.
OWN_KERNEL, RULE, PYTHON_API = "numpy", "rule", "python_api"
REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Slot:
    """A named input or output. Written ``"X"``, ``"X[]"`` (a list), ``"X?"`` (optional) or ``"X[]?"``."""

    name: str
    is_list: bool = False
    optional: bool = False

    @classmethod
    def parse(cls, text: str) -> Slot:
        match = re.fullmatch(r"([^\[\]?\s]+)(\[\])?(\?)?", text)
        if not match:
            raise ValueError(f"slot {text!r} must be a name, followed by '[]' for a list and '?' if optional")
        return cls(match[1], bool(match[2]), bool(match[3]))

    def __str__(self) -> str:
        return self.name + "[]" * self.is_list + "?" * self.optional


@dataclass(frozen=True)
class Parameters:
    """What a function takes besides its arrays."""

    attrs: dict[str, Any]  # name to default, or to REQUIRED
    any_attr: bool
    first_default: int  # position of the first array that has a default
    positional: tuple[str, ...] = ()
    takes_arrays: bool = True  # whether there are parameters for that many arrays

    @classmethod
    def of(cls, function: Function, arrays: int) -> Parameters:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # a ctypes function has no signature
            return cls({}, False, arrays)
        if hasattr(function, "nin"):  # a ufunc's keywords are NumPy's, not the op's
            return cls({}, False, arrays)
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        named = [p for p in positional[arrays:] if p.kind is p.POSITIONAL_OR_KEYWORD]
        named += [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        defaults = (i for i, p in enumerate(positional[:arrays]) if p.default is not p.empty)
        any_attr = any(p.kind is p.VAR_KEYWORD for p in parameters)
        attrs = {p.name: p.default for p in named}
        enough = len(positional) >= arrays or any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return cls(attrs, any_attr, next(defaults, arrays), tuple(p.name for p in positional), enough)

    def pick(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of ``attrs`` that the function names."""
        return {name: value for name, value in attrs.items() if self.any_attr or name in self.attrs}


@dataclass(eq=False)
class Implementation:
    """Another kernel for a registered op. Made by ``Op.implementation``."""

    name: str
    forward: Function
    framework: Framework
    device: str
    dtypes: tuple[DType, ...] | None
    contiguous: bool
    in_place: InPlace
    precision: Precision | None = None
    backward_kernel: Function | None = None

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        return self.forward(*inputs, **attrs)

    def backward(self, kernel: F) -> F:
        """Decorator: the backward of an implementation that works on NumPy arrays."""
        if self.framework != "numpy":
            raise TypeError(
                f"{self.name!r} takes its gradient from {self.framework}'s autograd, not a backward"
            )
        self.backward_kernel = _callable(kernel, "backward")
        return kernel


class Op:
    """A registered operator. Calling it runs its forward kernel."""

    has_kernel = True  # false for an op that only a test's python_api defines

    def __init__(
        self,
        name: str,
        forward: Function,
        inputs: Sequence[str | Slot],
        outputs: Sequence[str | Slot] = ("Out",),
        *,
        dtypes: Iterable[Any] | None = None,
        exact: Iterable[str] = (),
        contiguous: bool = False,
        in_place: bool | Names = False,
        numerically_differentiable: bool = True,
        ignored_attrs: Iterable[str] = (),
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """The arguments are ``register_op``'s. No registry knows the op."""
        self.name, self.forward = name, _forward(forward, "forward")
        self._inputs, self.outputs = _slots(inputs, "inputs"), _slots(outputs, "outputs")
        self.dtypes = read_dtypes(dtypes)
        self.exact = frozenset(name_list(exact, "exact"))
        self.contiguous = contiguous
        self.in_place = _declared_in_place(in_place)
        self.numerically_differentiable = numerically_differentiable
        self.ignored_attrs = tuple(name_list(ignored_attrs, "ignored_attrs"))
        self.aliases = dict(aliases or {})
        _require_slots(self.exact, self._inputs, "input", "in exact")
        _require_slots(self.aliases.values(), self._inputs + self.outputs, "slot", "in aliases")
        self.backward_kernel: Function | None = None
        self.forward_rule: Function | None = None
        self.backward_rule: Function | None = None
        self.implementations: dict[str, Implementation] = {}
        self.__name__, self.__doc__ = name, self.forward.__doc__

    @cached_property
    def parameters(self) -> Parameters:
        """Forward's attrs with their defaults."""
        return Parameters.of(self.forward, len(self._inputs))

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        """The input slots. One whose parameter has a default is optional, marked so or not."""
        first = self.parameters.first_default
        return tuple(replace(s, optional=True) if i >= first else s for i, s in enumerate(self._inputs))

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        missing = self.inputs[len(inputs) :]
        if all(slot.optional for slot in missing):
            inputs += (None,) * len(missing)
        # Inside a composite rule the inputs are traced values, which record the call.
        for value in inputs:
            for item in value if isinstance(value, list | tuple) else (value,):
                if hasattr(item, "__optest_call__"):
                    return item.__optest_call__(self, inputs, attrs)
        return self.forward(*inputs, **attrs)

    def bind_attrs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check ``given`` and add the defaults. ``None`` stands for the default."""
        declared = self.parameters.attrs
        attrs = dict(declared)
        for name, value in given.items():
            if name in declared or (self.parameters.any_attr and name not in self.ignored_attrs):
                if value is not None:
                    attrs[name] = value
            elif name not in self.ignored_attrs:
                raise ValueError(
                    unknown("attr", name, [*declared, *self.ignored_attrs], f"of op {self.name!r}")
                )
        for name, value in attrs.items():
            if value is REQUIRED:
                raise ValueError(f"op {self.name!r} needs the attr {name!r}, which has no default")
        return attrs

    def backward(self, kernel: F) -> F:
        """Decorator: the backward kernel, ``(dout, out, *inputs)`` plus the attrs that it names."""
        self.backward_kernel = _callable(kernel, "backward")
        return kernel

    def composite(self, rule: F) -> F:
        """Decorator: the forward written in primitive ops, with forward's parameters."""
        self.forward_rule = _callable(rule, "a rule")
        return rule

    def composite_backward(self, rule: F) -> F:
        """Decorator: the backward written in primitive ops, with backward's parameters."""
        self.backward_rule = _callable(rule, "a rule")
        return rule

    @suggests_keywords
    def implementation(
        self,
        name: str | None = None,
        *,
        framework: Framework = "numpy",
        device: str = "cpu",
        dtypes: Iterable[Any] | None = None,
        contiguous: bool = False,
        in_place: bool | Names = False,
        precision: PrecisionLike | None = None,
        replace: bool = False,
    ) -> Callable[[Function], Implementation]:
        """Decorator: attach another kernel, which the op's checks then cover too.

        It takes the op's inputs, as arrays of ``framework`` on ``device``, and the attrs that it names.
        """
        if name is not None and not isinstance(name, str):
            raise TypeError("implementation needs parentheses: write @op.implementation(...)")
        if framework not in FRAMEWORKS:
            raise ValueError(unknown("framework", framework, FRAMEWORKS))
        traits = read_dtypes(dtypes), contiguous, _declared_in_place(in_place), read_precision(precision)

        def attach(kernel: Function) -> Implementation:
            label = name or f"{framework}:{device}"
            if label in (OWN_KERNEL, RULE, PYTHON_API):
                raise ValueError(
                    f"the name {label!r} is taken by a kernel that every op may have; choose another"
                )
            if label in self.implementations and not replace:
                raise ValueError(
                    f"op {self.name!r} already has an implementation {label!r}; "
                    "give this one another name, or pass replace=True"
                )
            forward = _forward(kernel, "an implementation")
            made = Implementation(label, forward, framework, device, *traits)
            self.implementations[label] = made
            return made

        return attach


def define_op(name: str, *slots: Sequence[str], **traits: Any) -> Callable[[Function], Op]:
    """Decorator: make a forward kernel an ``Op``."""
    return lambda forward: Op(name, forward, *slots, **traits)


def _declared_in_place(value: object) -> InPlace:
    """What is no list of names counts by its truth, as it always has."""
    return read_in_place(value) if isinstance(value, NAME_TYPES) and value else bool(value)


def _require_slots(names: Iterable[str], slots: Sequence[Slot], kind: str, where: str) -> None:
    valid = [slot.name for slot in slots]
    for name in sorted(set(names).difference(valid)):
        raise ValueError(unknown(kind, name, valid, where))


def _slots(names: Sequence[str | Slot], what: str) -> tuple[Slot, ...]:
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not all(isinstance(name, str | Slot) for name in listed):
        raise TypeError(f"{what} must be a list of slot names in order, not {names!r}")
    slots = tuple(Slot.parse(str(name)) for name in listed)
    if not slots or len({slot.name for slot in slots}) < len(slots):
        raise ValueError(f"{what} must name at least one slot, and each only once, not {names!r}")
    return slots


def read_dtypes(specs: Iterable[Any] | None) -> tuple[DType, ...] | None:
    if specs is None:
        return None
    listed = list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
    if not listed:
        raise ValueError("dtypes is empty; leave it out to allow every dtype")
    return tuple(as_dtype(spec) for spec in listed)


def _forward(function: Function, what: str) -> Function:
    """Under stacked decorators, the plain function: only its signature tells the attrs."""
    return function.forward if isinstance(function, Op | Implementation) else _callable(function, what)


def _callable(function: Function, what: str) -> Function:
    if not callable(function):
        raise TypeError(f"{what} must be callable, not {function!r}")
    return function
