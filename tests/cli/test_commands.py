"""The command line, run on small suites in a folder of their own."""

import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from html.parser import HTMLParser
from pathlib import Path
from textwrap import dedent

from parameterized import parameterized

from tests.support.cases import clean_environment
from tests.support.markers import slow

HEAD = """
import os, unittest
import numpy as np
from optest import CheckError, OpTest, register_op, skip_check_grad_ci

SEED = lambda: int(os.environ.get("OPTEST_SEED", 0))

class Base(OpTest):
    def setUp(self):
        self.op_type, self.inputs = "tanh", {"X": np.random.uniform(1, 2, (4, 6))}
"""

RIGHT = """
class TestRight(Base):
    def test_a(self):
        self.check_grad(["X"], "Out")

    def test_b(self):
        self.dtype = "float16"
        self.check_grad(["X"], "Out")
"""

MIXED = """
double = register_op("<i>double</i>", ["X"])(lambda x: 2 * x)
double.implementation("a&b", dtypes=["float32"])(lambda x: 3 * x)

@skip_check_grad_ci(reason="<script>later</script>")
class TestMixed(Base):
    def test_weak(self):
        self.check_output()

    def test_wrong(self):
        self.op_type, self.dtype, self.reference = double, "float32", lambda x: x + x
        self.check_output()

    def test_not_run(self):
        self.op_type, self.reference = double, lambda x: x + x
        self.check_output()

    def test_wanted_to_fail(self):
        self.op_type, self.reference = "exp", np.sin
        with self.assertRaises(CheckError):
            self.check_output()

    def test_raises(self):
        self.op_type = "log"
        raise RuntimeError("</pre><img src=x>")

setattr(TestMixed, "test_<u>", lambda self: self.fail("\\udc80"))
"""

FLAKY = """
class TestSeeds(Base):
    def test_right(self):
        print("chatter")
        self.check_grad(["X"], "Out")

    def test_wrong(self):
        self.reference = np.sin
        self.check_output()

    def test_flaky(self):
        self.reference = np.sin if SEED() % 2 else np.tanh
        self.check_output()

    def test_subtest(self):
        with self.subTest(part=1):
            self.assertNotEqual(SEED(), 2)

    @unittest.skip("not today")
    def test_skipped(self):
        self.fail()

class TestFixture(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        assert SEED() != 3

    def test_after(self):
        self.assertNotEqual(SEED(), 3)
"""

PASSED_ON = """
class TestPassedOn(Base):
    def error(self):
        self.reference = np.sin
        with self.assertRaises(CheckError) as raised:
            self.check_output()
        return raised.exception

    def test_as_a_cause(self):
        raise AssertionError("case 1") from self.error()

    def test_as_text(self):
        self.fail(f"case 2: {self.error()}")

    def test_not_at_all(self):
        self.error()
        raise KeyError("unrelated")
"""

# As an installed script starts: without the current folder on the path.
SCRIPT = "import sys; sys.path.pop(0); {}; from optest.cli import main; sys.exit(main())"
WITHOUT_EXTRAS = SCRIPT.format("sys.modules.update(tqdm=None, matplotlib=None)")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(HEAD + dedent(source))

    def python(self, *arguments, code, **settings):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env={**clean_environment(), **settings},
            capture_output=True,
            text=True,
            timeout=180,
        )
        self.assertEqual(done.returncode, code, done.stdout + done.stderr)
        return done

    def optest(self, line, code=0, script=None, **settings):
        start = ["-c", script] if script else ["-m", "optest"]
        return self.python(*start, *shlex.split(line), code=code, **settings)


@slow
class TestUsage(CommandTest):
    @parameterized.expand([("--help", "run"), ("run --help", "exit codes"), ("ops -h", "--import")])
    def test_help(self, line, word):
        self.assertIn(word, self.optest(line).stdout)

    @parameterized.expand(
        [
            ("", "command"),
            ("ops sofmax", "did you mean 'softmax'"),
            ("ops -i absent", "no module 'absent'"),
            ("run --seeds 0", "at least 1"),
            ("run --html absent/page.html", "no folder absent"),
            ("run --html .", "is a folder"),
        ]
    )
    def test_bad_usage(self, line, words):
        error = self.optest(line, code=2).stderr
        self.assertIn(words, error)
        self.assertNotIn("Traceback", error)


@slow
class TestOps(CommandTest):
    def test_list(self):
        names = [line.split()[0] for line in self.optest("ops").stdout.splitlines()]
        self.assertLessEqual({"softmax", "layer_norm"}, set(names))

    @parameterized.expand(["kernels.mine", "kernels/mine.py"])
    def test_signature_of_a_users_op(self, module):
        self.write("kernels/mine.py", 'register_op("mine", ["X"])(lambda x, *, beta=2.0: x)')
        self.assertIn("beta=2.0", self.optest(f"ops -i {module} mine", script=SCRIPT.format("pass")).stdout)


@slow
class TestRun(CommandTest):
    @parameterized.expand(
        [
            ("", 2),
            ("-s suite -p check_*.py -t .", 2),
            ("discover suite check_*.py .", 2),
            ("suite check_*.py", 2),
            ("suite -k test_b", 1),
            ("suite/check_more.py -v suite.test_right.TestRight.test_a", 3),
        ]
    )
    def test_ways_to_name_tests(self, line, count):
        for name in ("test_right.py", "check_more.py"):
            self.write(f"suite/{name}", RIGHT)
        (self.folder / "suite/__init__.py").touch()
        done = self.optest(f"run {line}", script=SCRIPT.format("pass"))
        self.assertIn(f"Ran {count} test", done.stderr)
        self.assertRegex(done.stdout, r"tanh +numpy +passed")

    def test_table(self):
        self.write("test_mixed.py", RIGHT + MIXED)
        text = self.optest("run", code=1).stdout
        rows = [re.split(r"  +", line) for line in text.strip().split("\n\n")[0].splitlines()]
        for row in (
            ["op", "implementation", "float64", "float32", "float16"],
            ["<i>double</i>", "numpy", "passed", "passed", "-"],
            ["<i>double</i>", "a&b", "not run", "failed", "-"],
            ["exp", "numpy", "expected failure", "-", "-"],
            ["log", "(test)", "failed", "-", "-"],
            ["tanh", "numpy", "weak 1/2", "-", "passed"],
        ):
            self.assertIn(row, rows)
        self.assertRegex(text, r"\[float64, a&b\]: .*float32")
        self.assertIn("test_mixed.TestMixed: <script>later</script>", text)

    def test_weak_check_fails_only_when_strict(self):
        self.write("test_mixed.py", MIXED)
        self.optest("run -k weak")
        self.optest("run -k weak", code=1, OPTEST_STRICT="1")

    @parameterized.expand(["run", "run --seeds 2"])
    def test_no_test_is_no_success(self, line):
        self.assertIn("no test was found", self.optest(line, code=5).stderr)

    @parameterized.expand(["run", "run test_broken", "run --seeds 2", "run -s absent", "run absent.py"])
    def test_what_cannot_be_loaded_fails(self, line):
        self.write("test_right.py", RIGHT)
        self.write("test_broken.py", "def (")
        done = self.optest(line, code=1)
        self.assertRegex(done.stdout + done.stderr, "test_broken|absent")


@slow
class TestSeeds(CommandTest):
    def test_tests_are_sorted_and_can_be_replayed(self):
        self.write("test_seeds.py", FLAKY)
        done = self.optest("run --seeds 4", code=1)
        groups = {block.partition(":")[0]: block for block in done.stdout.split("\n\n")}
        names = {kind: re.findall(r"^  \S+\.(\w+)$", block, re.M) for kind, block in groups.items()}
        self.assertEqual(names["always right"], ["test_right"])
        self.assertEqual(names["always wrong"], ["test_wrong"])
        self.assertEqual(names["always skipped"], ["test_skipped"])
        self.assertEqual(names["wrong for some seeds"], ["test_after", "test_flaky", "test_subtest"])
        flaky = groups["wrong for some seeds"]
        self.assertEqual(re.findall("these seeds: (.*)", flaky), ["3", "1, 3", "2"])
        self.assertIn("4 seeds: ", done.stderr)
        self.assertNotIn("chatter", done.stdout)
        seed, command = re.search(r"OPTEST_SEED=(\d+) python (.*test_flaky)", flaky).groups()
        self.assertIn("Ran 1 test", self.python(*shlex.split(command), code=1, OPTEST_SEED=seed).stderr)

    def test_a_seed_leaves_nothing_for_the_next(self):
        body = 'class Test(OpTest):\n    def test(self): register_op("once", ["X"])(lambda x: x)'
        self.write("test_once.py", body)
        self.assertIn("always right: 1", self.optest("run --seeds 3").stdout)

    def test_a_crash_costs_only_its_seed(self):
        crash = "os.environ['OPTEST_SEED'] == '1' and os._exit(9)"
        self.write("test_crash.py", f"import os\nclass Test(OpTest):\n    def test(self): {crash}")
        output = self.optest("run --seeds 3", code=1).stdout
        self.assertRegex(output, r"Test.test\s+wrong for these seeds: 1\s.*exit code 9\s+OPTEST_SEED=1 ")

    def test_first_seed_and_no_progress_library(self):
        self.write("test_seeds.py", FLAKY)
        done = self.optest("run --seeds 2 -k test_subtest", script=WITHOUT_EXTRAS, OPTEST_SEED="3")
        self.assertIn("2 of 2 seeds", done.stderr)
        self.assertIn("seeds 3 to 4", done.stdout)


@slow
class TestPage(CommandTest):
    def test_page_is_self_contained_and_names_stay_text(self):
        self.write("test_mixed.py", MIXED)
        self.optest("run --html page.html", code=1)
        page = Page(self.folder / "page.html")
        self.assertFalse(page.tags & {"script", "link", "i", "u"})
        self.assertEqual([link[:22] for link in page.links], ["data:image/png;base64,"])
        for text in (
            "<i>double</i> [float32, a&b]",
            "<script>later</script>",
            "</pre><img src=x>",
            "test_<u>",
        ):
            self.assertIn(text, page.text)
        failures, _, rest = page.text.partition("Weak checks")
        self.assertNotIn("test_wanted_to_fail", failures)
        self.assertRegex(rest, r"expected failure exp \[float64\][^\[]*test_wanted_to_fail")

    @unittest.skipIf(sys.version_info < (3, 14), "unittest colours its tracebacks from Python 3.14")
    def test_colours_reach_the_terminal_and_not_the_page(self):
        self.write("test_mixed.py", MIXED)
        self.assertIn("\x1b[", self.optest("run --html page.html", code=1, PYTHON_COLORS="1").stderr)
        text = Page(self.folder / "page.html").text
        self.assertIn('raise RuntimeError("</pre><img src=x>")', text)
        self.assertNotRegex(text, r"\x1b|\[[\d;]+m")

    def test_a_failure_that_a_test_passes_on_keeps_its_map(self):
        self.write("test_passed_on.py", PASSED_ON)
        self.optest("run --html page.html", code=1)
        page = Page(self.folder / "page.html")
        self.assertEqual(len(page.links), 2)
        self.assertIn("KeyError: 'unrelated'", page.text)

    def test_page_without_matplotlib_and_with_seeds(self):
        self.write("test_seeds.py", FLAKY)
        self.optest("run --seeds 2 --html page.html", code=1, script=WITHOUT_EXTRAS)
        page = Page(self.folder / "page.html")
        self.assertEqual(page.links, [])
        for text in ("Out is wrong", "needs matplotlib", "wrong for these seeds: 1"):
            self.assertIn(text, page.text)
