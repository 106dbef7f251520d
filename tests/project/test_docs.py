"""The Python blocks of each page run in order as one module, and the tests that they define pass."""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

from parameterized import parameterized

from optest.compat import flags
from tests.support.markers import slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Its blocks are files that begin with faults, so test_walkthroughs.py runs them.
TUTORIAL = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
RUNNER = """
import sys, unittest, page
suite = unittest.defaultTestLoader.loadTestsFromModule(page)
sys.exit(not unittest.TextTestRunner().run(suite).wasSuccessful())
"""


def module_of(text):
    """A page's blocks as a module with the page's line numbers, and the frameworks that kept some out."""
    source, absent = "", set()
    for block in BLOCK.finditer(text):
        if block[2] != "python":
            continue
        code = textwrap.dedent(block[3])
        needed = re.match(r"# needs: (.*)", code)
        missing = [
            n for n in re.findall(r"\w+", needed[1] if needed else "") if not importlib.util.find_spec(n)
        ]
        absent.update(missing)
        if not missing:
            source += "\n" * (text.count("\n", 0, block.start(3)) - source.count("\n")) + code
    return source, sorted(absent)


def run(source):
    """Each page has a process and a folder of its own, so its ops and files meet no other's."""
    has_functions = re.search(r"^def test_", source, re.MULTILINE)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "page.py").write_text(source, encoding="utf-8")
        return subprocess.run(
            [sys.executable, *(["-m", "pytest", "page.py"] if has_functions else ["-c", RUNNER])],
            cwd=folder,
            env={**environment, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )


def anchors(text):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


class TestPages(unittest.TestCase):
    @parameterized.expand([(page.stem, page) for page in PAGES if page != TUTORIAL])
    @slow
    def test_blocks(self, _, page):
        source, absent = module_of(page.read_text(encoding="utf-8"))
        if source:
            done = run(source)
            self.assertEqual(done.returncode, 0, f"{page.name} is page.py in:\n{done.stdout}{done.stderr}")
        if absent:
            reason = f"some blocks need {', '.join(absent)}"
            self.assertNotEqual(os.environ.get("OPTEST_REQUIRE_FRAMEWORKS"), "1", reason)
            self.skipTest(reason)

    @parameterized.expand([(page.stem, page) for page in PAGES])
    def test_links(self, _, page):
        prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)", prose):
            target = page.parent / path if path else page
            self.assertTrue(target.exists(), f"{page.name} links to {path}")
            if anchor and target.suffix == ".md":
                self.assertIn(anchor, anchors(target.read_text(encoding="utf-8")), page.name)


class TestLists(unittest.TestCase):
    def test_every_flag_and_hint_is_documented(self):
        page = (ROOT / "docs" / "paddle.md").read_text(encoding="utf-8")
        names = (*flags.ACTIVE_FLAGS, *flags.INERT_FLAGS, *flags.HINTS, *flags.OFF_HINTS)
        self.assertEqual([name for name in names if f"`{name}`" not in page], [])
        rows = [
            f"| `{op}` | {', '.join(f'`{a}`' for a in attrs)} |" for op, attrs in flags.IGNORED_ATTRS.items()
        ]
        self.assertEqual([row for row in rows if row not in page], [])

    def test_every_setting_is_documented(self):
        page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
        source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "optest").rglob("*.py"))
        self.assertEqual(set(re.findall(r"OPTEST_\w+", page)), set(re.findall(r'"(OPTEST_\w+)"', source)))


class TestTheRunner(unittest.TestCase):
    def test_blocks_share_a_module_and_keep_their_lines(self):
        page = "# Title\n```python\na = 1\n```\n```text\nno code\n```\n- item\n  ```python\n  b = a\n  ```\n"
        source, absent = module_of(page + "```python\n# needs: no_such_framework\nc = 3\n```\n")
        self.assertEqual(
            [(i, s) for i, s in enumerate(source.splitlines(), 1) if s], [(3, "a = 1"), (10, "b = a")]
        )
        self.assertEqual(absent, ["no_such_framework"])

    def test_a_pages_tests_decide(self):
        source = "import unittest\nclass Test(unittest.TestCase):\n    def test(self): assert {}\n"
        self.assertEqual([run(source.format(verdict)).returncode for verdict in (True, False)], [0, 1])

    @slow
    def test_a_pages_test_functions_decide(self):
        source = "def test_it(): assert {}\n"
        self.assertEqual([run(source.format(verdict)).returncode for verdict in (True, False)], [0, 1])
