"""What many tests share: a strict base class, throwaway ops, and ways to run a user's tests."""

import itertools
import os
import subprocess
import sys
import tempfile
import textwrap
import unittest
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import optest
from optest import OpTest, WeakCheckWarning, gradcheck, register_op
from optest.core.dtypes import as_dtype

FLOATS = ["float64", "float32", "float16", "bfloat16"]
_numbers = itertools.count()


def clean_environment():
    """The environment without optest's settings, in which a subprocess imports this optest."""
    # Tests read the output, which pytest and Python 3.14 colour where these say so.
    dropped = ("OPTEST_", "PYTEST_", "FORCE_COLOR", "PY_COLORS", "PYTHON_COLORS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return {**kept, "PYTHONPATH": str(Path(optest.__file__).parents[1])}


class Case(OpTest):
    """A warning that a test does not expect is an error."""

    def run(self, result=None):
        with warnings.catch_warnings(), mock.patch.dict(os.environ):
            warnings.simplefilter("error", WeakCheckWarning)
            for name in ("OPTEST_STRICT", "OPTEST_PLACE", "OPTEST_MAX_CALLS", "OPTEST_CASE"):
                os.environ.pop(name, None)
            return super().run(result)

    def use(self, forward, backward=None, inputs=("X",), outputs=("Out",), **traits):
        """Register a new op, and make it the one under test."""
        op = register_op(f"interface_{next(_numbers)}", list(inputs), list(outputs), **traits)(forward)
        if backward:
            op.backward(backward)
        self.op_type = op.name
        return op

    def use_square(self, factor=2.0, **traits):
        """x * x on random data. Its gradient is right if ``factor`` is 2."""
        self.inputs = {"X": np.random.uniform(0.5, 2, (4, 5))}
        return self.use(square, square_grad(factor), **traits)

    def weak(self, pattern):
        return self.assertWarnsRegex(WeakCheckWarning, pattern)

    def fails(self, pattern=""):
        return self.assertRaisesRegex(optest.CheckError, pattern)


def statuses(result):
    return {part.implementation: part.status for part in result.implementations}


def square(x):
    return x * x


def square_grad(factor=2.0):
    return lambda dout, out, x: (dout * x * factor).astype(x.dtype)


def run_cases(*cases):
    """Run test classes and single tests in this process."""
    load = unittest.defaultTestLoader.loadTestsFromTestCase
    result = unittest.TestResult()
    unittest.TestSuite(load(case) if isinstance(case, type) else case for case in cases).run(result)
    return result


def problems(result):
    return [text for _, text in result.errors + result.failures]


class Project:
    """A user's folder of test files."""

    def __init__(self, test, files):
        folder = tempfile.TemporaryDirectory()
        test.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))

    def python(self, *arguments, **settings):
        """The exit status and all output."""
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.root,
            env={**clean_environment(), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **settings},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout


def uniform(*shape, dtype="float64"):
    return np.random.uniform(0.5, 2, shape).astype(dtype)


def verdict(check, *args, **kwargs):
    """The status of a check, and its result or its error."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", WeakCheckWarning)
        try:
            result = check(*args, **kwargs)
        except optest.CheckError as error:
            return "failed", error
    return result.status, result


class Verdicts(unittest.TestCase):
    def gives(self, due, *args, check=gradcheck, saying=".", **kwargs):
        """``due`` lists the statuses that will do. ``saying`` is a pattern for the result or the error."""
        status, found = verdict(check, *args, **kwargs)
        self.assertIn(status, due.split(), found)
        self.assertRegex(str(found), saying)
        return found


def gaussian(*shape, dtype="float64", seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(as_dtype(dtype))
