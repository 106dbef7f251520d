"""What a user's array carries besides its values, put on the copy that a function is handed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from inspect import ismemberdescriptor
from typing import Any

import numpy as np

from optest.backends import trees
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Forward, Kernel
from optest.core.memory import is_misaligned

__unittest = True


def carry_over(like: Any, made: Any, copied: Callable[[Any], Any]) -> None:
    """Give ``made`` the attributes of ``like``. Arrays there are ``copied``: a function may write to them."""
    for name, value in getattr(like, "__dict__", {}).items():
        if name not in vars(made):
            vars(made)[name] = trees.mapped(value, copied)
    for name in slots_of(like) if type(made) is type(like) else ():
        if hasattr(like, name) and not hasattr(made, name):
            setattr(made, name, trees.mapped(getattr(like, name), copied))


def slots_of(value: Any) -> list[str]:
    declared = (vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind))
    return [name for members in declared for name, member in members.items() if ismemberdescriptor(member)]


def in_class_of(like: Array, array: Array) -> Array:
    """A view of ``array`` with the subclass and the attributes of ``like``."""
    made = array.view(type(like))
    made.__array_finalize__(like)
    getattr(made, "__dict__", {}).clear()
    carry_over(like, made, lambda value: value.copy() if isinstance(value, np.ndarray) else value)
    return made


def in_classes(kernel: Kernel, likes: Mapping[str, Any]) -> Kernel:
    """A NumPy kernel that is handed each input as what ``likes`` has: a subclass's array, or a number."""
    weaknesses = tuple(_not_kept(likes))
    kernel = replace(kernel, weaknesses=lambda: weaknesses)
    likes = {name: like for name, like in likes.items() if type(like) is not np.ndarray}
    if not likes:
        return kernel
    backward, reseeded, made = kernel.backward, kernel.reseeded, Arrays()  # the first outputs of a subclass

    def with_classes(forward: Forward) -> Forward:
        def run(inputs: Arrays) -> Arrays:
            outs = forward(_like(likes, inputs))
            for name, out in outs.items():
                if isinstance(out, np.ndarray) and type(out) is not np.ndarray:
                    made.setdefault(name, out)
            return {name: _plain(out) for name, out in outs.items()}

        return run

    def run_backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        assert backward
        gradients = backward(douts, _like(made, outs), _like(likes, inputs))
        return {name: _plain(gradient) for name, gradient in gradients.items()}

    return replace(
        kernel,
        forward=with_classes(kernel.forward),
        backward=backward and run_backward,
        reseeded=reseeded and (lambda draw: with_classes(reseeded(draw))),
    )


def _like(likes: Mapping[str, Any], arrays: Arrays) -> dict[str, Any]:
    def one(like: Any, array: Array) -> Any:
        if not isinstance(like, np.ndarray):
            return array[()] if isinstance(like, np.generic) else array.item()
        return in_class_of(like, array)

    return {name: one(likes[name], array) if name in likes else array for name, array in arrays.items()}


def _plain(value: Any) -> Any:
    """What lies under a mask is no result."""
    return value.filled(0) if isinstance(value, np.ma.MaskedArray) else value


def _not_kept(arrays: Mapping[str, Any]) -> Iterator[str]:
    """The weaknesses of NumPy's arrays that cannot be handed on as they are."""
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and not array.dtype.isnative:
            yield f"{name} is byte-swapped, but a copy in the machine's byte order was checked"
        elif isinstance(array, np.ndarray) and is_misaligned(array):
            yield f"{name} is not aligned to its elements' size, but an aligned copy was checked"
