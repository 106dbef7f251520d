"""What optest needs from a framework, and where each framework's answer is."""

from __future__ import annotations

import importlib
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from optest.backends.attributes import carry_over
from optest.core.dtypes import Array, DType
from optest.core.kernel import Arithmetic, Arrays, Forward
from optest.core.memory import MemoryLayout
from optest.core.op import FRAMEWORKS, Framework

Tensors: TypeAlias = dict[str, Any]
Named: TypeAlias = Callable[[Tensors], Tensors]


class Loan(NamedTuple):
    """One input of a call, for which ``Adapter.lent`` makes a tensor that lasts as long as the call."""

    array: Array
    device: str
    like: Any  # the user's own tensor, if there is one
    wants_gradient: bool
    is_held: bool  # by a module


@dataclass
class Notes:
    """What an adapter learns of one function over a check's calls."""

    mode: Any = None  # once known: PyTorch's "compiled" or "eager", or JAX's context for 64-bit calls
    weaknesses: list[str] = field(default_factory=list)


class Adapter(ABC):
    """One framework. Only the modules that are named after it import it."""

    name: Framework
    # Tensors take the strides of the arrays that they are made from.
    keeps_strides = False
    # They lie on a copy of those arrays' whole memory, so other layouts are worth trying, and guards work.
    keeps_memory = False
    # Tensors can be overwritten, say whether they want a gradient, and have an identity.
    mutable = True
    # It differentiates by NumPy's arrays and Python's numbers too, and by the arrays of a callable pytree.
    differentiates_host_values = False
    # A function can be made to compute in one precision, whatever casts it has.
    recasts = False
    # It has forward mode and vmap.
    has_modes = False
    # Classes whose instances keep tensors in ``_parameters`` and ``_buffers``.
    module_types: tuple[type, ...] = ()

    @abstractmethod
    def is_tensor(self, value: Any) -> bool: ...

    @abstractmethod
    def dtype_of(self, tensor: Any) -> DType | None:
        """The dtype, or None if no NumPy array can stand for the tensor."""

    @abstractmethod
    def native_dtype(self, dtype: DType) -> Any: ...

    @abstractmethod
    def place_of(self, tensor: Any) -> Any: ...

    @abstractmethod
    def has_device(self, device: str) -> bool: ...

    @abstractmethod
    def from_numpy(self, array: Array, device: str) -> Any: ...

    @contextmanager
    def lent(self, loans: Mapping[str, Loan]) -> Iterator[Tensors]:
        """The tensors of one call, each of the kind of the user's own."""
        yield {name: self.from_numpy(loan.array, loan.device) for name, loan in loans.items()}

    def carry_attributes(self, tensors: Tensors, likes: Tensors) -> None:
        """An attribute that is one of the call's tensors stays so."""
        handed = {id(likes[name]): tensor for name, tensor in tensors.items() if name in likes}

        def copied(value: Any) -> Any:
            if id(value) in handed:
                return handed[id(value)]
            return value.clone() if self.is_tensor(value) else value

        for name in likes.keys() & tensors.keys() if self.mutable else ():
            carry_over(likes[name], tensors[name], copied)

    def values_restored(self, tensor: Any) -> AbstractContextManager[object]:
        """Undo any work in place on a tensor that is a module's plain attribute."""
        return nullcontext()

    def from_host(self, value: Any) -> Any:
        """The tensor that an array or a number becomes. Only if this ``differentiates_host_values``."""
        raise NotImplementedError

    def has_own_rules(self, function: Named, inputs: Tensors) -> bool:
        """False if every derivative rule that the function uses is known to be the framework's."""
        return True

    def layout_of(self, tensor: Any) -> MemoryLayout | None:
        return None

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array: ...

    @abstractmethod
    def calling(self, device: str, seed: int) -> AbstractContextManager[Callable[[], bool]]:
        """Seed the generators and switch gradients on, then put all back.

        Gives a function that tells whether random numbers that depend on memory layout were drawn.
        """

    @abstractmethod
    def vjp(
        self, function: Named, inputs: Tensors, wrt: Collection[str], cotangents: Tensors, *, graph: bool
    ) -> Tensors:
        """Pull some outputs' cotangents back to ``wrt``. A gradient that is zero may be left out.

        With ``graph``, the gradients can be differentiated in turn.
        """

    def jvp(self, function: Named, inputs: Tensors, tangents: Tensors) -> Tensors:
        """The tangent of each floating output. Only if this ``has_modes``."""
        raise NotImplementedError

    def vmap(self, function: Named, inputs: Tensors, axes: Mapping[str, int]) -> Tensors:
        """``function`` over these axes of some inputs, with one draw of any random numbers. As ``jvp``."""
        raise NotImplementedError

    def pull_back(self, outputs: list[Any], inputs: list[Any], cotangent: float) -> None:
        """A backward pass that keeps its graph, and whose gradients are dropped. Only if ``mutable``."""
        raise NotImplementedError

    def dirty_memory(self) -> AbstractContextManager[object]:
        """As ``Kernel.dirty_memory``."""
        return nullcontext()

    @abstractmethod
    def zeros_like(self, tensor: Any) -> Any: ...

    def track(self, tensor: Any) -> Any:
        """The tensor as one that wants a gradient and may be worked on in place."""
        return tensor

    def requires_grad(self, tensor: Any) -> bool:
        return False

    def reached(self, outputs: list[Any], tensors: Tensors) -> set[str]:
        """The names of the tensors that ``outputs`` depend on. All of these require a gradient."""
        return set()

    def is_stock(self, outputs: list[Any]) -> bool:
        """Whether ``outputs`` come from the framework's own differentiable ops alone."""
        return False

    def history(self, tensor: Any) -> object:
        """A value that changes when autograd records an in-place step on the tensor."""
        return None

    def recast(self, function: Named, arithmetic: Arithmetic, dtype: DType) -> tuple[Named, Adapter]:
        """``function`` computing so, and an adapter whose backward passes do. Only if this ``recasts``."""
        raise NotImplementedError

    def autocast_dtype(self, run: Callable[[], object]) -> DType | None:
        """The dtype that automatic mixed precision computes in during ``run``, if it can be seen."""
        return None

    def attempt(
        self, run: Callable[[], Arrays], inputs: Arrays, notes: Notes, forward: Forward, own: Arrays
    ) -> Arrays:
        """One call of a kernel on ``inputs``. ``forward`` is its bare forward, and ``own`` the user's."""
        return run()

    def tidy(self) -> None:
        """Take out of the framework's caches what the calls of a check have put there."""
        return

    def signatures(self, function: Any) -> list[inspect.Signature]:
        """The overloads of a compiled function of the framework's own."""
        return []


@cache
def adapter_for(framework: Framework) -> Adapter:
    """Import ``framework`` and give its adapter."""
    adapter: Adapter = importlib.import_module(f"optest.backends.{framework}_adapter").ADAPTER
    return adapter


@contextmanager
def tidied() -> Iterator[None]:
    """Round a check: at its end, each framework in use clears what the check has put in its caches."""
    try:
        yield
    finally:
        for framework in FRAMEWORKS:
            if f"optest.backends.{framework}_adapter" in sys.modules:
                adapter_for(framework).tidy()
