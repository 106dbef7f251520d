"""Ops as text: one op's signature, and the table of built-in ops.

``python -m optest.report.op_table docs/ops.md`` rewrites the table at the end of that page.
"""

from __future__ import annotations

import inspect
import sys
from pathlib import Path

from optest.composite import BUILTINS
from optest.core.dtypes import COMPLEXES, FLOATS, INTEGERS, KNOWN
from optest.core.op import REQUIRED, Op

_HEADER = "| Op | Inputs | Attrs | Outputs | Dtypes | Gradient | Meaning |"
_DTYPE_GROUPS = {"floats": FLOATS, "complex": COMPLEXES, "integers": INTEGERS}


def signature(op: Op) -> str:
    """What ``op`` computes, takes and gives, one fact a line."""
    rules = {"forward": op.forward_rule, "backward": op.backward_rule}
    facts = {
        "inputs": ", ".join(map(str, op.inputs)),
        "attrs": ", ".join(_attrs(op)) or "none",
        "outputs": ", ".join(map(str, op.outputs)),
        "dtypes": _dtypes(op),
        "gradient": _gradient(op),
        "never cast": ", ".join(slot.name for slot in op.inputs if slot.name in op.exact),
        "ignored attrs": ", ".join(op.ignored_attrs),
        "aliases": ", ".join(f"{alias} for {slot}" for alias, slot in op.aliases.items()),
        "rules": ", ".join(name for name, rule in rules.items() if rule),
        "implementations": ", ".join(op.implementations),
    }
    given = {f"{name}:": text for name, text in facts.items() if text}
    width = max(map(len, given))
    title = f"{op.name}: {_summary(op)}" if _summary(op) else op.name
    return "\n".join([title, *(f"  {name:{width}} {text}" for name, text in given.items())])


def table() -> str:
    """The built-in ops as a Markdown table."""
    rows = [_row(op) for _, op in sorted(BUILTINS.items())]
    return "\n".join([_HEADER, "|---" * (_HEADER.count("|") - 1) + "|", *rows]) + "\n"


def refreshed(page: str) -> str:
    """``page`` with today's table in place of the one that it ends with."""
    return page.partition(_HEADER)[0] + table()


def _row(op: Op) -> str:
    ignored = f" Ignores {_code(list(op.ignored_attrs))}." if op.ignored_attrs else ""
    cells = (
        _code([op.name]),
        _code([str(slot) for slot in op.inputs]),
        _code(_attrs(op)),
        _code([str(slot) for slot in op.outputs]),
        _dtypes(op),
        _gradient(op),
        _summary(op).replace("|", r"\|").replace("*", r"\*") + ignored,
    )
    return f"| {' | '.join(cells)} |"


def _code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _summary(op: Op) -> str:
    return " ".join(inspect.cleandoc(op.__doc__ or "").partition("\n\n")[0].split())


def _attrs(op: Op) -> list[str]:
    defaults = {name: list(v) if isinstance(v, tuple) else v for name, v in op.parameters.attrs.items()}
    attrs = [name if default is REQUIRED else f"{name}={default!r}" for name, default in defaults.items()]
    return attrs + ["**attrs"] * op.parameters.any_attr


def _dtypes(op: Op) -> str:
    dtypes = set(op.dtypes or KNOWN)
    if dtypes == set(KNOWN):
        return "all"
    groups = {name: group for name, group in _DTYPE_GROUPS.items() if dtypes.issuperset(group)}
    rest = dtypes.difference(*groups.values())
    return ", ".join([*groups, *(dtype.name for dtype in KNOWN if dtype in rest)])


def _gradient(op: Op) -> str:
    return "yes" if op.backward_kernel else "by rule" if op.forward_rule or op.backward_rule else "no"


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
