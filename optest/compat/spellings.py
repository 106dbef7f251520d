"""How an op's slots and attrs are spelt among the parameters of public functions."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# Names in one group mean the same. They are compared by ``key``, and the earlier is preferred.
AXIS = ("axis", "dim", "axes", "dims", "perm", "dimension")
DTYPE = ("outdtype", "dtype")
_ATTR_GROUPS = (
    AXIS,
    ("keepdim", "keepdims"),
    ("alpha", "negativeslope", "slope"),
    ("epsilon", "eps"),
    ("factor", "exponent", "y", "x2", "power", "p"),
    ("min", "amin"),
    ("max", "amax"),
    DTYPE,
    ("transx", "transposex"),
    ("transy", "transposey"),
    ("shape", "newshape", "size"),
    ("repeattimes", "reps", "dims"),
    ("paddings", "padding", "pad", "padwidth"),
    ("padvalue", "value"),
    ("strides", "stride"),
    ("dilations", "dilation"),
    ("ksize", "kernelsize", "outputsize"),
    ("groups", "numgroups"),
    ("dataformat", "datalayout"),
    ("diagonal", "k"),
    ("shifts", "shift"),
)
_INPUT_GROUPS = (
    ("index", "indices", "ids"),
    ("weight", "w", "filter", "scale", "gamma"),
    ("bias", "beta"),
    ("mean", "runningmean"),
    ("variance", "runningvar"),
    ("label", "labels", "target"),
    ("updates", "values", "value", "src"),
)


def key(name: str) -> str:
    return name.lower().replace("_", "")


def attr_synonyms(name: str) -> list[str]:
    return _synonyms(name, _ATTR_GROUPS)


def input_synonyms(name: str) -> list[str]:
    return _synonyms(name, _INPUT_GROUPS)


def mirrored_attr(slot: str, attrs: Mapping[str, Any]) -> str | None:
    """The attr that an optional input such as ``ShapeTensor`` or ``K`` overrides."""
    stem = re.sub(r"tensor(list)?$", "", key(slot)).replace("expandshapes", "shape")
    return next((name for name in attrs if key(name) == stem), None)


def implied_by_name(function: str) -> dict[str, Any]:
    """The attrs that one op has where the frameworks have a function for each value."""
    function = function.lstrip("_")
    implied: dict[str, Any] = {}
    if function in ("tril", "triu"):
        implied["lower"] = function == "tril"
    if pool := re.fullmatch(r"(adaptive_)?(max|avg)_pool\dd", function):
        implied |= {"adaptive": bool(pool[1]), "pooling_type": pool[2]}
    return implied


def _synonyms(name: str, groups: tuple[tuple[str, ...], ...]) -> list[str]:
    own = key(name)
    return [own, *next((group for group in groups if own in group), ())]
