"""Reads what ``gradcheck``, ``compare`` or ``sweep`` was told, and makes the plan of one call from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from optest.backends.adapter import Adapter
from optest.backends.arguments import Arguments, Bound
from optest.backends.framework_call import FrameworkCall, adapter_of
from optest.backends.module_state import contents_restored
from optest.backends.modules import owner_of
from optest.backends.numpy_call import bind_numpy
from optest.checks.modes import missing
from optest.core.dtypes import FLOAT8S, FLOAT64, DType, is_floating
from optest.core.errors import Names, name_list, unknown
from optest.core.kernel import Arrays, Kernel, Sample, refusal
from optest.core.op import Function, Op, read_dtypes
from optest.core.options import (
    CompareOptions,
    GradOptions,
    Loosening,
    Mode,
    Ties,
    read_in_place,
    read_modes,
    require_count,
    require_order,
    require_ties,
)
from optest.core.plan import Origin, Plan
from optest.core.precision import PrecisionLike, precision_of, read_precision
from optest.core.result import CheckName
from optest.core.seeding import seed_for, seeded
from optest.declare.left_out import Planner, with_left_out
from optest.declare.pairs import bind_alone, bind_pair, made_by

__unittest = True

_NOTHING_FLOATING = "there is no floating array among the arguments, so no gradient to check"
_NEEDS_BACKWARD = "for NumPy arrays pass backward=, a function of (dout, out, *args)"


@dataclass(frozen=True)
class PlainCall:
    """The fields are ``compare``'s parameters, or with no ``reference`` those of ``gradcheck``."""

    fn: Function
    reference: Function | Op | None
    args: Any
    kwargs: Mapping[str, Any] | None
    origin: Origin
    backward: Function | None = None
    inputs_to_check: Names | None = None
    output_names: Names | None = None
    modes: Sequence[Mode] | None = None
    order: int = 1
    precision: PrecisionLike | None = None
    contiguous: bool = False
    in_place: bool | Names = False
    ties: Ties = "strict"
    max_relative_error: float | None = None
    atol: float | None = None
    max_calls: int | None = None
    exhaustive: bool = False
    dtypes: Iterable[Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(
                f"{'fn' if self.reference is None else 'kernel'} must be callable, not {self.fn!r}"
            )
        if self.backward is not None and not callable(self.backward):
            raise TypeError(f"backward must be callable, not {self.backward!r}")
        if self.kwargs is not None and not isinstance(self.kwargs, Mapping):
            kind = type(self.kwargs).__name__
            raise TypeError(f"kwargs must be a dict, not a {kind}; args is one tuple of arguments")
        modes = read_modes(self.modes)
        if self.reference is not None and not modes and (self.inputs_to_check or self.order == 2):
            raise ValueError("modes=[] compares outputs only, so it takes no inputs_to_check and no order=2")
        require_order(self.order, modes)
        require_ties(self.ties)
        require_count("max_calls", self.max_calls)
        # Any of these may be an iterator, and a sweep reads them for each case.
        for name, value in (
            ("modes", None if self.modes is None else modes),
            ("inputs_to_check", _names(self.inputs_to_check, "inputs_to_check")),
            ("output_names", _names(self.output_names, "output_names")),
            ("dtypes", read_dtypes(self.dtypes)),
        ):
            object.__setattr__(self, name, value)

    @cached_property
    def name(self) -> str:
        """The same in every run, as the seed is made from it."""
        fn: Any = getattr(self.fn, "func", self.fn)
        name = getattr(fn, "__name__", None)
        if name == "apply" and isinstance(getattr(fn, "__self__", None), type):
            return str(fn.__self__.__name__)
        return name if isinstance(name, str) else type(fn).__name__

    @cached_property
    def seed(self) -> int:
        return seed_for("gradcheck" if self.reference is None else "compare", self.name)

    @cached_property
    def written(self) -> Arguments:
        args = self.args if isinstance(self.args, tuple | list) else (self.args,)
        return Arguments(self.fn, args, self.kwargs or {})

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Round the making of the plan and its run. It puts back what the modules hold."""
        adapter = self._framework[0]
        owners = owner_of(self.fn), owner_of(self.reference), *self.written.leaves.values()
        modules = [owner for owner in owners if adapter and isinstance(owner, adapter.module_types)]
        with seeded(self.seed), contents_restored(modules, adapter) if adapter else nullcontext():
            yield

    def plan(self) -> Plan:
        """Making it may call the kernel."""
        modes, wanted = read_modes(self.modes), _names(self.inputs_to_check, "inputs_to_check")
        adapter, has_gradient = self._framework[0], bool({"reverse", "forward"} & set(modes))
        self.require_modes(modes)
        is_named = self.reference is None or self._is_named
        if not (adapter or self.backward) and is_named:
            absent = "there is no PyTorch, JAX or Paddle tensor among the arguments"
            raise TypeError(
                f"{absent if self.reference is None else 'a gradient was asked for'}; {_NEEDS_BACKWARD}"
            )
        if self.reference is not None and not (has_gradient and (adapter or self.backward)):
            wanted, is_named = (), False
        planner: Planner = self._gradcheck if self.reference is None else self._compare
        plan, bound = with_left_out(planner, wanted, needs_gradient=is_named)
        if is_named and not bound.checked:
            raise ValueError(_NOTHING_FLOATING)
        if reason := refusal(read_dtypes(self.dtypes), plan.sample):
            raise ValueError(f"dtypes must include those of the arguments: {reason}")
        return plan if "reverse" in modes else replace(plan, follow_up=None)

    def require_modes(self, modes: Sequence[Mode]) -> None:
        adapter = self._framework[0]
        for mode in (mode for mode in modes if mode != "reverse" and not (adapter and adapter.has_modes)):
            raise missing(mode)

    def definition(self) -> tuple[Kernel, Arrays, frozenset[str]]:
        """Forward of the reference, or else of ``fn``, with its inputs and those of them that modules hold.

        It calls neither.
        """
        kernel, inputs, held = bind_alone(
            self._arguments, self._framework[0], self.reference or self.fn, self.seed
        )
        if self.reference is None:
            kernel = replace(kernel, recast=None, dtypes=read_dtypes(self.dtypes))
        return kernel, inputs, held

    @property
    def _is_named(self) -> bool:
        """Whether ``compare`` was asked for gradients in so many words."""
        return bool(
            self.inputs_to_check or self.modes or self.order == 2 or (self.backward and self.modes is None)
        )

    @cached_property
    def _framework(self) -> tuple[Adapter | None, DType]:
        """The adapter, or None for NumPy, and the dtype that a call with no array is taken to have."""
        adapter = adapter_of(self.written, has_backward=self.backward is not None)
        if adapter and self.backward:
            raise TypeError(f"backward= is for NumPy arrays; these take their gradient from {adapter.name}")
        has_arrays = adapter or any(isinstance(value, np.ndarray) for value in self.written.leaves.values())
        if has_arrays or self.reference is None:
            return adapter, FLOAT64
        with seeded(self.seed):
            return made_by(self.reference, self.written)

    @cached_property
    def _arguments(self) -> Arguments:
        return self.written.with_constants(positional=self._framework[0] is not None)

    def _gradcheck(self, wanted: Sequence[str] | None) -> tuple[Plan, Bound]:
        with seeded(self.seed):
            if adapter := self._framework[0]:
                bound = FrameworkCall(
                    self._arguments, adapter, self.seed, wanted, dense=self.contiguous
                ).bound()
            else:
                bound = bind_numpy(self._arguments, self.backward, wanted, dense=self.contiguous)
        if not (candidates := bound.checked or tuple(bound.left_out())):
            raise ValueError(_NOTHING_FLOATING)
        self._validate(bound)
        options = self._gradient(candidates, _names(self.output_names, "output_names") or bound.outputs)
        options = replace(
            options, exhaustive=self.exhaustive, with_outputs=True, modes=read_modes(self.modes)
        )
        kernel = replace(self._declared(bound.kernel), dtypes=read_dtypes(self.dtypes))
        check: CheckName = "gradient" if self.order == 1 else "double gradient"
        return Plan(
            check, self._sample(bound), (kernel,), options, self.origin, max_calls=self.max_calls
        ), bound

    def _compare(self, wanted: Sequence[str] | None) -> tuple[Plan, Bound]:
        assert self.reference is not None
        adapter, outputs = self._framework[0], _names(self.output_names, "output_names")
        options = CompareOptions(
            outputs,
            None,
            warns_of_omitted=adapter is not None and not adapter.mutable,
            is_named=self._is_named,
            order=self.order,
            loosening=Loosening(self.max_relative_error, self.atol),
            modes=read_modes(self.modes),
        )
        with seeded(self.seed):
            given = self._arguments, adapter, self.backward, self.reference, wanted, self.seed
            bound, theirs, weaknesses = bind_pair(*given, read_in_place(self.in_place), dense=self.contiguous)
        self._validate(bound)
        # An output that is named must have its gradient.
        gradient = (
            self._gradient(bound.checked, None if outputs else bound.outputs) if bound.checked else None
        )
        options = replace(options, gradient=gradient, optional=bound.optional, parameters=bound.held)
        ours = replace(self._declared(bound.kernel), dtypes=())
        fields = self._sample(bound), (ours,), options, self.origin, theirs
        return Plan("reference", *fields, weaknesses=weaknesses, max_calls=self.max_calls), bound

    def _gradient(self, checked: tuple[str, ...], outputs: tuple[str, ...] | None) -> GradOptions:
        return GradOptions(checked, outputs, self.max_relative_error, self.atol, ties=self.ties)

    def _validate(self, bound: Bound) -> None:
        for name in bound.checked:
            if name not in bound.inputs:
                raise ValueError(unknown("input", name, bound.inputs, "in inputs_to_check"))
            if not is_floating(bound.inputs[name].dtype):
                raise ValueError(f"input {name!r} is {bound.inputs[name].dtype}, which has no gradient")
        if self.order == 2 and bound.kernel.second_order is None:
            raise ValueError(
                "order=2 needs a framework's autograd; check a NumPy backward as a function of its own"
            )

    def _declared(self, kernel: Kernel) -> Kernel:
        allowed = read_in_place(self.in_place)
        if allowed is not True:
            allowed = frozenset[str]().union(
                *(names for names in (allowed, kernel.in_place) if isinstance(names, frozenset))
            )
        contiguous, precision = kernel.contiguous or self.contiguous, read_precision(self.precision)
        return replace(kernel, contiguous=contiguous, in_place=allowed, precision=precision)

    def _sample(self, bound: Bound) -> Sample:
        return self.sample(bound.inputs, bound.held, bound.checked)

    def sample(self, inputs: Arrays, held: frozenset[str], checked: Sequence[str] = ()) -> Sample:
        dtypes = {name: array.dtype for name, array in inputs.items()}
        floating = [dtypes[name] for name in checked] or list(filter(is_floating, dtypes.values()))
        # With mixed precision, the narrowest gradient sets what can be asked of the others.
        dtype = (
            max(floating, key=precision_of) if floating else next(iter(dtypes.values()), self._framework[1])
        )
        # Quantised operands are never widened for the kernel.
        exact = frozenset(name for name in dtypes if dtypes[name] in FLOAT8S and name not in checked)
        return Sample(self.name, inputs, dtype, self.seed, exact, held=held)


def _names(names: Names | None, what: str) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not (listed := name_list(names, what)):
        raise ValueError(f"{what} is empty; leave it out to check all")
    return tuple(listed)
