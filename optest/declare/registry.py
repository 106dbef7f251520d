"""The table that finds an op by its name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from optest.composite import BUILTINS
from optest.core.errors import Names, suggests_keywords, unknown
from optest.core.op import Function, Op

_user_ops: dict[str, Op] = {}


@suggests_keywords
def register_op(
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str] = ("Out",),
    *,
    dtypes: Iterable[Any] | None = None,
    exact: Iterable[str] = (),
    contiguous: bool = False,
    in_place: bool | Names = False,
    numerically_differentiable: bool = True,
    ignored_attrs: Iterable[str] = (),
    aliases: Mapping[str, str] | None = None,
    replace: bool = False,
) -> Callable[[Function], Op]:
    """Decorator: register a forward kernel under ``name``, and return it as an ``Op``.

    Args:
        inputs, outputs: slot names in order. ``"X[]"`` is a list of arrays and ``"X?"`` is optional.
        dtypes: the only dtypes that the kernels may be handed.
        exact: inputs that a test's dtype never casts, such as labels stored as floats.
        contiguous: the kernels are only handed C-contiguous arrays.
        in_place: the kernels may overwrite their arguments, or those that it names, such as "dout".
        numerically_differentiable: false where backward is not forward's derivative by design.
        ignored_attrs: attrs that tests may pass and that the kernels never see.
        aliases: other names for slots, as ``{other name: slot}``.
        replace: allow ``name`` to be one that you registered before.
    """
    if not isinstance(name, str) or not name:
        usage = "write @register_op('name', inputs=[...])"
        raise TypeError(f"an op's name must be a string, not {name!r}: {usage}")

    def register(forward: Function) -> Op:
        if name in _user_ops and not replace:
            raise ValueError(f"op {name!r} is already registered; pass replace=True to replace it")
        _user_ops[name] = Op(
            *(name, forward, inputs, outputs),
            dtypes=dtypes,
            exact=exact,
            contiguous=contiguous,
            in_place=in_place,
            numerically_differentiable=numerically_differentiable,
            ignored_attrs=ignored_attrs,
            aliases=aliases,
        )
        return _user_ops[name]

    return register


def get_op(name: str) -> Op:
    """The op registered under ``name``: yours if there is one, otherwise the built-in."""
    if not isinstance(name, str):
        raise TypeError(f"an op's name must be a string, not {name!r}")
    op = _user_ops.get(name) or BUILTINS.get(name)
    if op is None:
        raise ValueError(unknown("op", name, list_ops(), catalogue="`optest ops` lists the valid names"))
    return op


def list_ops() -> list[str]:
    """The names of all registered ops, sorted."""
    return sorted({*BUILTINS, *_user_ops})
