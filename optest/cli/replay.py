"""``optest replay``: Python with some variables set, in the same words in every shell."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys

from optest.recording.exits import UsageError
from optest.report.shell import unescaped

SUMMARY = "run a failure's last line, as it is printed on Windows"
DESCRIPTION = """\
Set variables, and run Python with the remaining arguments.
In each word, ~ and two capital hexadecimal digits stand for a byte, such as ~22 for a double quote."""
EXAMPLES = """\
example:
  optest replay OPTEST_SEED=7 -m unittest test_norm.TestRms.test_grad
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="NAME=VALUE", help="a variable to set (may be repeated)")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="Python's arguments")


def execute(arguments: argparse.Namespace) -> int:
    try:
        words = [unescaped(word) for word in (arguments.first, *arguments.rest)]
    except UnicodeError:
        raise UsageError("the bytes written with ~ are not UTF-8; write ~ itself as ~7E") from None
    environment = dict(os.environ)
    while words and re.match(r"\w+=", words[0]):
        name, _, environment[name] = words.pop(0).partition("=")
    if not words:
        raise UsageError("Python's arguments must follow the variables, as in -m unittest")
    with subprocess.Popen([sys.executable, *words], env=environment) as process:
        before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the tests, or their debugger
        try:
            code = process.wait()
        finally:
            signal.signal(signal.SIGINT, before)
    return code if code >= 0 else 128 - code
