"""``optest ops``: the registry, and one op's signature."""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path

from optest.core.op import Op
from optest.declare.registry import get_op, list_ops
from optest.recording.exits import SUCCESS, UsageError
from optest.report.op_table import signature
from optest.report.table import aligned

SUMMARY = "list the registered ops, or show one op's signature"
DESCRIPTION = (
    "List the registered ops, or show the slots, attrs, dtypes and implementations of the named ones."
)
EXAMPLES = """\
examples:
  optest ops                          every built-in op
  optest ops layer_norm               one op's signature
  optest ops -i my_kernels swish      an op that your module registers
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="OP", help="an op whose signature to show")
    parser.add_argument(
        "-i",
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import this module or .py file, so that its ops are registered (may be repeated)",
    )


def execute(arguments: argparse.Namespace) -> int:
    for module in arguments.modules:
        _import(module)
    try:
        named = [get_op(name) for name in arguments.names]
    except ValueError as error:
        raise UsageError(str(error)) from None
    if named:
        print("\n\n".join(map(signature, named)))
    else:
        print(aligned([_row(get_op(name)) for name in list_ops()]))
    return SUCCESS


def _row(op: Op) -> list[str]:
    return [op.name, f"{', '.join(map(str, op.inputs))} -> {', '.join(map(str, op.outputs))}"]


def _import(name: str) -> None:
    if name.endswith(".py"):
        path = Path(name).resolve()
        if not path.is_file():
            raise UsageError(f"there is no file {name}")
        package = [path.stem]
        while (path := path.parent) != path.parent and (path / "__init__.py").exists():
            package.insert(0, path.name)
        sys.path.insert(0, str(path))
        name = ".".join(package)
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and its own traceback says what it lacks
        raise UsageError(f"there is no module {name!r} in this folder or on the path") from None
