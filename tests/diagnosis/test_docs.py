"""The messages in docs/failures.md are what its examples print."""

import re
import unittest
from pathlib import Path

from tests.support.cases import Project
from tests.support.markers import slow

PAGE = Path(__file__).parents[2] / "docs" / "failures.md"
NUMBER = re.compile(r"-?\d[\d.]*(e[-+]\d+)?")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)\n```", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def printed(test):
    source = "\n\n\n".join(blocks("python")).replace("    @unittest.expectedFailure\n", "")
    _, output = Project(test, {"test_kernels.py": source}).python("-m", "unittest", "test_kernels")
    return re.findall(r"CheckError: (.*?^OPTEST_SEED=[^\n]*)", output, re.MULTILINE | re.DOTALL)


def settled(message):
    """Without the witness's numbers: which wrong element the search meets first is free to change."""
    lines = message.splitlines()
    return [
        NUMBER.sub("#", line) if line.startswith(("  at ", "  got ", "  error ")) else line for line in lines
    ]


@slow
class TestPage(unittest.TestCase):
    maxDiff = None

    def test_messages_are_real(self):
        shown = sorted(map(settled, blocks("text")))
        self.assertEqual(len(shown), 4)
        self.assertEqual(sorted(map(settled, printed(self))), shown)
