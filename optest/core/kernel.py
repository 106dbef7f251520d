"""The one shape in which checks see every implementation: a forward/backward pair over named arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from optest.core.allowances import Allowance
from optest.core.budget import Budget
from optest.core.dirty import dirty_numpy
from optest.core.dtypes import Array, DType, is_floating, with_precision
from optest.core.fatal import describe
from optest.core.memory import Layouts
from optest.core.precision import Precision
from optest.core.transforms import Transform

Arrays: TypeAlias = dict[str, Array]
Direction: TypeAlias = Literal["forward", "backward"]
Forward: TypeAlias = Callable[[Arrays], Arrays]
Backward: TypeAlias = Callable[[Arrays, Arrays, Arrays], dict[str, Array | None]]
# Whether a kernel may overwrite its arguments, or the names of those that it may.
InPlace: TypeAlias = bool | frozenset[str]
# How a framework's reference is made to compute, whatever casts it has: all in float64; all in the dtype;
# or the same with rounded constants and the hardware's fast functions.
Arithmetic: TypeAlias = Literal["wide", "narrow", "hardware"]


def copies(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def refused_layouts(direction: Direction, layouts: Layouts, error: Exception) -> str:
    """The weakness of a kernel that runs only on plain arrays, where the user gave others."""
    given = f"the memory layout of {', '.join(layouts)} as given ({describe(error)})"
    return f"{direction} refused {given}, so it was checked on contiguous copies"


def grad_name(name: str) -> str:
    return f"{name}@GRAD"


def slot_of(name: str) -> str:
    """The list that an array such as ``Out[0]`` belongs to, or else its own name."""
    return name.partition("[")[0]


def tensor_words(name: str, is_gradient: bool) -> str:
    return f"the gradient of {name}" if is_gradient else name


def speaks_of_backward(summary: str) -> bool:
    """Of a broken contract. Its summary names the ``Direction``, or has a gradient's ``tensor_words``."""
    return "backward" in summary or "gradient" in summary


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op with its attrs bound.

    ``forward(inputs)`` gives the outputs. ``backward(douts, outs, inputs)`` gets a cotangent for every
    output, zeros for those that are not checked, and gives the gradients by input name.
    Arrays are NumPy's, writable, and may be strided. Checks call it in wider dtypes too.

    ``second_order(checked, outputs)`` gives the backward as a kernel of its own. Its inputs are this
    kernel's plus ``grad_name(o)`` for each of ``outputs``; its outputs are ``grad_name(x)`` for each
    of ``checked``.
    """

    name: str
    forward: Forward
    backward: Backward | None
    dtypes: tuple[DType, ...] | None = None
    device: str = "cpu"
    contiguous: bool = False  # it is tried on no layout but ``layouts``
    in_place: InPlace = False
    precision: Precision | None = None  # the narrowest arithmetic that it may use, if the user said
    # A framework's function: a None gradient means zero, and refusing strided arrays is no weakness.
    autograd: bool = False
    by_position: bool = False  # a registered op as a plain call's reference: its outputs have other names
    may_omit: bool = False  # a None gradient means zero for this NumPy function too
    second_order: Callable[[Sequence[str], Sequence[str]], Kernel] | None = None
    # None where its framework has no such way to call it.
    transformed: Callable[[Transform], Kernel | None] = lambda transform: None
    # While it lasts, memory that the kernel allocates and does not clear holds NaNs.
    dirty_memory: Callable[[], AbstractContextManager[object]] = dirty_numpy
    # A backward rule runs the op's own forward, so its outputs show nothing new.
    borrows_forward: bool = False
    # The same function in another arithmetic (None: as written), for a test in this dtype.
    recast: Callable[[Arithmetic | None, DType], Kernel] | None = None
    # Forward with other random numbers from its generators: another draw for each positive number.
    reseeded: Callable[[int], Forward] | None = None
    # Calls forward, and gives the dtype that its framework's autocast computed in, if it did.
    autocast: Callable[[Arrays], DType | None] | None = None
    # It has not said which dtypes it takes, so that an exception may be its way to say so.
    may_lack_dtype: bool = False
    # How it may differ from the op that the test declares. Both are notes on a failure.
    caveats: tuple[str, ...] = ()  # these weaken a pass too
    remarks: tuple[str, ...] = ()
    # Those of a module that require a gradient, but are no inputs of the check.
    hidden_parameters: tuple[str, ...] = ()
    # After a failure: the kernel less an error that is no fault of its formula, if it has one.
    corrected: Callable[[Budget], Correction | None] | None = None
    # How the calls so far were not those that the user would make. It is asked at the end of a check.
    weaknesses: Callable[[], Sequence[str]] = tuple
    # Of the inputs that the user did not give as plain arrays. A ``Runner`` lays them out so for each call.
    # It is emptied if the kernel refuses them, which holds for the kernel's variants too.
    layouts: Layouts = field(default_factory=dict, hash=False)
    # How it went out of bounds. It is not called after that, as only the contract's calls have guards.
    breaches: list[str] = field(default_factory=list, hash=False)
    budget: Budget = field(default_factory=Budget, compare=False)  # the one that it is ``metered`` by

    def metered(self, budget: Budget) -> Kernel:
        """The calls are charged where they enter the user's code, so that no wrapper or variant escapes."""
        charging, recast, reseeded = budget.charging, self.recast, self.reseeded
        second_order, transformed = self.second_order, self.transformed
        return replace(
            self,
            budget=budget,
            forward=charging(self.forward),
            backward=self.backward and charging(self.backward),
            autocast=self.autocast and charging(self.autocast),
            reseeded=reseeded and (lambda draw: charging(reseeded(draw))),
            recast=recast and (lambda arithmetic, dtype: recast(arithmetic, dtype).metered(budget)),
            second_order=second_order and (lambda *names: second_order(*names).metered(budget)),
            transformed=lambda transform: (found := transformed(transform)) and found.metered(budget),
        )

    def differentiated(self, checked: Sequence[str], outputs: Sequence[str]) -> Kernel:
        """``second_order``, with all that the user has declared of this kernel."""
        assert self.second_order
        return self._declaring(self.second_order(checked, outputs))

    def under(self, transform: Transform) -> Kernel | None:
        """``transformed``, with all that the user has declared of this kernel."""
        derived = self.transformed(transform)
        return derived and self._declaring(derived)

    def _declaring(self, derived: Kernel) -> Kernel:
        declared = "name", "dtypes", "contiguous", "in_place", "precision", "layouts"
        return replace(derived, **{name: getattr(self, name) for name in declared})

    @property
    def has_tensor_cores(self) -> bool:
        """Whether its float32 may be TF32: that of a framework may, on any device."""
        return self.autograd or self.device != "cpu"


@dataclass(frozen=True)
class Correction:
    kernel: Kernel
    allowance: Allowance
    weakness: str
    rtol: float  # what may be left of the error in its outputs


@dataclass(frozen=True)
class Sample:
    """The data that a check runs a kernel on."""

    op: str
    inputs: Arrays
    dtype: DType
    seed: int
    # Inputs that keep their dtype when the others are widened, unless their gradient is checked.
    exact: frozenset[str] = frozenset()
    # The inputs as declared, for those that the test's dtype cast.
    originals: Arrays = field(default_factory=dict)
    held: frozenset[str] = frozenset()  # the inputs that are no arguments, such as a module's parameters

    def without_exact(self, inputs: Arrays) -> Arrays:
        """Those of ``inputs`` whose precision a kernel may work in."""
        return {name: array for name, array in inputs.items() if name not in self.exact}


def refusal(supported: tuple[DType, ...] | None, sample: Sample) -> str | None:
    """Why a kernel that takes only ``supported`` may not be handed the test's inputs, if it may not."""
    if supported is None:
        return None
    if sample.dtype not in supported:
        return f"it takes {', '.join(d.name for d in supported)}, not {sample.dtype}"
    for name, array in sample.inputs.items():
        if array.dtype in supported or not is_floating(array.dtype) or name in sample.exact:
            continue
        # A complex kernel may have real arguments of its own precision.
        if sample.dtype.kind != "c" or with_precision(sample.dtype, array.dtype) not in supported:
            return f"it takes {', '.join(d.name for d in supported)}, but {name} is {array.dtype}"
    return None
