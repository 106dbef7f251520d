"""A run's report for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optest.report.table import UNCOLLECTED, History, Report, aligned, cell_text, counts_text, seeds_text

# The terminal gets this many lines of a list that may be long. The page has more.
MOST_LINES = 10


def report_text(report: Report, *, brief: bool = False) -> str:
    """``brief`` only counts the tests that were always right."""
    blocks = [
        _table(report),
        _reasons("Not run", report.not_run()),
        _reasons("No gradient check", sorted(report.no_gradient.items())),
    ]
    if report.histories:
        blocks.append(f"Under {seeds_text(report.seeds)}:")
    for kind, histories in report.sorted_histories().items():
        listed = [] if brief and kind == "always right" else histories
        blocks.append("\n".join([f"{kind}: {len(histories):,}", *(x for h in listed for x in _history(h))]))
    blocks += [
        _shortened(UNCOLLECTED, [f"{file}: {what}" for file, what in report.uncollected.items()]),
        _shortened("Tests that did not run", report.unreached),
        report.stopped and f"The run was {report.stopped}.",
    ]
    return "\n\n".join(filter(None, blocks))


def _shortened(title: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - MOST_LINES:,} more"] * (len(lines) > MOST_LINES)
    return "\n  ".join([f"{title}:", *lines[:MOST_LINES], *more]) if lines else ""


def _table(report: Report) -> str:
    if not report.checks:
        return "No op was checked." if report.tests else ""
    dtypes = report.dtypes()
    rows = [
        [*names, *(cell_text(cells[dtype]) if dtype in cells else "-" for dtype in dtypes)]
        for names, cells in report.rows().items()
    ]
    return f"{aligned([['op', 'implementation', *dtypes], *rows])}\n\nChecks: {counts_text(report.totals())}"


def _reasons(title: str, reasons: Sequence[tuple[str, str]]) -> str:
    return "\n".join([f"{title}:", *(f"  {name}: {reason}" for name, reason in reasons)]) if reasons else ""


def _history(history: History) -> Iterator[str]:
    yield f"  {history.test}"
    if history.is_flaky:
        yield f"    wrong for these seeds: {', '.join(map(str, history.wrong))}"
    if history.missed:
        yield f"    not run under these seeds: {', '.join(map(str, history.missed))}"
    if history.message:
        yield f"    {history.message.splitlines()[0]}"
    yield f"    {history.replay}"
