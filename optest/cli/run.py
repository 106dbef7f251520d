"""``optest run``: unittest, and then the table of what was checked."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from optest.cli.interrupts import Interrupts
from optest.cli.loading import DEFAULT_PATTERN, Selection
from optest.cli.summary import summarised
from optest.cli.supervisor import supervise
from optest.cli.worker import Job
from optest.core.seeding import base_seed
from optest.recording.exits import FAILURE, NO_TESTS, UsageError
from optest.recording.hunt import hunt
from optest.recording.ledger import Ledger
from optest.recording.page_file import PageFile
from optest.report.html_page import page
from optest.report.replay import command
from optest.report.table import MOST_HEAT_MAPS, Report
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
  0 all passed, 1 a test failed, crashed or could not be loaded, 2 bad usage, 5 no test was found,
  130 Ctrl-C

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
    html = PageFile(arguments.html) if arguments.html else None
    try:
        seed = base_seed()
    except ValueError as error:
        raise UsageError(str(error)) from None
    job = Job(
        selection, os.getcwd(), tuple(sys.argv), seed, MOST_HEAT_MAPS * bool(html), catch=arguments.catch
    )
    interrupts, quiet = Interrupts(), arguments.verbosity == 0
    with interrupts.noted():
        if arguments.seeds:
            report, code = _under_seeds(job, interrupts, arguments)
        else:
            report, code = _once(job, interrupts, arguments)
        if code == NO_TESTS:
            print("optest: no test was found", file=sys.stderr)
        if html and not html.write(page(report)):
            code = code if report.stopped else FAILURE
    if text := report_text(report, brief=quiet):
        encoding = sys.stdout.encoding or "utf-8"
        print("\n" + text.encode(encoding, "backslashreplace").decode(encoding))
    return code


def _once(job: Job, interrupts: Interrupts, arguments: argparse.Namespace) -> tuple[Report, int]:
    options = {name: getattr(arguments, name) for name in ("verbosity", "failfast", "buffer")}
    job, ledger = replace(job, tb_locals=arguments.locals, **options), Ledger(job.seed)
    shown = {name: getattr(arguments, name) for name in ("verbosity", "durations") if name in arguments}
    summarised(lambda: supervise(job, ledger, interrupts), ledger, **shown)
    return ledger.report, ledger.exit_code


def _under_seeds(job: Job, interrupts: Interrupts, arguments: argparse.Namespace) -> tuple[Report, int]:
    def run(ledger: Ledger, so_far: Report) -> None:
        maps, is_first = min(job.maps, so_far.room_for_maps), not so_far.seeds
        seeded = replace(job, seed=ledger.seed, maps=maps, hunting=True, surveys=is_first)
        supervise(seeded, ledger, interrupts)

    def replay(seed: int) -> str:
        return command(job.selection.launch(job.folder).whole, seed=seed)

    seeds = range(job.seed, job.seed + arguments.seeds)
    return hunt(seeds, run, replay, failfast=arguments.failfast, quiet=arguments.verbosity == 0)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)
