"""The arguments of one call of a ``python_api``, with placeholders for the tensors."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_P = inspect.Parameter
POSITIONAL = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)


class MismatchError(ValueError):
    """The function cannot be called with the op's inputs and attrs."""


@dataclass(frozen=True)
class Input:
    """Stands for the tensor, or the list of tensors, in one of the op's slots."""

    position: int
    unwraps: bool = False  # a list of one tensor is passed as that tensor
    is_attr: bool = False  # then a list's tensors are its numbers

    def among(self, inputs: list[Any]) -> Any:
        value = inputs[self.position]
        if not isinstance(value, list):
            return value
        if self.unwraps and len(value) == 1:
            return value[0]
        # Since NumPy 2.4, Paddle's operators misread a number that is not 0-d.
        return [t.reshape([]) if self.is_attr and list(t.shape) == [1] else t for t in value]


@dataclass(frozen=True)
class Binding:
    """The arguments for one call of the function."""

    parameters: Sequence[inspect.Parameter]
    values: dict[str, Any]  # by parameter, and those for ``**kwargs``
    rest: Sequence[Any]  # for ``*args``
    unmapped: dict[str, Any]  # the attrs that no parameter takes
    kept: dict[str, str]  # by parameter that keeps its own default, the attr whose default it does not get

    @property
    def with_defaults(self) -> dict[str, Any]:
        return {p.name: p.default for p in self.parameters if p.default is not _P.empty} | self.values

    def apply(self, function: Any, inputs: list[Any]) -> Any:
        """Leading values go by position: compiled functions do not always take keywords."""

        def fill(value: Any) -> Any:
            return value.among(inputs) if isinstance(value, Input) else value

        values, args = dict(self.values), []
        for parameter in self.parameters:
            leading = isinstance(values.get(parameter.name), Input) or parameter.default is _P.empty
            if parameter.kind is _P.POSITIONAL_ONLY or (parameter.kind in POSITIONAL and self.rest):
                args.append(values.pop(parameter.name, parameter.default))
            elif parameter.kind in POSITIONAL and parameter.name in values and leading:
                args.append(values.pop(parameter.name))
            else:
                break
        return function(*map(fill, (*args, *self.rest)), **{n: fill(value) for n, value in values.items()})
