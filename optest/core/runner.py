"""Every call of a kernel: counted, repeatable, vetted, and in as wide a dtype as the kernel takes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from optest.core import dtypes, progress
from optest.core.budget import Budget
from optest.core.dtypes import Array
from optest.core.errors import ContractError
from optest.core.fatal import Aborted, describe, is_fatal
from optest.core.kernel import Arrays, Direction, Kernel, Sample, copies
from optest.core.memory import arranged
from optest.core.precision import FP32, FP64, Precision, precision_of
from optest.core.result import Result
from optest.core.seeding import GeneratorStates

T = TypeVar("T")
_RAISED_BY = "_optest_raised_by"
_NUMERIC = (np.ndarray, np.generic, int, float, complex)


@dataclass(frozen=True)
class Refusal:
    """The exception that ended a run in a wider dtype."""

    text: str
    is_bug: bool  # no kernel refuses a dtype with such an error


class Raiser(NamedTuple):
    kernel: str | None = None
    direction: Direction | None = None


class Runner:
    """Each call starts from the same state of the global generators, which ``with`` restores at its end.

    The kernel may overwrite what it is handed, and may reuse the buffers that it returns.
    """

    def __init__(self, kernel: Kernel, sample: Sample, beside: Runner | None = None) -> None:
        """A runner ``beside`` another shares its random numbers and its budget."""
        self.kernel, self.sample = kernel, sample
        self.reached: tuple[Result, tuple[str, ...]] | None = None  # the latest that ``ahead`` was told
        self.ran = [sample.dtype]
        self.omitted: set[str] = set()  # inputs for which backward gave no gradient
        self._subject = f"the {kernel.name.removeprefix('the ')}" if beside else "the kernel"
        self.last_error: str | None = None  # the latest exception, in words
        self.refusals: dict[Refusal, None] = beside.refusals if beside else {}
        # It counts the reference's calls too, and has a limit only once ``resumed``. ``max_calls`` is the
        # limit of ``kernel.budget``.
        self.budget: Budget = beside.budget if beside else Budget()
        self._generators: GeneratorStates = beside._generators if beside else GeneratorStates()

    def __enter__(self) -> Runner:
        self._quiet = np.errstate(all="ignore")
        self._quiet.__enter__()
        return self

    def __exit__(self, *raised: Any) -> None:
        self._generators.restore()
        self._quiet.__exit__(*raised)
        if isinstance(raised[1], Aborted):
            raise raised[1].error from raised[1].error.__cause__

    def ahead(self, so_far: Result, *steps: str) -> None:
        """Should the calls run out from here on, ``so_far`` is verified and ``steps`` are left."""
        self.reached = so_far, steps
        progress.step(steps[0] if steps else "")

    @contextmanager
    def resumed(self, calls: int) -> Iterator[None]:
        """A new budget of ``calls``, after the check is over. It leaves the generators as they are now."""
        now, self.budget.spent, self.budget.limit = GeneratorStates(), 0, calls
        self._generators.restore()
        try:
            with self:
                yield
        finally:
            now.restore()

    def outputs(self, inputs: Arrays) -> Arrays:
        """``forward``, with copies both ways."""
        return copies(self.forward(copies(inputs)))

    def attempt(self, inputs: Arrays) -> Arrays | None:
        """``outputs``, or None where forward raises: outside its domain, or in a dtype that it lacks."""
        try:
            return self.outputs(inputs)
        except Exception:
            return None

    def forward(self, inputs: Arrays, occasion: str = "") -> Arrays:
        returned = self.call("forward", occasion, self.kernel.forward, inputs)
        return {name: _as_array(value, f"forward's {name}") for name, value in returned.items()}

    def backward(
        self, douts: Arrays, outs: Arrays, inputs: Arrays, wanted: tuple[str, ...], occasion: str = ""
    ) -> Arrays:
        """The ``wanted`` gradients, each of its input's shape."""
        assert self.kernel.backward is not None
        shapes = {name: inputs[name].shape for name in wanted}
        returned = self.call("backward", occasion, self.kernel.backward, douts, outs, inputs)
        gradients = {}
        for name, shape in shapes.items():
            value = returned.get(name)
            if value is None:
                if not (self.kernel.autograd or self.kernel.may_omit):
                    raise ContractError(f"backward returned None for {name}, whose gradient is checked", name)
                self.omitted.add(name)
                value = np.zeros(shape, inputs[name].dtype)
            gradient = _as_array(value, f"{name}'s gradient")
            if gradient.shape != shape:
                text = f"the gradient of {name} has shape {gradient.shape}, but {name} has shape {shape}"
                raise ContractError(text, name, gradient)
            gradients[name] = gradient
        return gradients

    def wider(
        self, run: Callable[[Arrays], T | None], checked: tuple[str, ...] = ()
    ) -> Iterator[tuple[Precision, T]]:
        """``run`` on the inputs in each wider precision in which it gives a result, widest first."""
        own = self.sample.inputs
        for precision in filter(self.supports, (FP64, FP32)):
            inputs = self.widened(own, precision, checked)
            if all(inputs[name] is own[name] for name in own):
                continue
            try:
                result = run(inputs)
            except Exception as error:
                self.refused(precision, error)
                continue
            if result is not None:
                self.ran.append(dtypes.with_precision(self.sample.dtype, precision.dtype))
                yield precision, result

    def refused(self, precision: Precision, error: Exception) -> None:
        """Go on without a wider run, since a kernel may take only its own dtype, but keep the reason."""
        if is_fatal(error):
            raise Aborted(error)
        frames = [f for f, _ in traceback.walk_tb(error.__traceback__)]
        lines = traceback.extract_tb(error.__traceback__)
        theirs = [line for frame, line in zip(frames, lines, strict=True) if _package(frame) != "optest"]
        place = "".join(f" ({Path(line.filename).name}:{line.lineno})" for line in theirs[-1:])
        dtype = dtypes.with_precision(self.sample.dtype, precision.dtype)
        # A dispatch on the dtype that has no last branch leaves a local unbound.
        is_bug = isinstance(error, NameError | ImportError) and not isinstance(error, UnboundLocalError)
        self.refusals[Refusal(f"in {dtype} {self._subject} raised {describe(error)}{place}", is_bug)] = None

    def supports(self, precision: Precision) -> bool:
        supported = self.kernel.dtypes
        return supported is None or dtypes.with_precision(self.sample.dtype, precision.dtype) in supported

    def widened(self, inputs: Arrays, precision: Precision, checked: tuple[str, ...] = ()) -> Arrays:
        """Exact inputs keep their dtype, unless their gradient is ``checked``."""

        def widen(name: str, array: Array) -> Array:
            if not dtypes.is_floating(array.dtype) or (name in self.sample.exact and name not in checked):
                return array
            narrower = precision_of(array.dtype) > precision
            return array.astype(dtypes.with_precision(array.dtype, precision.dtype)) if narrower else array

        return {name: widen(name, array) for name, array in inputs.items()}

    def call(self, direction: Direction, occasion: str, function: Callable[..., T], *arguments: Arrays) -> T:
        """One call of the kernel's ``function``, whose result is not vetted."""
        if self.kernel.breaches:
            raise ContractError(self.kernel.breaches[0])
        self.budget.charge()
        if self.budget.spent > 1:
            self._generators.restore()
        progress.tick(self.sample.op)
        try:
            return function(*arguments[:-1], arranged(arguments[-1], self.kernel.layouts))
        except ContractError:
            raise
        except Exception as error:
            self.last_error, vars(error)[_RAISED_BY] = describe(error), Raiser(self.kernel.name, direction)
            inputs = ", ".join(f"{name} {a.dtype}{list(a.shape)}" for name, a in arguments[-1].items())
            kernel = f"{direction} of {self.sample.op!r} ({self.kernel.name})"
            _annotate(error, f"raised by the {kernel}, called {occasion and occasion + ', '}with {inputs}")
            if is_fatal(error):
                raise Aborted(error) from None
            raise


def raised_by(error: Exception) -> Raiser:
    """Which pass of which kernel raised ``error``, if any did."""
    found: Raiser = vars(error).get(_RAISED_BY, Raiser())
    return found


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _annotate(error: Exception, note: str) -> None:
    """Add to an exception's text, keeping its type and its traceback."""
    if type(error).__str__ is BaseException.__str__ and [*map(type, error.args)] in ([], [str]):
        error.args = (f"{error}\n{note}" if error.args else note,)
    elif hasattr(error, "add_note"):
        error.add_note(note)
    else:
        error.args = (*error.args, note)


def _as_array(value: Any, what: str) -> Array:
    if type(value) is np.ndarray and value.dtype in dtypes.FLOATS:  # nearly every call's case
        return value
    found = type(value).__name__
    if isinstance(value, _NUMERIC):
        array = np.asarray(value)
        if (dtype := dtypes.native(array.dtype)) in dtypes.KNOWN:
            return array.astype(dtype, copy=False)
        found = f"array of dtype {dtype}"
    raise ContractError(f"{what} is a {found}, but a numeric NumPy array is due")
