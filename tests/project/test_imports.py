"""The extras are loaded only when they are used. `make lint` checks that imports point one way."""

import subprocess
import sys
import unittest
from pathlib import Path

import optest

PACKAGE = Path(optest.__file__).parent
DEPENDENCIES = {"numpy", "ml_dtypes", "parameterized"}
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
