"""The four outcomes, and what a failure shows."""

import os
import re
import shlex
import traceback
import unittest
import warnings
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import CheckError, WeakCheckWarning
from tests.support.cases import Case, Project, square, square_grad, uniform
from tests.support.markers import slow


class TestSignals(Case):
    def test_the_types_are_apart(self):
        self.assertTrue(issubclass(CheckError, AssertionError) and issubclass(WeakCheckWarning, UserWarning))
        self.assertFalse(issubclass(CheckError, TypeError | ValueError))
        self.assertFalse(issubclass(WeakCheckWarning, AssertionError))

    def test_a_right_kernel_is_silent(self):
        self.use(np.log, lambda dout, out, x: dout / x)
        self.inputs, self.reference = {"X": np.geomspace(1e-9, 1, 20)}, np.log
        with warnings.catch_warnings(), np.errstate(all="raise"):
            warnings.simplefilter("error")
            self.assertEqual([self.check_output().status, self.check_grad("X", "Out").status], ["passed"] * 2)
            self.assertEqual(set(np.geterr().values()), {"raise"})

    def test_a_warning_names_the_test_op_and_dtype(self):
        self.use_square()
        self.dtype = "float16"
        with self.weak(rf"TestSignals.test_a_warning_names.* {self.op_type} \[float16\]") as caught:
            result = self.check_output()
        self.assertEqual((result.status, caught.filename), ("weak", __file__))

    def test_strict_raises_whatever_the_filters(self):
        self.use_square()
        warnings.simplefilter("ignore")
        os.environ["OPTEST_STRICT"] = "0"
        self.check_output()
        os.environ["OPTEST_STRICT"] = "1"
        with self.assertRaisesRegex(WeakCheckWarning, "formula was not checked"):
            self.check_output()
        self.check_grad("X", "Out")

    def test_empty_arrays_get_the_contract_and_a_warning(self):
        op = self.use(square, square_grad())
        self.inputs, self.outputs = {"X": np.ones((0, 3))}, {"Out": np.ones((0, 3))}
        for check in (self.check_output, lambda: self.check_grad("X", "Out")):
            with self.weak("arrays are empty"):
                check()
        op.backward(lambda dout, out, x: np.ones(0))
        with self.fails("shape"):
            self.check_grad("X", "Out")

    def test_checks_never_skip_or_open_subtests(self):
        self.use_square()
        self.subTest = self.skipTest = forbidden = mock.Mock()
        for check in (self.check_output, self.compare_grad):
            with self.weak(""):
                check()
        forbidden.assert_not_called()

    def test_a_failure_says_where(self):
        def backward(dout, out, x):
            gradient = 2 * x * dout
            gradient[2, 3] *= 1.5
            return gradient

        self.use_square().backward(backward)
        self.dtype, os.environ["OPTEST_SEED"] = "float32", "7"
        with self.fails() as caught:
            self.check_grad("X", "Out")
        text = str(caught.exception)
        for part in (self.op_type, "float32", "X[2, 3]", "allowed", "seed 7", "checksum"):
            self.assertIn(part, text)
        got, expected = map(float, re.search(r"got (\S+), expected (\S+)", text).groups())
        self.assertAlmostEqual(got / expected, 1.5, 3)
        self.assertLessEqual(len(text.splitlines()), 20)
        self.assertTrue(text.splitlines()[-1].startswith("OPTEST_SEED=7 "))

    def test_the_checksum_follows_the_data(self):
        self.use_square(3)
        found = []
        for x in (np.ones(3), np.ones(3), np.full(3, 2.0)):
            self.inputs = {"X": x}
            with self.fails() as caught:
                self.check_grad("X", "Out")
            found += re.findall(r"checksum of the inputs (\w+)", str(caught.exception))
        self.assertEqual([checksum == found[0] for checksum in found], [True, True, False])


class KernelError(Exception):
    def __str__(self):
        return "device lost"


class TestKernelExceptions(Case):
    @parameterized.expand([(IndexError("too far"),), (KeyError("k"),), (KernelError(),), (AssertionError(),)])
    def test_type_and_traceback_are_kept(self, error):
        def broken_backward(dout, out, x):
            raise error

        self.use(square, broken_backward)
        self.inputs = {"X": uniform(3, 4, dtype="float32")}
        try:
            self.check_grad("X", "Out")
        except type(error) as caught:
            self.assertIs(caught, error)
            self.assertEqual(traceback.extract_tb(caught.__traceback__)[-1].name, "broken_backward")
        text = " ".join(map(str, (*error.args, *getattr(error, "__notes__", ()))))
        self.assertRegex(text, rf"backward of '{self.op_type}' .* X float32\[3, 4\]")


KERNELS = """
    import numpy as np
    from optest import OpTest, register_op

    @register_op("wrong", ["X"])
    def wrong(x):
        assert x.ndim == 2, "rank"
        return x * x

    wrong.backward(lambda dout, out, x: dout * x)

    class Base(OpTest):
        op_type = "wrong"

        def setUp(self):
            self.inputs = {"X": np.random.uniform(1, 2, (3, 4))}
"""
FAILING = (
    KERNELS
    + """
    def checker(outs):
        assert not outs, "mine"

    class TestFailing(Base):
        def test_verdict(self):
            self.check_grad(["X"], "Out")

        def test_place(self):
            self.check_grad_with_place("cpu", ["X"], "Out")

        def test_strict(self):
            self.check_output()

        def test_kernel_asserts(self):
            self.inputs = {"X": np.ones(3)}
            self.check_output()

        def test_checker_asserts(self):
            self.check_output_with_place_customized(checker, "cpu")
"""
)


@slow
class TestTracebacks(unittest.TestCase):
    def output(self, *arguments):
        status, text = Project(self, {"test_it.py": FAILING}).python("-m", *arguments, OPTEST_STRICT="1")
        self.assertEqual(status, 1, text)
        for line in (
            'self.check_grad(["X"], "Out")',
            'assert x.ndim == 2, "rank"',
            'assert not outs, "mine"',
        ):
            self.assertIn(line, text)
        return text

    def test_unittest(self):
        text = self.output("unittest")
        self.assertIn("failures=4, errors=1", text)
        self.assertEqual({os.path.basename(f) for f in re.findall(r'File "(.*?)"', text)}, {"test_it.py"})

    def test_pytest(self):
        text = self.output("pytest", "--tb=short")
        self.assertIn("5 failed", text)
        self.assertEqual(set(re.findall(r"^(\S+):\d+: in ", text, re.MULTILINE)), {"test_it.py"})


PLAIN = """
    class TestIt(Base):
        def test_grad(self):
            self.check_grad(["X"], "Out")

        def test_grad_too(self):
            pass

    class TestItToo(TestIt):
        def test_grad(self):
            pass
"""
MAIN = """
    if __name__ == "__main__":
        import unittest
        unittest.main()
"""
EXPANDED = """
    from parameterized import parameterized, parameterized_class

    @parameterized_class([{"dtype": "float32"}])
    class TestIt(Base):
        @parameterized.expand(["X"])
        def test_grad(self, name):
            self.check_grad([name], "Out")
"""
FACTORY = """
    def make(name, run):
        class Made(Base):
            def test_grad(self):
                if run:
                    self.check_grad(["X"], "Out")

        Made.__name__ = name
        return Made
"""
MADE = """
    TestA, TestB = make("TestA", True), make("TestB", False)
"""
ON_A_DEVICE = """
    class TestIt(Base):
        def test_grad(self):
            self.check_grad_with_place("npu", ["X"], "Out")
"""
DISCOVER = ["-m", "unittest", "discover"]
PACKAGE = {"pkg/__init__.py": "", "pkg/base.py": KERNELS + FACTORY}


@slow
class TestReplay(unittest.TestCase):
    @parameterized.expand(
        [
            ("package", {**PACKAGE, "pkg/test_it.py": KERNELS + EXPANDED}, DISCOVER),
            ("folder", {"my tests/test_it.py": KERNELS + PLAIN}, [*DISCOVER, "-s", "my tests"]),
            ("pytest", {"src/pkg/__init__.py": "", "src/pkg/test_it.py": KERNELS + PLAIN}, ["-m", "pytest"]),
            ("script", {"tests/check.py": KERNELS + PLAIN + MAIN}, ["tests/check.py"]),
            (
                "module_as_main",
                {**PACKAGE, "pkg/test_it.py": "    from .base import Base\n" + PLAIN + MAIN},
                ["-m", "pkg.test_it"],
            ),
            ("factory", {"tests/test_it.py": KERNELS + FACTORY + MADE}, [*DISCOVER, "-s", "tests"]),
            ("far_factory", {**PACKAGE, "test_it.py": "    from pkg.base import make\n" + MADE}, DISCOVER),
            ("stand_in", {"test_it.py": KERNELS + ON_A_DEVICE}, DISCOVER),
        ]
    )
    def test_the_last_line_runs_exactly_that_test(self, _, files, arguments):
        project = Project(self, files)
        first = project.python(*arguments, OPTEST_SEED="41", OPTEST_PLACE="reference")[1]
        words = shlex.split(re.search("OPTEST_SEED=41 .*", first)[0])
        python = words.index("python")
        status, again = project.python(*words[python + 1 :], **dict(w.split("=", 1) for w in words[:python]))
        self.assertEqual(status, 1, again)
        self.assertRegex(again, "Ran 1 test |collected 1 item")
        for pattern in ("got .*", "seed 41, checksum .*"):
            self.assertIn(re.search(pattern, first)[0], again)
