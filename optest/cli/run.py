"""``optest run``: unittest, and then the table of what was checked."""

from __future__ import annotations

import argparse
import os
import sys
import unittest
from pathlib import Path

from optest.cli.exits import FAILURE, NO_TESTS, UsageError
from optest.cli.loading import DEFAULT_PATTERN, Selection
from optest.cli.recording import record
from optest.cli.seeds import hunt
from optest.core.seeding import base_seed
from optest.report.html_page import page
from optest.report.table import Report
from optest.report.table_text import report_text

SUMMARY = "run tests, and print a table of op by dtype by implementation"
DESCRIPTION = """\
Run tests as unittest does, then print a table of op by dtype by implementation:
passed, failed, weak (passed, but could have missed an error) or not run."""
EXAMPLES = """\
examples:
  optest run                            discover tests from the current folder
  optest run -s tests -k softmax        from another folder, and only some
  optest run tests.test_norm.TestRms    a module, class, method or .py file
  optest run --seeds 100                hunt flaky tests
  optest run --html report.html         also write a page with heat maps

exit codes:
  0 all passed, 1 a test failed or could not be loaded, 2 bad usage, 5 no test was found

environment:
  OPTEST_SEED=N     the seed of the tests' data, and the first of --seeds (default 0)
  OPTEST_STRICT=1   a weak check is an error
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", metavar="TEST", help="a folder, file, module, class or method to run")
    add("--seeds", type=_count, metavar="N", help="run under N seeds, and sort the tests by when they fail")
    add("--html", type=Path, metavar="FILE", help="write the table and failures as one self-contained page")
    add = parser.add_argument_group("as in unittest").add_argument
    add("-s", "--start-directory", metavar="DIR", help="where discovery starts (default: .)")
    add("-p", "--pattern", help=f"the names of test files (default: {DEFAULT_PATTERN})")
    add("-t", "--top-level-directory", metavar="DIR", help="the folder that tests are imported from")
    add("-k", dest="keywords", action="append", metavar="TEXT", help="only tests whose names match")
    add("-v", "--verbose", dest="verbosity", action="store_const", const=2, default=1, help="name each test")
    add("-q", "--quiet", dest="verbosity", action="store_const", const=0, help="show no progress")
    add("-f", "--failfast", action="store_true", help="stop at the first failure, or the first seed with one")
    add("-c", "--catch", action="store_true", help="on Ctrl-C, finish the current test and report")
    add("-b", "--buffer", action="store_true", help="show a test's own output only if it fails")
    add("--locals", action="store_true", help="show local variables in tracebacks")
    if sys.version_info >= (3, 12):
        add("--durations", type=int, metavar="N", help="show the N slowest tests (0 for all)")


def execute(arguments: argparse.Namespace) -> int:
    selection = Selection.read(arguments)
    # Both are settled first: a test may change folder, and a long run must not be lost to a typo.
    html = arguments.html and _writable(arguments.html)
    try:
        seed = base_seed()
    except ValueError as error:
        raise UsageError(str(error)) from None
    if arguments.catch:
        unittest.installHandler()
    report, quiet = Report(), arguments.verbosity == 0
    if arguments.seeds:
        seeds = range(seed, seed + arguments.seeds)
        code = hunt(selection, seeds, report, wants_maps=bool(html), failfast=arguments.failfast, quiet=quiet)
    else:
        code = _once(selection, seed, report, arguments)
    if code == NO_TESTS:
        print("optest: no test was found", file=sys.stderr)
    if html:
        try:
            html.write_text(page(report), "utf-8", "backslashreplace")
            print(f"optest: wrote {arguments.html}", file=sys.stderr)
        except OSError as error:
            print(f"optest: cannot write {arguments.html}: {error.strerror}", file=sys.stderr)
            code = FAILURE
    if text := report_text(report, brief=quiet):
        encoding = sys.stdout.encoding or "utf-8"
        print("\n" + text.encode(encoding, "backslashreplace").decode(encoding))
    return code


def _once(selection: Selection, seed: int, report: Report, arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("verbosity", "failfast", "buffer")}
    if "durations" in arguments:
        options["durations"] = arguments.durations
    result = record(
        selection.load(), report, wants_maps=bool(arguments.html), tb_locals=arguments.locals, **options
    )
    report.tests, report.seeds = result.testsRun, [seed]
    return result.exit_code


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def _writable(given: Path) -> Path:
    path = given.absolute()
    if path.is_dir():
        raise UsageError(f"--html needs a file, and {given} is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {given}: there is no folder {given.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {given}: permission denied")
    return path
