"""A float32-only C kernel, loaded through ctypes and checked against the built-in softmax."""

import ctypes
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np

from optest import CheckError, OpTest, get_op

COMPILER = shutil.which("cc")


def run(function, *arrays):
    """Call a C function of (inputs..., result, rows, columns)."""
    result = np.empty(arrays[0].shape, np.float32)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*arrays, result)]
    columns = result.shape[-1]
    function(*pointers, ctypes.c_size_t(result.size // columns), ctypes.c_size_t(columns))
    return result


@unittest.skipUnless(COMPILER or os.environ.get("OPTEST_REQUIRE_FRAMEWORKS") == "1", "needs a C compiler")
class TestCSoftmax(OpTest):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        cls.addClassCleanup(folder.cleanup)
        source, library = Path(__file__).with_name("softmax.c"), Path(folder.name, "softmax.so")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
        cls.library = ctypes.CDLL(str(library))

    def setUp(self):
        self.op_type = "softmax"
        self.dtype = "float32"
        self.inputs = {"X": np.random.uniform(-4, 4, (32, 203))}

    def attach(self, gradient):
        softmax = get_op("softmax")

        # The C code reads floats in rows, so it must be handed nothing else.
        @softmax.implementation("c", dtypes=["float32"], contiguous=True)
        def c_softmax(x):
            return run(self.library.softmax, x)

        @c_softmax.backward
        def c_softmax_grad(dout, out, x):
            return run(gradient, dout, out)

        # This kernel knows only the last axis, so other tests of softmax must not meet it.
        self.addCleanup(softmax.implementations.pop, "c")

    def test_agrees_with_the_built_in(self):
        self.attach(self.library.softmax_grad)
        for result in (self.check_output(), self.check_grad(["X"], "Out")):
            self.assertIn(
                ("c", "passed"), [(part.implementation, part.status) for part in result.implementations]
            )

    def test_forgotten_tail_is_caught(self):
        self.attach(self.library.softmax_grad_without_tail)
        with self.assertRaises(CheckError):
            self.check_grad(["X"], "Out")
