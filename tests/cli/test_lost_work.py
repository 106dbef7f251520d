"""Whatever a test does to its process, `optest run` names it, keeps the rest, and does not say OK."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import unittest

from parameterized import parameterized

from tests.support.cases import Project, clean_environment
from tests.support.markers import slow

posix = unittest.skipUnless(os.name == "posix", "needs POSIX signals")
BOTH_WAYS = [("once", []), ("seeds", ["--seeds", "2"])]
HEAD = """\
import atexit, ctypes, os, signal, sys, time, unittest
import numpy as np
import optest

class Unprintable(Exception):
    def __str__(self):
        raise self
    __repr__ = __str__

def throw(error):
    raise error

"""
EARLIER = "class Test(optest.OpTest):\n    def test(self): self.fail('the earlier failure')"
LATER = "class Test(optest.OpTest):\n    def test(self): self.fail('the later failure')"
PASSES = "class Test(optest.OpTest):\n    def test(self): pass\n"
# Where a statement runs, and what is blamed for it in the module test_b.
PLACES = {
    "test": ("class Test(optest.OpTest):\n    def test(self): {}", "test_b.Test.test"),
    "setUp": (PASSES + "    def setUp(self): {}", "test_b.Test.test"),
    "setUpClass": (PASSES + "    @classmethod\n    def setUpClass(cls): {}", "setUpClass (test_b.Test)"),
    "tearDownClass": (
        PASSES + "    @classmethod\n    def tearDownClass(cls): {}",
        "tearDownClass (test_b.Test)",
    ),
    "setUpModule": (PASSES + "def setUpModule(): {}", "setUpModule (test_b)"),
    "tearDownModule": (PASSES + "def tearDownModule(): {}", "tearDownModule (test_b)"),
    "import": (PASSES + "{}", "test_b"),
    "expected": (
        "class Test(optest.OpTest):\n    @unittest.expectedFailure\n    def test(self): {}",
        "test_b.Test.test",
    ),
}
ENDS = {
    "segfault": ("ctypes.string_at(0)", "SIGSEGV"),
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
    "os_exit": ("os._exit(0)", "exit code 0"),
    "sys_exit": ("sys.exit(0)", "SystemExit: 0"),
    "unprintable": ("throw(Unprintable())", "Unprintable"),
    "kernel": ("optest.gradcheck(lambda x: throw(Unprintable()), np.ones(2), backward=max)", "Unprintable"),
}


class RunTest(unittest.TestCase):
    def write(self, **modules):
        files = {f"{name}.py": HEAD + textwrap.dedent(source) for name, source in modules.items()}
        self.project = Project(self, files)

    def optest(self, *arguments, code):
        """The output, and the page."""
        status, output = self.project.python("-m", "optest", "run", "--html", "page.html", *arguments)
        self.assertEqual(status, code, output)
        return output, self.page()

    def page(self):
        return (self.project.root / "page.html").read_text("utf-8")

    def expect(self, texts, *words):
        for text in texts:
            for word in words:
                self.assertIn(word, re.sub(r"(?s)<style>.*</style>", "", text))


@posix
class TestCrashes(RunTest):
    def test_a_crash_shows_where_and_its_place_in_the_table(self):
        crashing = """
            @optest.register_op("crashing", ["X"])
            def crashing(x):
                ctypes.string_at(0)

            class Test(optest.OpTest):
                def test(self):
                    self.op_type, self.inputs = "crashing", {"X": np.ones(3)}
                    self.check_output()
        """
        self.write(test_a=EARLIER, test_b=crashing, test_c=LATER)
        output, page = self.optest(code=1)
        self.expect(
            [output, page], "test_b.Test", "SIGSEGV", "in crashing", "earlier failure", "later failure"
        )
        self.expect([output], "Ran 3 tests", "FAILED (failures=2, errors=1)")
        self.assertRegex(output, r"crashing +\(test\) +failed")

    @parameterized.expand(
        [
            (f"{end}_{way}", end, options)
            for way, options in [("once", ["--locals"]), ("seeds", ["--seeds", "1"])]
            for end in ("os_exit", "sys_exit")
        ]
    )
    @slow
    def test_in_every_place(self, _, end, options):
        statement, message = ENDS[end]
        modules = {f"test_b_{place}": source.format(statement) for place, (source, _) in PLACES.items()}
        self.write(test_a=EARLIER, test_c=LATER, **modules)
        output, page = self.optest(*options, code=1)
        self.expect([output, page], message, "earlier failure", "later failure")
        self.expect([page], f"optest: {len(PLACES) + 2} failures")
        for place, (_, name) in PLACES.items():
            self.expect([page], name.replace("test_b", f"test_b_{place}"))
            self.expect([output], f"test_b_{place}")

    @parameterized.expand([("once", ["--locals", "-b"]), BOTH_WAYS[1]])
    @slow
    def test_every_end(self, _, options):
        methods = "".join(f"    def test_{end}(self): {statement}\n" for end, (statement, _) in ENDS.items())
        self.write(test_a=EARLIER, test_b="class Test(optest.OpTest):\n" + methods, test_c=LATER)
        texts = self.optest(*options, code=1)
        self.expect(texts, "earlier failure", "later failure")
        for end, (_, message) in ENDS.items():
            self.expect(texts, f"test_{end}", message)

    @parameterized.expand(
        [
            ("named_module", "import", "sys_exit", ["test_b"]),
            ("named_file", "import", "segfault", ["test_b.py"]),
            ("fixture", "setUpModule", "unprintable", []),
            ("last_of_all", "tearDownModule", "os_exit", []),
        ]
    )
    @slow
    def test_as_the_only_failure(self, _, place, end, targets):
        self.write(test_b=PLACES[place][0].format(ENDS[end][0]))
        self.expect(self.optest(*targets, code=1), "test_b", ENDS[end][1])

    @slow
    def test_an_exit_handler_neither_hides_a_failure_nor_crashes_unseen(self):
        self.write(
            test_a=EARLIER + "\natexit.register(os._exit, 0)", test_b=PASSES + "atexit.register(os.abort)"
        )
        self.optest("test_a", code=1)
        self.expect(self.optest("test_b", code=1), "after the last test", "SIGABRT")

    @slow
    def test_failfast_stops_at_a_crash(self):
        self.write(test_b=PLACES["test"][0].format("os._exit(0)"), test_c=LATER)
        texts = self.optest("-f", code=1)
        self.expect(texts, "Tests that did not run", "test_c.Test.test")
        self.assertNotIn("later failure", texts[0])

    @slow
    def test_what_is_no_crash(self):
        harmless = """
            class Test(optest.OpTest):
                def test_exit(self):
                    self.assertRaises(SystemExit, sys.exit, 3)

                def test_child(self):
                    if not os.fork():
                        os._exit(1)
                    os.wait()

                def test_descriptors(self):
                    os.closerange(3, 100)
                    os.chdir("..")
        """
        self.write(test_a=harmless)
        self.expect(self.optest(code=0)[:1], "Ran 3 tests", "\nOK\n")

    @slow
    def test_a_profiler_sees_the_tests(self):
        self.write(test_a=EARLIER, test_b=PLACES["setUpClass"][0].format("sys.exit(0)"), test_c=LATER)
        output = self.project.python("-m", "cProfile", "-m", "optest", "run")[1]
        self.expect([output], "FAILED (failures=2, errors=1)", "test_c.py:")


@slow
@posix
class TestInterrupts(RunTest):
    def stopped(self, statement, send, *options, place="test", first="pass"):
        """The exit code, the output and the page of a run that is sent a signal while in ``statement``."""
        hanging = PLACES[place][0].format(f"{first}; os.write(1, b'ready\\n'); {statement}")
        self.write(test_a=EARLIER, test_b=hanging, test_c=LATER)
        with subprocess.Popen(
            [sys.executable, "-m", "optest", "run", "--html", "page.html", *options],
            cwd=self.project.root,
            env=clean_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            stdin=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        ) as process:
            try:
                next(line for line in process.stdout if line.endswith("ready\n"))
                send(process)
                output = process.communicate(timeout=120)[0]
            finally:
                process.kill()
        self.assertNotIn("later failure", output)
        return process.returncode, output, self.page()

    @staticmethod
    def ctrl_c(process):
        os.killpg(process.pid, signal.SIGINT)

    @parameterized.expand(BOTH_WAYS)
    def test_ctrl_c(self, _, options):
        code, *texts = self.stopped("time.sleep(600)", self.ctrl_c, *options)
        self.assertEqual(code, 130)
        self.expect(texts, "interrupted by Ctrl-C in test_b.Test.test", "earlier failure", "test_c.Test.test")

    @parameterized.expand(["import", "setUpClass"])
    def test_ctrl_c_outside_a_test(self, place):
        code, *texts = self.stopped("time.sleep(600)", self.ctrl_c, place=place)
        self.assertEqual(code, 130)
        self.expect(texts, f"interrupted by Ctrl-C in {PLACES[place][1]}")

    @parameterized.expand(["SIGINT", "SIGTERM"])
    def test_a_signal_to_the_command_alone(self, name):
        number = getattr(signal, name)
        code, *texts = self.stopped("time.sleep(600)", lambda process: process.send_signal(number))
        self.assertEqual(code, 128 + number)
        self.expect(texts, " in test_b.Test.test", "earlier failure")

    def test_a_second_ctrl_c_ends_a_test_that_hears_none(self):
        def twice(process):
            self.ctrl_c(process)
            with self.assertRaises(subprocess.TimeoutExpired):
                process.wait(1)
            self.ctrl_c(process)

        deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN)"
        code, *texts = self.stopped("time.sleep(600)", twice, first=deaf)
        self.assertEqual(code, 130)
        self.expect(texts, "interrupted by Ctrl-C in test_b.Test.test", "earlier failure")

    def test_catch_lets_the_test_finish(self):
        code, *texts = self.stopped("input(); self.fail('finished')", self.finishing, "-c")
        self.assertEqual(code, 130)
        self.expect(texts, "AssertionError: finished", "earlier failure")

    def finishing(self, process):
        self.ctrl_c(process)
        process.stdin.write("\n")


UNCOLLECTED = """
    def test_function(): pass

    class TestPlain:
        def test_method(self): pass

    class TestMixin:
        def test_mixed_in(self): pass

    class Test(TestMixin, optest.OpTest):
        test_data = None

    test_table = [1, 2]
"""


@slow
class TestUncollected(RunTest):
    @parameterized.expand(BOTH_WAYS)
    def test_they_are_mentioned(self, _, options):
        self.write(**{"test_a": UNCOLLECTED, "b_test": PASSES, "loose/test_c": PASSES, "loose/test_data": ""})
        texts = self.optest(*options, code=0)
        self.expect(
            texts, "with pytest", "test_function, TestPlain.test_method", "b_test.py", "loose/test_c.py"
        )
        self.assertNotRegex(texts[0], "TestMixin|test_table|test_data")

    def test_when_there_is_no_other_test(self):
        self.write(test_a="def test_function(): pass")
        self.expect(self.optest(code=5), "with pytest", "test_function")

    @parameterized.expand([("keyword", "-k", "mixed_in"), ("name", "test_a.Test")])
    def test_not_those_that_were_not_asked_for(self, _, *arguments):
        self.write(test_a=UNCOLLECTED)
        self.assertNotIn("pytest", self.optest(*arguments, code=0)[0])
