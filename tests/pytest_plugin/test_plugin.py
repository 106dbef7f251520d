"""pytest with the plugin, run on small suites in a folder of their own."""

import re
import shlex
import sys
import unittest
from pathlib import Path
from xml.etree import ElementTree

from parameterized import parameterized

from tests.cli.test_commands import FLAKY, MIXED, RIGHT, CommandTest, Page
from tests.support.markers import needs, slow

FUNCTIONS = """
import optest, pytest

def halve(x):
    return (x * (0.51 if x.dtype == "float16" else 0.5)).astype(x.dtype)

@pytest.mark.parametrize("size", [50, 60])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_halve(optest_seed, dtype, size):
    optest.compare(halve, lambda x: x / 2, (np.random.normal(size=size).astype(dtype),))
"""

WEAK = """
class TestWeak(Base):
    def test(self):
        self.check_output()
"""

DRAWS = """
import pytest, random

np.random.seed(5)
EXPECTED = np.random.RandomState(5).random()

@pytest.mark.parametrize("name", ["a", "b"])
def test_draw(optest_seed, name):
    print(f"\\ndrawn {name}", optest_seed, np.random.random(), random.random())

def test_generator_is_as_it_was():
    assert np.random.random() == EXPECTED
"""

SHRUNK = """
import optest
from hypothesis import Phase, given, settings, strategies as st

def drops_tail(x):
    return np.where(np.arange(x.size) < 16, x + x, x)

@settings(deadline=None, database=None, derandomize=True, phases=[Phase.generate, Phase.shrink])
@given(size=st.integers(1, 60))
def test_any_size(size):
    optest.compare(drops_tail, lambda x: 2 * x, (np.linspace(1, 2, size, dtype="float32"),))
"""


def rows(text):
    """The lines of the table and its totals."""
    return re.search(r"(?ms)^op +implementation.*?^Checks: .*?$", text)[0].splitlines()


def group(text, kind):
    """The tests that a hunt has sorted into one kind."""
    return re.findall(r"(?m)^  \S+::(\S+)$", re.search(rf"(?s)\n{kind}: \d+\n(.*?)(\n\n|\n=)", text)[1])


class PluginTest(CommandTest):
    def pytest(self, line="", code=0, **settings):
        """Other plugins would only slow each start."""
        plugins = ["-p", "optest.pytest_plugin", *["-p", "xdist.plugin"] * ("-n" in line.split())]
        settings = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **settings}
        return self.python("-m", "pytest", *plugins, *shlex.split(line), code=code, **settings).stdout

    def replay(self, line, code):
        variable, _, *words = shlex.split(line)
        settings = dict([variable.split("=")], PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        return self.python(*words, code=code, **settings).stdout


class TestTable(PluginTest):
    def test_functions_and_their_parameters(self):
        self.write("test_a.py", FUNCTIONS)
        table = [line.split() for line in rows(self.pytest(code=1))]
        self.assertEqual(table[1], ["halve", "numpy", "passed", "failed", "2/2"])
        self.assertEqual(table[-1], ["Checks:", "2", "failed,", "2", "passed"])

    @slow
    def test_it_is_that_of_optest_run_also_under_xdist(self):
        self.write("test_a.py", RIGHT + MIXED.partition("setattr")[0])
        ours = self.optest("run", code=1).stdout.strip()
        for line in ("", "-n 2"):
            self.assertIn(ours, self.pytest(line, code=1))

    @slow
    def test_outcomes_that_only_pytest_has(self):
        source = """
        import pytest

        class Test(Base):
            @pytest.mark.xfail
            def test_known(self):
                self.op_type, self.reference = "exp", np.sin
                self.check_output()

            def test_skipped(self):
                pytest.skip("no device")

            def test_parts(self):
                for self.dtype in ("float32", "float16"):
                    with self.subTest(self.dtype):
                        self.reference = np.sin
                        self.check_output()
        """
        self.write("test_a.py", source)
        text = self.pytest("--optest-html=page.html", code=1)
        self.assertEqual(rows(text)[-1], "Checks: 2 failed, 1 expected failure, 1 not run")
        self.assertIn("tanh [float64, (test)]: skipped: no device", text)
        for dtype in ("float32", "float16"):
            self.assertIn(f"test_parts [{dtype}]", Page(self.folder / "page.html").text)


@slow
class TestInert(PluginTest):
    def test_it_is_found_by_its_entry_point_and_can_be_turned_off(self):
        self.write("test_a.py", RIGHT)
        self.assertIn("Checks: 2 passed", self.python("-m", "pytest", code=0).stdout)
        self.assertNotIn("Checks:", self.python("-m", "pytest", "-p", "no:optest", code=0).stdout)

    def test_another_projects_run_loads_no_dependency(self):
        (self.folder / "test_a.py").write_text("def test(): assert False")
        conftest = "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules))"
        (self.folder / "conftest.py").write_text(conftest)
        text = self.pytest("-q", code=1, OPTEST_SEED="not a number")
        self.assertEqual(text.split()[-1], "False")
        self.assertNotIn("optest", text)

    def test_nothing_is_printed_without_a_check(self):
        self.write("test_a.py", "class Test(Base):\n    def test(self): self.skipTest('later')")
        self.assertNotIn("optest", self.pytest("-q"))

    def test_a_program_may_import_optest_and_then_start_pytest(self):
        self.write("test_a.py", RIGHT)
        code = (
            "import optest, os, pytest; print(int(pytest.main(['-Werror', '--optest-seed=3'])), os.environ)"
        )
        text = self.python("-c", code, code=0).stdout
        self.assertRegex(text, r"optest: seed 3(?s:.*)\n0 environ")
        self.assertNotIn("OPTEST_SEED", text)


@slow
class TestOptions(PluginTest):
    def test_strict_fails_a_weak_check(self):
        self.write("test_a.py", WEAK)
        self.assertIn("Checks: 1 weak", self.pytest())
        self.assertIn("WeakCheckWarning", self.pytest("--optest-strict -n 1", code=1))

    def test_the_seed_reaches_conftest_workers_and_the_replay_line(self):
        self.write("test_a.py", FUNCTIONS)
        (self.folder / "conftest.py").write_text("import os; assert os.environ['OPTEST_SEED'] == '7'")
        text = self.pytest("--optest-seed 7 -n 1 -k 'float16 and 50'", code=1, OPTEST_SEED="2")
        data = re.search(r"seed 7, checksum of the inputs \w+", text)[0]
        self.assertIn(data, self.replay(re.search(r"OPTEST_SEED=7 python.*", text)[0], code=1))

    @parameterized.expand(
        [
            ("--optest-seeds 0", "at least 1"),
            ("--optest-html=test_a.py", "--optest-html takes the name of the page"),
            ("--optest-html=absent/page.html", "no folder absent"),
        ]
    )
    def test_bad_usage(self, line, words):
        self.write("test_a.py", RIGHT)
        self.assertIn(words, self.python("-m", "pytest", *line.split(), code=4).stderr)

    def test_the_page_has_workers_failures_without_colours(self):
        self.write("test_a.py", FUNCTIONS + "def test_plain():\n    assert ['<b>'] == [1]")
        self.write("test_b.py", "def test_crash():\n    os._exit(3)")
        self.assertIn("wrote page.html", self.pytest("--optest-html=page.html -n 2 --color=yes", code=1))
        page = Page(self.folder / "page.html")
        self.assertEqual(sum(link.startswith("data:image/png") for link in page.links), 2)
        for words in ("4 failures", "6 tests", "halve [float16]: out is wrong", "['<b>'] == [1]", "crashed"):
            self.assertIn(words, page.text)
        self.assertNotIn("\x1b", page.text)

    @parameterized.expand(
        [
            ("import absent", "", 2, "No module named 'absent'"),
            (
                "def test_a(): raise KeyboardInterrupt\ndef test_b(): pass",
                "",
                2,
                "Ctrl-C in test_a.py::test_a",
            ),
            ("def test_a(): assert False\ndef test_b(): pass", "-x", 1, "test_a.py::test_b"),
        ]
    )
    def test_the_page_of_a_run_that_stops_early(self, source, line, code, words):
        self.write("test_a.py", source)
        self.pytest(f"--optest-html=page.html {line}", code=code)
        self.assertIn(words, Page(self.folder / "page.html").text)

    def test_a_page_that_cannot_be_written_fails_the_run(self):
        self.write("test_a.py", "def test(): os.mkdir('page.html')")
        self.assertIn("is a folder", self.pytest("--optest-html=page.html", code=1))

    def test_a_page_elsewhere_cannot_hide_the_configuration(self):
        self.write("project/test_a.py", WEAK)
        (self.folder / "project/pytest.ini").write_text("[pytest]\naddopts = --optest-strict")
        self.folder /= "project"
        for name in ("page.html", "../page.html"):
            (self.folder / name).touch()
        self.python("-m", "pytest", "--optest-html", "page.html", code=1)
        self.assertIn(
            "equals sign", self.python("-m", "pytest", "--optest-html", "../page.html", code=4).stderr
        )

    def test_a_replay_keeps_the_options_of_a_conftests_group(self):
        self.write("test_a.py", FUNCTIONS)
        conftest = "def pytest_addoption(parser): parser.getgroup('kernels').addoption('--backend')"
        (self.folder / "conftest.py").write_text(conftest)
        self.assertRegex(self.pytest("--backend=fast -x", code=1), r"OPTEST_SEED=0 python .* --backend=fast")

    def test_a_workers_replay_line_keeps_the_script(self):
        self.write("test_a.py", FUNCTIONS)
        text = self.python(Path(sys.executable).with_name("pytest"), "-n", "1", code=1).stdout
        self.assertIn("OPTEST_SEED=0 pytest 'test_a.py::test_halve[float16-50]'", text)

    def test_a_bad_seed_is_the_tests_failure(self):
        self.write("test_a.py", RIGHT)
        self.assertRegex(self.pytest(code=1, OPTEST_SEED="abc"), r"whole number(?s:.*)2 failed")

    def test_collecting_writes_no_page(self):
        self.write("test_a.py", RIGHT)
        self.pytest("--collect-only --optest-html=page.html --optest-seeds 2")
        self.assertFalse((self.folder / "page.html").exists())


@slow
class TestSeeds(PluginTest):
    @parameterized.expand([("serial", ""), ("xdist", "-n 1")])
    def test_tests_are_sorted_and_replayed(self, _, line):
        self.write("test_a.py", FLAKY)
        text = self.pytest(f"--optest-seeds 3 --optest-seed 1 -v {line}", code=1)
        self.assertEqual(group(text, "always right"), ["test_right"])
        self.assertEqual(group(text, "always wrong"), ["test_wrong"])
        self.assertEqual(group(text, "always skipped"), ["test_skipped"])
        self.assertEqual(
            set(group(text, "wrong for some seeds")), {"test_flaky", "test_subtest", "test_after"}
        )
        self.assertIn("wrong for these seeds: 1, 3", text)
        self.replay(re.findall(r"OPTEST_SEED=2 python.*test_subtest.*", text)[-1], code=1)

    def test_a_later_failure_fails_the_run_and_reaches_junit(self):
        self.write("test_a.py", "def test_once(): assert SEED() != 1\ndef test_fine(): pass")
        text = self.pytest("--optest-seeds 3 --junitxml=junit.xml", code=1)
        self.assertIn("first failure, under seed 1", text)
        cases = ElementTree.parse(self.folder / "junit.xml").iter("testcase")
        self.assertEqual([case.get("name") for case in cases if len(case)], ["test_once"])
        # Each seed runs what failed before this run, and not what failed under the seed before it.
        self.assertIn("always right: 1\n", self.pytest("--optest-seeds 2 --optest-seed 2 --last-failed"))

    def test_right_tests_pass_under_each_seed(self):
        self.write("test_a.py", RIGHT)
        self.assertIn("Checks: 4 passed", self.pytest("--optest-seeds 2"))

    def test_a_crash_is_that_tests_failure_and_the_rest_run(self):
        self.write("test_a.py", "def test_crash(): SEED() == 1 and os._exit(0)" + RIGHT)
        text = self.pytest("--optest-seeds 3", code=1)
        self.assertEqual(group(text, "wrong for some seeds"), ["test_crash"])
        self.assertIn("Checks: 6 passed", text)

    @parameterized.expand([("os._exit(0)", "died with exit code 0"), ("1 / 0", "ZeroDivisionError")])
    def test_an_import_that_fails_under_one_seed(self, fault, words):
        self.write("test_a.py", f"SEED() == 1 and {fault}\ndef test(): pass")
        text = self.pytest("--optest-seeds 3", code=1)
        self.assertIn(words, text)
        self.assertIn("wrong for these seeds: 1\n", text)

    def test_a_test_that_was_cut_off_is_not_always_right(self):
        self.write("test_a.py", "def test_a(): assert SEED() == 0\ndef test_b(): pass")
        text = self.pytest("--optest-seeds 3 -x", code=1)
        self.assertEqual(group(text, "not run under some seeds"), ["test_b"])

    def test_leaving_pytest_early_is_a_failure(self):
        self.write(
            "test_a.py", "import pytest\ndef test(): SEED() and pytest.exit('no device', returncode=0)"
        )
        self.assertIn("no device", self.pytest("--optest-seeds 2", code=1))

    def test_a_further_seed_starts_as_the_first_did(self):
        """With the same path and environment. It writes over none of the first seed's files."""
        source = """
        import logging, sys
        from unittest import mock

        def test(monkeypatch):
            logging.error(f"under seed {SEED()}")
            monkeypatch.setattr("builtins.open", mock.mock_open())
            assert os.getcwd() not in sys.path and "" not in sys.path and os.environ["FLAGS"] == "x"
            assert SEED() == 0, "as planted"
        """
        self.write("tests/test_a.py", source)
        (self.folder / "tests/conftest.py").write_text("import os; os.environ['FLAGS'] += 'x'")
        script = Path(sys.executable).with_name("pytest")
        text = self.python(script, "tests", "--optest-seeds=2", "--log-file=log", code=1, FLAGS="").stdout
        self.assertIn("as planted\n    OPTEST_SEED=1 pytest tests/test_a.py::test\n", text)
        self.assertEqual(re.findall(r"under seed \d", (self.folder / "log").read_text()), ["under seed 0"])

    def test_exitfirst_stops_after_the_first_seed_with_a_failure(self):
        self.write("test_a.py", "def test(): assert SEED() != 1")
        self.assertIn("optest: seeds 0 to 1 ", self.pytest("--optest-seeds 9 -x", code=1))

    @unittest.skipIf(sys.platform == "win32", "needs POSIX signals")
    def test_ctrl_c_reports_the_seeds_so_far(self):
        source = """
        import signal, time

        def test():
            if SEED() == 1:
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(60)
        """
        self.write("test_a.py", source)
        # A process that was started in the background ignores the signal.
        conftest = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        (self.folder / "conftest.py").write_text(conftest)
        self.assertRegex(self.pytest("--optest-seeds 5", code=2), "interrupted by Ctrl-C.*, under seed 1")

    def test_addopts_do_not_override_a_replay(self):
        self.write("test_a.py", "def test(): assert SEED() != 4")
        (self.folder / "pytest.ini").write_text("[pytest]\naddopts = --optest-seed=3 --optest-seeds=2")
        replayed = self.replay(re.findall(r"OPTEST_SEED=4 python.*", self.pytest(code=1))[-1], code=1)
        self.assertIn("optest: seed 4 ", replayed)


@slow
class TestFixture(PluginTest):
    def draws(self, line):
        return dict(re.findall(r"drawn (\w) (.*)", self.pytest(f"-s {line}")))

    def test_data_depends_on_the_name_and_the_seed_alone(self):
        self.write("test_a.py", DRAWS)
        together = self.draws("")
        self.assertNotEqual(together["a"], together["b"])
        self.assertEqual(self.draws("test_a.py::test_draw[b]"), {"b": together["b"]})
        self.assertNotEqual(self.draws("--optest-seed 1")["b"], together["b"])

    @needs("torch")
    def test_a_method_gets_the_data_of_an_optest_of_its_name(self):
        body = 'print("\\ndrawn {}", np.random.random(), torch.rand(1).item())'
        self.write("test_a.py", f"import torch\nclass Test(OpTest):\n    def test(self): {body.format('a')}")
        self.write(
            "test_b.py", f"import torch\nclass Test:\n    def test(self, optest_seed): {body.format('b')}"
        )
        draws = self.draws("")
        self.assertEqual(draws["a"], draws["b"])


@slow
class TestHypothesis(PluginTest):
    def test_the_page_shows_the_smallest_example_alone(self):
        self.write("test_a.py", SHRUNK)
        self.pytest("--optest-html=page.html", code=1)
        page = Page(self.folder / "page.html")
        self.assertRegex(page.text, r"at out\[16\](?s:.*)size=17")
        self.assertEqual(sum(link.startswith("data:image/png") for link in page.links), 1)

    def test_the_example_passes_and_fails_with_a_planted_fault(self):
        source = (Path(__file__).parents[2] / "examples" / "test_pytest_softmax.py").read_text()
        (self.folder / "test_a.py").write_text(source)
        self.assertRegex(self.pytest("--optest-strict"), r"online_softmax +numpy( +passed){3}")
        (self.folder / "test_a.py").write_text(source.replace("total * np.exp(peak - higher)", "total"))
        self.assertIn("6 failed", self.pytest("-k chosen", code=1))
