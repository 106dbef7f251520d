"""Runs the selection once, whatever its tests do: when one ends its worker, another takes up the rest."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace

from optest.cli.interrupts import Interrupts
from optest.cli.processes import run_worker
from optest.cli.worker import Job
from optest.recording.events import Ended
from optest.recording.exits import CTRL_C
from optest.recording.ledger import Ledger


def supervise(job: Job, ledger: Ledger, interrupts: Interrupts) -> None:
    while _goes_on(job, ledger, interrupts):
        only = None if ledger.listed is None else frozenset(ledger.waiting)
        maps = min(job.maps, ledger.report.room_for_maps)
        job = replace(job, only=only, broken=frozenset(ledger.broken), maps=maps)
    ledger.report.unreached += [name for name, _ in ledger.waiting]


def _goes_on(job: Job, ledger: Ledger, interrupts: Interrupts) -> bool:
    """Run one worker. Gives whether another is needed, and would get further."""
    ledger.ended = None
    left = run_worker(job, ledger.take, interrupts)
    ended = ledger.ended or Ended(str(left), f"{left.stack}{left}\n")
    if interrupts.pending or ended.interrupted or left.code == -signal.SIGINT:
        number = signal.Signals(interrupts.pending[-1][0] if interrupts.pending else signal.SIGINT)
        cause = CTRL_C if number == signal.SIGINT else f"stopped by {number.name}"
        ledger.interrupt(number, cause, f"{ended.traceback if ledger.ended else left.stack}{cause}\n")
        return False
    if not ended.message:
        ledger.close()
        if left.code:
            message = f"after the last test, {left}"
            ledger.blame(message, f"{left.stack}{message}\n")
        return False
    ledger.blame(ended.message, ended.traceback)
    if job.verbosity and not job.hunting:
        print("E" if job.verbosity == 1 else "ERROR\n", end="", file=sys.stderr, flush=True)
    if job.failfast:
        return False
    if ledger.broken != job.broken:
        return True
    return 0 < len(ledger.waiting) < len((ledger.listed or ()) if job.only is None else job.only)
