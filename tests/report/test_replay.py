"""A failure's last line, typed into a shell in the same folder, runs that test under the same runner."""

import os
import re
import shlex
import subprocess
import sys
import unittest
from unittest import mock

from parameterized import parameterized

from optest.report.shell import command_line, unescaped
from tests.support.cases import Project, clean_environment
from tests.support.markers import slow

HEAD = """
    import os, threading, unittest
    import numpy as np
    import optest

    def wrong():
        optest.gradcheck(lambda x: x * x, np.random.uniform(1, 2, 5), backward=lambda dout, out, x: dout * x)
"""
NAMES = ["test_a.b", 'test_it\'s $(echo) `a` "b" *', "test_[0-1]", "test_a::b", "test_é\n"]
AWKWARD = f"""
    class TestIt(optest.OpTest):
        def test_(self):
            pass

    for name in {NAMES!r}:
        setattr(TestIt, name, lambda self: wrong())
"""
MOVING = """
    class TestIt(optest.OpTest):
        def test_moves(self):
            os.chdir(os.path.dirname(__file__))
            wrong()

        def test_moves_too(self):
            pass
"""
NESTED = """
    class TestOuter:
        class TestIt(optest.OpTest):
            def test_it(self):
                wrong()

    TestAlias = TestOuter.TestIt
    del TestOuter
"""
IN_A_FIXTURE = """
    class TestIt(optest.OpTest):
        @classmethod
        def setUpClass(cls):
            wrong()

        def test_it(self):
            pass
"""
FUNCTIONS = """
    import pytest

    @pytest.mark.parametrize("case", ["a b", "a::b[0]", "'$HOME\\""])
    def test_it(case, request):
        assert request.config.getoption("--device") == "npu"
        np.random.seed(len(case))
        wrong()
"""
CONFTEST = "def pytest_addoption(parser): parser.addoption('--device')"
RUNNERS = {
    "unittest": ["-m", "unittest", "discover", "-s", "my tests"],
    "optest": ["-m", "optest", "run", "my tests"],
    "pytest": ["-m", "pytest", "--tb=short", "my tests"],
}
HOSTILE = [
    "a b",
    'say "a"',
    "%PATH%",
    "$env:A",
    "a&b|c^d<e>(f)",
    "!a!",
    "`n",
    "a\\",
    "~22",
    "é\n",
    "@a,b;",
    "\udc80",
]


def failures(output):
    """Each failure's checksum, by its replay line."""
    return {line: data for data, line in re.findall(r"inputs (\w+)\n(?:E)? *(.*OPTEST_SEED=41 .*)", output)}


@slow
@unittest.skipUnless(os.name == "posix", "needs sh")
class TestInAShell(unittest.TestCase):
    def shell(self, line, folder):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        settings = {**clean_environment(), "PATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(line, shell=True, cwd=folder, env=settings, capture_output=True, text=True)
        self.assertEqual(done.returncode, 1, f"{line}\n{done.stdout}{done.stderr}")
        return done.stdout + done.stderr

    def expect_replays(self, files, arguments, count=1, folder="."):
        folder = Project(self, files).root / folder
        first = failures(self.shell(f"OPTEST_SEED=41 python {shlex.join(arguments)}", folder))
        self.assertEqual(len(first), count, first)
        for line, data in first.items():
            self.assertIn(" ".join(arguments[:2]), line)
            again = failures(self.shell(line, folder))
            self.assertEqual(again.get(line), data, (line, again))
            # pytest has no way to name only a test whose name holds its own punctuation.
            if not ("pytest" in line and " -k " in line):
                self.assertEqual(len(again), 1, line)

    @parameterized.expand(RUNNERS)
    def test_any_name(self, runner):
        self.expect_replays({"my tests/test_it.py": HEAD + AWKWARD}, RUNNERS[runner], len(NAMES))

    @parameterized.expand(RUNNERS)
    def test_a_change_of_folder_an_alias_and_a_fixture(self, runner):
        files = {"test_a": MOVING, "test_b": NESTED, "test_c": IN_A_FIXTURE}
        files = {f"my tests/{name}.py": HEAD + source for name, source in files.items()}
        self.expect_replays(files, RUNNERS[runner], 3)

    def test_pytest_below_its_root_and_with_a_projects_option(self):
        files = {"pytest.ini": "", "conftest.py": CONFTEST, "deep/test_it.py": HEAD + FUNCTIONS}
        self.expect_replays(files, ["-m", "pytest", "--tb=short", "--device", "npu"], 3, folder="deep")


class TestOnWindows(unittest.TestCase):
    """By the quoting rules of cmd and PowerShell, on any platform."""

    def words(self, settings, arguments):
        with mock.patch.object(sys, "platform", "win32"):
            line = command_line(settings, arguments)
        # Both shells take a bare word, and double quotes round anything that neither expands.
        word = r'"[^"%!$`]*(?<!\\)"|[\w./:=-]+'
        self.assertRegex(line, rf"^python( ({word}))+$")
        self.assertTrue(line.isprintable())
        return [found.strip('"') for found in re.findall(word, line)][1:]

    def test_a_plain_name_stays_readable(self):
        words = self.words({"OPTEST_SEED": "7"}, ["-m", "unittest", "a.B.test_c"])
        self.assertEqual(" ".join(words), "-m optest replay OPTEST_SEED=7 -m unittest a.B.test_c")

    def test_every_word_comes_back(self):
        self.assertEqual([unescaped(word) for word in self.words({}, HOSTILE)[3:]], HOSTILE)

    @slow
    def test_the_line_sets_the_variables_and_gives_the_exit_code(self):
        source = "import os, sys; print(ascii([os.environ['A'], *sys.argv[1:]])); sys.exit(3)"
        arguments = ["--help", "B=1", "--", *HOSTILE]
        project = Project(self, {"show.py": source})
        code, output = project.python(*self.words({"A": "%a b="}, ["show.py", *arguments]))
        self.assertEqual((code, output.strip()), (3, ascii(["%a b=", *arguments])))
