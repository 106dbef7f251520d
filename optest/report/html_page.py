"""A run's report as one self-contained page. All that comes from tests passes through ``escape``."""

from __future__ import annotations

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from optest.report.html_heat_map import HeatMap, picture
from optest.report.html_style import STYLE
from optest.report.table import (
    STATUSES,
    UNCOLLECTED,
    History,
    HistoryKind,
    Problem,
    Report,
    Shown,
    cell_text,
    counts_text,
    seeds_text,
    worst,
)

# The browser itself then refuses scripts and anything from outside the file.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# How every version's pages begin, and within how many bytes.
_HEAD = re.compile(
    rb"<!DOCTYPE html>\s*<html[^>]*>\s*<head>\s*(<meta [^>]*>\s*)+<title>optest: (no |\d|stopped)"
)
HEAD_BYTES = 1024


def is_page(head: bytes) -> bool:
    return bool(_HEAD.match(head))


def page(report: Report) -> str:
    body = [
        _header(report),
        _section("Stopped", _list([f"The run was {escape(report.stopped)}."] * bool(report.stopped))),
        _section("Checks", [_table(report)] if report.checks else []),
        _section("Seeds", [_histories(*group) for group in report.sorted_histories().items()]),
        _section("Failures", [_problem(problem) for problem in report.problems.values()]),
        _section("Weak checks", _list(escape(text) for text in report.weaknesses)),
        _section("Not run", _reasons(report.not_run())),
        _section("No gradient check", _reasons(sorted(report.no_gradient.items()))),
        _section("Tests that did not run", _list(f"<b>{escape(name)}</b>" for name in report.unreached)),
        _section(UNCOLLECTED, _reasons(report.uncollected.items())),
    ]
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>optest: {_verdict(report)}</title>",
        f"<style>{STYLE}</style>",
    ]
    lines = ["<!DOCTYPE html>", '<html lang="en">', "<head>", *head, "</head>", "<body>", *body, "</body>"]
    return "\n".join(filter(None, [*lines, "</html>\n"]))


def _verdict(report: Report) -> str:
    if count := len(report.problems):
        return f"{count:,} failure{'s' * (count != 1)}"
    if report.stopped:
        return "stopped"
    return "no failure" if report.tests else "no test ran"


def _header(report: Report) -> str:
    facts = [f"{report.tests:,} test{'s' * (report.tests != 1)}"]
    facts += [seeds_text(report.seeds)] if report.seeds else []
    totals = report.totals()
    chips = "".join(_chip(status, f"{totals[status]:,} {status}") for status in STATUSES if totals[status])
    checks = f'<p class="totals">Checks: {chips}</p>' if chips else ""
    return f"<header><div><h1>optest: {_verdict(report)}</h1><p>{', '.join(facts)}</p></div>{checks}</header>"


def _section(title: str, parts: Sequence[str]) -> str:
    return "\n".join([f"<section><h2>{title}</h2>", *parts, "</section>"]) if parts else ""


def _chip(status: Shown, text: str, hint: str = "") -> str:
    title = f' title="{escape(hint)}"' if hint else ""
    return f'<span class="chip {status.replace(" ", "-")}"{title}>{escape(text)}</span>'


def _table(report: Report) -> str:
    dtypes = report.dtypes()
    head = "".join(f'<th scope="col">{escape(name)}</th>' for name in ("op", "implementation", *dtypes))
    rows = [
        f'<tr><th scope="row">{escape(op)}</th><td>{escape(implementation)}</td>'
        f"{''.join(_cell(cells.get(dtype)) for dtype in dtypes)}</tr>\n"
        for (op, implementation), cells in report.rows().items()
    ]
    table = f"<table><thead><tr>{head}</tr></thead>\n<tbody>{''.join(rows)}</tbody></table>"
    return f'<div class="card">{table}</div>'


def _cell(cell: Counter[Shown] | None) -> str:
    return f"<td>{_chip(worst(cell), cell_text(cell), counts_text(cell))}</td>" if cell else "<td></td>"


def _problem(problem: Problem) -> str:
    details = f"<details><summary>Traceback</summary><pre>{escape(problem.traceback)}</pre></details>"
    return (
        f'<article class="card"><h3>{escape(problem.test)}</h3><div class="sides">'
        f"<div><pre>{escape(problem.message)}</pre>{details if problem.traceback else ''}</div>"
        f"{''.join(map(_figure, problem.maps))}</div></article>"
    )


def _figure(heat: HeatMap) -> str:
    png = picture(heat)
    if png is None:
        return "<figure><figcaption>A heat map needs matplotlib, from optest[report].</figcaption></figure>"
    image = f'<img alt="{escape(heat.title)}" src="data:image/png;base64,{b64encode(png).decode()}">'
    return f"<figure>{image}<figcaption>{escape(heat.caption)}</figcaption></figure>"


def _histories(kind: HistoryKind, histories: Sequence[History]) -> str:
    def item(history: History) -> str:
        seeds = f": wrong for these seeds: {', '.join(map(str, history.wrong))}" if history.is_flaky else ""
        return f"<b>{escape(history.test)}</b>{seeds}<pre>{escape(history.replay)}</pre>"

    shown = " open" if any(history.wrong for history in histories) else ""
    listing = "".join(_list(map(item, histories)))
    return f"<details{shown}><summary>{kind}: {len(histories):,}</summary>{listing}</details>"


def _reasons(reasons: Iterable[tuple[str, str]]) -> list[str]:
    return _list(f"<b>{escape(name)}</b>: {escape(reason)}" for name, reason in reasons)


def _list(items: Iterable[str]) -> list[str]:
    listed = "".join(f"<li>{item}</li>\n" for item in items)
    return [f'<ul class="card">{listed}</ul>'] if listed else []
