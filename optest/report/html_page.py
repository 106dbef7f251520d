"""A run's report as one self-contained page, from a template that escapes all that it is handed."""

from __future__ import annotations

import re
from base64 import b64encode
from html import escape

from optest.report import html_bars, html_layout, table
from optest.report.html_heat_map import HeatMap, picture
from optest.report.html_text import printable
from optest.report.table import Report
from optest.report.table_text import report_text

# The browser itself then refuses scripts and anything from outside the file.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# How every version's pages begin, and within how many bytes.
_HEAD = re.compile(
    rb"<!DOCTYPE html>\s*<html[^>]*>\s*<head>\s*(<meta [^>]*>\s*)+<title>optest: (no |\d|stopped)"
)
HEAD_BYTES = 1024

_PLAIN_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>optest: {verdict}</title>
</head>
<body>
<h1>optest: {verdict}</h1>
<p>The full page needs Jinja2, from optest's <code>report</code> extra.</p>
<pre>{text}</pre>
</body>
</html>
"""


def is_page(head: bytes) -> bool:
    return bool(_HEAD.match(head))


def page(report: Report) -> str:
    """Without Jinja2, it has only the terminal's text and the failures' messages."""
    try:
        import jinja2
    except ImportError:
        return _plain_page(report)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("optest.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalized,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(table=table, bars=html_bars, limits=html_layout, png=_png)
    environment.filters.update(number="{:,}".format, counted=_counted)
    template = environment.get_template("page.html")
    layout = html_layout.layout_of(report)
    return str(template.render(report=report, layout=layout, verdict=_verdict(report), policy=POLICY))


def _plain_page(report: Report) -> str:
    failures = [f"{problem.test}\n{problem.message}" for problem in report.problems.values()]
    text = "\n\n".join(map(printable, [*report_text(report).split("\n\n"), *failures]))
    return _PLAIN_PAGE.format(policy=POLICY, verdict=_verdict(report), text=escape(text))


def _finalized(value: object) -> object:
    """Every value passes here before it is escaped. A macro's markup is made of values that have."""
    return value if hasattr(type(value), "__html__") else printable(str(value))


def _verdict(report: Report) -> str:
    if report.problems:
        return _counted(len(report.problems), "failure")
    if report.stopped:
        return "stopped"
    return "no failure" if report.tests else "no test ran"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _png(heat: HeatMap) -> str:
    """In base64. Empty without matplotlib."""
    return b64encode(picture(heat) or b"").decode()
