"""Paddle's mode flags and execution hints, and what each means here."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from optest.core.errors import NEAR_SPELLING, unknown
from optest.core.op import Function, Op
from optest.ops import is_builtin

# Modes of Paddle's executor. NumPy kernels have one mode, so these are accepted and do nothing.
INERT_FLAGS = (
    "check_pir",
    "check_new_ir",
    "check_cinn",
    "check_auto_parallel",
    "check_pir_onednn",
    "check_symbol_infer",
    "inplace_atol",
    "numeric_place",
)
ACTIVE_FLAGS = ("check_dygraph", "check_eager", "check_prim", "check_prim_pir", "only_check_prim")

# Attrs that choose a library or tune it, and never change a result.
HINTS = (
    "use_mkldnn",
    "use_onednn",
    "use_cudnn",
    "use_xpu",
    "mkldnn_data_type",
    "onednn_data_type",
    "exhaustive_search",
    "workspace_size_MB",
    "use_addto",
    "force_cpu",
    "is_test",
)
# Attrs that fuse another op in when they are on. Only off are they hints.
OFF_HINTS = ("fuse_relu_before_depthwise_conv", "fuse_with_relu", "fuse_relu", "use_quantizer")
# Attrs that Paddle's own tests give to ops that lack them, where Paddle ignores them.
IGNORED_ATTRS = {
    "ftrl": ("learning_rate",),
    "gather": ("overwrite",),
    "instance_norm": ("data_format", "momentum"),
    "kron": ("axis",),
    "matmul_v2": ("axis",),
    "put_along_axis": ("broadcast", "include_self"),
    "reduce_as": ("dim",),
    "unpool3d": ("unpooling_type",),
    "warprnnt": ("num_threads",),
}

# The flags that follow the parameters we name, in Paddle's order.
_PRIM = ("check_dygraph", "check_prim", "check_prim_pir")
_LATE = ("check_pir", "check_auto_parallel", "check_pir_onednn")
POSITIONS = {
    "check_output": (*_PRIM, "inplace_atol", "check_cinn", "only_check_prim", *_LATE, "check_symbol_infer"),
    "check_output_with_place": (*_PRIM, "only_check_prim", "inplace_atol", "check_cinn", *_LATE),
    "check_grad": (*_PRIM, "only_check_prim", "atol", "check_cinn", *_LATE),
    "check_grad_with_place": (*_PRIM, "only_check_prim", "numeric_place", "atol", "check_cinn", *_LATE),
    "check_output_customized": ("check_pir",),
}


def read_flags(
    check: Function, by_position: Sequence[object], by_name: Mapping[str, object]
) -> dict[str, Any]:
    """The flags that were passed to the method ``check``, by name."""
    method = check.__name__
    positions = POSITIONS.get(method, ())
    if len(by_position) > len(positions):
        raise TypeError(f"{method}() got {len(by_position) - len(positions)} positional arguments too many")
    flags = dict(zip(positions, by_position, strict=False))
    valid = (*ACTIVE_FLAGS, *INERT_FLAGS, *positions)
    for name, value in by_name.items():
        if name not in valid:
            own = inspect.signature(check).parameters.keys() - {"self", "by_position", "flags"}
            near = [*sorted(own), *valid]
            raise TypeError(unknown("keyword", name, near, f"of {method}()"))
        if name in flags:
            raise TypeError(f"{method}() got two values for {name!r}")
        flags[name] = value
    return flags


def without_hints(op: Op, attrs: Any) -> Any:
    """``attrs`` less the execution hints that the op does not declare itself."""
    if not isinstance(attrs, Mapping):
        return attrs

    def is_hint(name: str, value: Any) -> bool:
        if name in op.parameters.attrs or (name == "is_test" and op.parameters.any_attr):
            return False
        return name in HINTS or name in ignored or (name in OFF_HINTS and not value)

    # An op that a user has registered under such a name is not Paddle's.
    ignored = IGNORED_ATTRS.get(op.name, ()) if is_builtin(op) or not op.has_kernel else ()
    kept = {name: value for name, value in attrs.items() if not is_hint(name, value)}
    for name in () if op.parameters.any_attr else kept:
        if name not in op.parameters.attrs and name not in op.ignored_attrs:
            raise ValueError(_unknown_attr(op, name))
    return kept


def _unknown_attr(op: Op, name: str) -> str:
    from difflib import get_close_matches

    if name in OFF_HINTS:
        return f"op {op.name!r} fuses no other op in, so the attr {name!r} can only be off"
    hints = get_close_matches(
        str(name), (*HINTS, *OFF_HINTS, *IGNORED_ATTRS.get(op.name, ())), cutoff=NEAR_SPELLING
    )
    return unknown("attr", name, [*op.parameters.attrs, *op.ignored_attrs, *hints], f"of op {op.name!r}")
