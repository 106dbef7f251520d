"""Follows the tutorial and the README's first test as a reader would, and compares what they show."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from tests.project.test_docs import BLOCK, ROOT, TUTORIAL
from tests.support.cases import clean_environment
from tests.support.markers import slow

# Digits and checksums may vary with NumPy's version. In these lines they may not.
EXACT = re.compile(r"OPTEST_|.*: with ")
FIGURE = re.compile(r"(?<=inputs )\w+|(?<![\w.])(?<!multiple of )(?<!axis )-?\d+([.,]\d+)*(e[-+]\d+)?")


def blocks_of(page):
    return [(block[2], block[3]) for block in BLOCK.finditer(page.read_text(encoding="utf-8"))]


def without_figures(text):
    return FIGURE.sub("#", text)


class Reader(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def save(self, name, source):
        (self.folder / name).write_text(source, encoding="utf-8")

    def edit(self, diff):
        old, new = (
            "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != absent)
            for absent in "+-"
        )
        sources = {path.name: path.read_text(encoding="utf-8") for path in self.folder.glob("*.py")}
        places = [name for name, source in sources.items() for _ in range(source.count(old))]
        self.assertEqual(len(places), 1, f"this edit must fit in one place:\n{diff}")
        self.save(places[0], sources[places[0]].replace(old, new))

    def type(self, command):
        words = shlex.split(command)
        at = words.index("python")
        environment = clean_environment()
        environment.update(word.split("=", 1) for word in words[:at])
        # -B: an edit may leave a file's size and time as they were, and the cached bytecode would then run.
        arguments = [sys.executable, "-B", *words[at + 1 :]]
        return subprocess.run(arguments, cwd=self.folder, env=environment, capture_output=True, text=True)

    def assert_shows(self, done, shown):
        output = done.stdout + done.stderr
        self.assertEqual(done.returncode, 0 if "]: passed" in shown else 1, output)
        self.assertNotIn("Warning", output)
        self.assertIn(without_figures(shown), without_figures(output), output)
        for line in filter(EXACT.match, shown.splitlines()):
            self.assertIn(line, output)


@unittest.skipIf(os.name == "nt", "the pages show the replay lines of a POSIX shell")
class TestWalkthroughs(Reader):
    @slow
    def test_the_tutorial(self):
        (_, install), *steps = blocks_of(TUTORIAL)
        self.assertIn("pip install", install)
        codes = []
        for language, text in steps:
            if language == "python":
                self.save(re.match(r"# (\w+\.py)\n", text)[1], text)
            elif language == "diff":
                self.edit(text)
            elif language == "sh":
                done = self.type(text)
                codes.append(done.returncode)
            else:
                self.assert_shows(done, text)
        self.assertEqual(codes, [1, 1, 0, 1, 1, 0])

    def test_the_readmes_failure(self):
        blocks = blocks_of(ROOT / "README.md")
        source, shown = (next(text for kind, text in blocks if kind == first) for first in ("python", "text"))
        self.save("test_swish.py", source.replace("return dout", "return 1.001 * dout"))
        done = self.type("python -m unittest test_swish")
        self.assert_shows(done, shown)
        self.assertIn("1.001 times the true one", done.stderr)
