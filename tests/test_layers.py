"""Imports point one way, and the extras are loaded only when they are used."""

import ast
import subprocess
import sys
import unittest
from pathlib import Path

import optest

PACKAGE = Path(optest.__file__).parent
# From the top. A part imports those below it, and those beside it as long as no cycle comes of it.
LAYERS = [
    ("__main__",),
    ("__init__", "cli"),
    ("case", "functional"),
    ("compat",),
    ("seeded_case", "verdict", "declaration", "forms"),
    ("report",),
    ("checks",),
    ("composite", "backends"),
    ("ops",),
    ("numerics",),
    ("call", "kernel", "results", "progress"),
    ("registry", "dtypes", "errors", "seeding"),
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
DEPENDENCIES = {"numpy", "ml_dtypes", "parameterized"}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(source, package):
    """The parts of optest that a module of ``package`` imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = [*start, *(node.module.split(".") if node.module else [])]
            names = [[*module, alias.name] for alias in node.names]
        for top, *rest in names:
            if top == "optest":
                yield rest[0] if rest and rest[0] in DEPTH else "__init__"


def edges():
    for path in sorted(PACKAGE.rglob("*.py")):
        package = list(path.relative_to(PACKAGE.parent).parts[:-1])
        for target in imported_parts(path.read_text(encoding="utf-8"), package):
            if target != part_of(path):
                yield path, target


class TestLayers(unittest.TestCase):
    def test_every_part_has_a_layer(self):
        self.assertEqual({part_of(path) for path in PACKAGE.rglob("*.py")}, set(DEPTH))

    def test_imports_point_down(self):
        upward = [f"{path} imports {part}" for path, part in edges() if DEPTH[part] < DEPTH[part_of(path)]]
        self.assertEqual(upward, [])

    def test_no_cycle_within_a_layer(self):
        left = {(part_of(path), target) for path, target in edges()}
        while leaves := {(a, b) for a, b in left if all(b != importer for importer, _ in left)}:
            left -= leaves
        self.assertEqual(left, set())

    def test_every_form_of_import_is_seen(self):
        source = (
            "import os, optest.case\nfrom optest import dtypes, OpTest\ndef f():\n  from ..report import text"
        )
        found = set(imported_parts(source, ["optest", "checks"]))
        self.assertEqual(found, {"case", "dtypes", "__init__", "report"})


LOADED = """
import sys
before = set(sys.modules)
import optest

test = optest.OpTest()
test.op_type, test.inputs, test.outputs = "relu", {"X": [-1.0, 2.0]}, {"Out": [0, 2]}
test.check_output()
test.check_grad("X", "Out")
print(*(name for name in set(sys.modules) - before if getattr(sys.modules[name], "__file__", None)))
"""


class TestImport(unittest.TestCase):
    def test_a_numpy_check_loads_no_extra(self):
        done = subprocess.run(
            [sys.executable, "-c", LOADED], cwd=PACKAGE.parent, capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        loaded = {name.partition(".")[0] for name in done.stdout.split() if not name.startswith("_")}
        self.assertEqual(loaded - sys.stdlib_module_names - DEPENDENCIES, {"optest"})

    def test_the_bare_import_loads_no_dependency(self):
        code = "import sys, optest; print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True).split()
        self.assertEqual(DEPENDENCIES.intersection(loaded), set())

    def test_a_misspelt_name_is_an_error(self):
        with self.assertRaisesRegex(AttributeError, "has no attribute 'optest'"):
            optest.optest  # noqa: B018

    def test_every_public_name_exists(self):
        self.assertEqual([name for name in optest.__all__ if not hasattr(optest, name)], [])
