"""unittest's own list of failures and last lines, for tests that ran in other processes."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Callable
from typing import Any

from optest.recording.ledger import Ledger


class _Title(str):
    """As much of a test as unittest needs to print its failure."""

    def shortDescription(self) -> None:
        return None


def summarised(run: Callable[[], None], ledger: Ledger, **options: Any) -> None:
    """``run`` fills the ledger. ``options`` are ``TextTestRunner``'s."""

    def suite(result: Any) -> None:
        run()
        result.testsRun, result.collectedDurations = ledger.report.tests, ledger.durations
        for outcome in ledger.outcomes:
            title, text = _Title(outcome.title), outcome.problem.traceback if outcome.problem else ""
            if outcome.kind != "passed":
                getattr(result, outcome.kind).append(
                    title if outcome.kind == "unexpectedSuccesses" else (title, text)
                )

    unittest.TextTestRunner(sys.stderr, **options).run(suite)  # type: ignore[arg-type]
