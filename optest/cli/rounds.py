"""One seed's run of a suite, in a process of its own.

It so starts as its replay would: with no op that an earlier round registered, and no state of Hypothesis.
"""

from __future__ import annotations

import io
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection

from optest.cli.exits import FAILURE, INTERRUPTED
from optest.cli.loading import Selection, each_test
from optest.cli.recording import record
from optest.report.table import History, Problem, Report

__unittest = True

# In the place of a test's name, where a kernel crashed the process.
WHOLE_RUN = "(the whole run)"


def run_round(
    selection: Selection, seed: int, wants_maps: bool, after_test: Callable[[int], None]
) -> tuple[Report, int]:
    """The round's report and exit code. ``after_test`` is handed the number of tests in the suite."""
    # Forking saves the imports, and is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(selection, seed, wants_maps, sender))  # type: ignore[attr-defined]
    process.start()
    sender.close()
    try:
        count = 0
        while True:
            try:
                message = receiver.recv()
            except EOFError:
                process.join()
                return _crash(selection, seed, process.exitcode), FAILURE
            if isinstance(message, int):
                count = message
            elif message is None:
                after_test(count)
            elif message[1] == INTERRUPTED:
                raise KeyboardInterrupt
            else:
                process.join()
                return message[0], message[1]
    finally:
        receiver.close()
        process.kill()
        process.join()


def _serve(selection: Selection, seed: int, wants_maps: bool, sender: Connection) -> None:
    """Sends the number of tests, then None after each, then the report with its exit code."""
    os.environ["OPTEST_SEED"] = str(seed)
    report = Report(seeds=[seed])
    try:
        # The tests' own output, and their warnings, would come once for each seed.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            suite = selection.load()
            replays = {t.id(): selection.replay(type(t), t._testMethodName, seed) for t in each_test(suite)}
            sender.send(suite.countTestCases())
            result = record(
                suite, report, wants_maps=wants_maps, silent=True, after_test=lambda: sender.send(None)
            )
    except KeyboardInterrupt:
        sender.send((report, INTERRUPTED))
        return
    for name, replay in replays.items():
        problem = result.problem_of(name)
        right, wrong = (seed,) * (name in result.right and not problem), (seed,) * bool(problem)
        report.histories.append(History(name, right, wrong, problem.message if problem else "", replay))
    sender.send((report, INTERRUPTED if result.shouldStop else result.exit_code))


def _crash(selection: Selection, seed: int, code: int | None) -> Report:
    name, message = WHOLE_RUN, f"the process died with exit code {code}"
    history = History(name, (), (seed,), message, selection.command(seed))
    return Report(seeds=[seed], problems={name: Problem(name, message, "")}, histories=[history])
