"""The page shows errors and cases, keeps a test's text as text, and stays bounded."""

import re
import sys
import unittest
from collections import Counter
from html.parser import HTMLParser
from math import inf, nan
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import CheckError, compare, sweep
from optest.core.result import GridCell, GridRow, TensorError
from optest.report import html_layout, journal
from optest.report.details import Detail, ErrorRow, detail_of
from optest.report.html_heat_map import heat_map, pooled
from optest.report.html_page import HEAD_BYTES, POLICY, is_page, page
from optest.report.html_text import MOST_CHARACTERS, printable
from optest.report.table import Check, History, Problem, Report
from tests.sweeping.helpers import ONLY_SIZES, matrix, row_sum, tiled_row_sum

HOSTILE = "\x1b[1;35m<script>\"' onload=x {{ 7*7 }}{0}&amp;</pre>\x1b[0m\x00\x9b2K\u202e\udc80"
AS_TEXT = "<script>\"' onload=x {{ 7*7 }}{0}&amp;</pre>\\udc80"


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.html, self.elements, self.data = page(report), [], []
        self.feed(self.html)
        self.text = " ".join(" ".join(self.data).split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.data.append(data)

    def values(self, attribute, of=""):
        """Those of the elements whose class begins with ``of``."""
        return [
            a[attribute] for _, a in self.elements if attribute in a and a.get("class", "").startswith(of)
        ]


def without_jinja():
    return mock.patch.dict(sys.modules, jinja2=None)


def report_of(check, *arguments, **options):
    """Of a run whose one test makes this check."""
    report, entries = Report(tests=1), []
    try:
        with journal.listening(entries.append):
            check(*arguments, **options)
    except CheckError as error:
        report.problems["test"] = Problem("test", str(error), "")
    report.details["test"] = [detail_of(entry.result) for entry in entries]
    return report, entries[-1].result


def detail(error=1e-3, status="passed", title="op [float32]", figures=None):
    row = ErrorRow("out", figures or TensorError(error, 1e-7, 1e-6), status == "failed")
    return Detail("reference", title, status, (row,), "out is wrong" * (status == "failed"))


def failing(*tests, message="op [float32]: out is wrong"):
    return {test: Problem(test, message, "") for test in tests}


def grid_of(**counts):
    cells = (GridCell(str(n), f"{status} {n}", status) for status in counts for n in range(counts[status]))
    return Detail("sweep", "op [float32]", "passed", grid=(GridRow("n", "", tuple(cells)),))


class TestErrors(unittest.TestCase):
    x = np.linspace(1, 2, 64, dtype="float32")

    def test_a_pass_has_each_figure(self):
        report, result = report_of(compare, np.exp, np.exp, self.x)
        kernel, reference, resolution = (f"{figure:.1e}" for figure in result.errors["out"])
        self.assertRegex(Page(report).text, rf"out {kernel} {reference} \S+ {resolution}")
        self.assertNotIn("out wrong", Page(report).text)

    def test_a_failure_has_the_wrong_tensors(self):
        report, result = report_of(compare, lambda x: np.exp(x) * np.float32(1.01), np.exp, self.x)
        shown = Page(report)
        self.assertIn(f"out wrong 1.0e-02 {result.failure.errors.reference:.1e}", shown.text)
        self.assertNotIn("Other checks", shown.text)

    def test_a_wrong_gradient_is_named_as_one(self):
        backward = lambda dout, out, x: dout * out * np.float32(1.01)
        report, result = report_of(compare, lambda x: np.exp(x), np.exp, self.x, backward=backward)
        self.assertIn("x@GRAD wrong 1.0e-02", Page(report).text)
        self.assertIn("the gradient of x", heat_map(result, np.ones(2)).title)

    def test_a_failure_has_the_other_tensors_that_were_judged(self):
        backward = lambda dout, out, x, y, z: (2 * dout, dout, 3 * dout)
        add = lambda x, y, z: x + y + z
        report, _ = report_of(compare, add, add, (self.x, self.x + 1, self.x + 2), backward=backward)
        rows = {row.tensor: row.is_wrong for row in report.details["test"][0].errors}
        self.assertEqual(rows, {"out": False, "x@GRAD": True, "y@GRAD": False, "z@GRAD": True})

    @parameterized.expand(
        [
            ("ordinary", (1e-2, 1e-4, 1e-3), "1.0e-02 1.0e-04 100\xd7 1.0e-03", [100, 33.3, 66.7]),
            ("zeros", (0, 0, inf), "0 0 \N{INFINITY}", [0, 0, 100]),
            ("infinite", (inf, 1e-3, 1e-2), "\N{INFINITY} 1.0e-03 1.0e-02", [100, 50, 100]),
            ("nan", (nan, nan, nan), "NaN NaN NaN", [100, 100, 100]),
            ("extreme", (1e308, 5e-324, 1), "1.0e+308 4.9e-324 1.0e+00", [100, 0.3, 51.3]),
        ]
    )
    def test_figures_and_bars(self, _, figures, text, percents):
        shown = Page(Report(details={"test": [detail(figures=TensorError(*figures))]}))
        self.assertIn(f"out {text}", shown.text)
        styles = [shown.values("style", of)[0] for of in ("kernel", "reference", "limit")]
        self.assertEqual([float(style.split()[1].rstrip("%")) for style in styles], percents)


class TestGrid(unittest.TestCase):
    def test_the_cells_have_a_planted_faults_pattern(self):
        report, result = report_of(sweep, tiled_row_sum, row_sum, matrix, **ONLY_SIZES)
        shown = Page(report)
        widths = {
            status: [int(re.search(r"width=(\d+)", t)[1]) for t in shown.values("title", f"case {status}")]
            for status in ("passed", "failed")
        }
        self.assertEqual({width % 16 for width in widths["passed"]}, {0})
        self.assertTrue(all(width % 16 for width in widths["failed"]))
        self.assertEqual(sum(map(len, widths.values())), result.cases)
        self.assertRegex(shown.text, rf"{result.cases} of \d+ cases judged: {len(widths['failed'])} failed")
        self.assertRegex(shown.text, "The failed cases out is wrong .*rows=1, width=1 ")

    def test_a_refusal_can_be_read_without_hovering(self):
        row = GridRow("n", "", (GridCell("3", "n=3", "refused", "ValueError: odd"),))
        shown = Page(Report(details={"test": [Detail("sweep", "op", "weak", grid=(row,))]}))
        self.assertEqual(shown.values("title", "case"), ["n=3: refused: ValueError: odd"])
        self.assertIn("The refused cases ValueError: odd n=3", shown.text)


class TestPlaces(unittest.TestCase):
    def reported(self, problems, details):
        cards = html_layout.layout_of(Report(problems=problems, details=details)).cards
        return [[entry.detail.errors[0].figures.kernel for entry in card.reported] for card in cards]

    def test_of_many_failures_in_a_test_the_last_is_shown(self):
        details = {"test": [*(detail(n, "failed") for n in range(300)), detail()]}
        self.assertEqual(self.reported(failing("test"), details), [[299]])
        self.assertIn(
            "Left off: 292 more checks", Page(Report(problems=failing("test"), details=details)).text
        )

    def test_a_map_is_drawn_once_and_not_for_one_element(self):
        maps = tuple(pooled("out", np.array(errors)) for errors in ([1.0, 2], [1.0, 2], [2.0, 1], [3.0]))
        (card,) = html_layout.layout_of(Report(problems={"test": Problem("test", "", "", maps)})).cards
        self.assertEqual([heat.cells.tolist() for heat in card.maps], [[[1, 2]], [[2, 1]]])

    def test_each_subtest_has_its_own(self):
        details = {"test": [detail(1, "failed"), detail(2), detail(3, "failed")], "test_2": [detail(4)]}
        self.assertEqual(self.reported(failing("test (n=1, m=2)", "test [a b]"), details), [[1], [3]])

    def test_each_implementation_that_the_message_names_is_shown(self):
        details = {"test": [detail(n, "failed", f"op [float32, {name}]") for n, name in enumerate("abc")]}
        message = "op [float32, a]: out is wrong\nop [float32, c]: out is wrong"
        self.assertEqual(self.reported(failing("test", message=message), details), [[0, 2]])

    def test_a_failure_that_the_test_caught_is_not_blamed(self):
        details = {"test": [detail(1, "failed")]}
        self.assertEqual(self.reported(failing("test", message="KeyError: 1"), details), [[]])
        self.assertIn("expected failure op", Page(Report(details=details)).text)


class TestSize(unittest.TestCase):
    def test_a_large_run_says_what_is_left_off(self):
        details = {f"test_{n}": [detail()] for n in range(3000)} | {"last": [detail(status="weak")]}
        checks = Counter(Check(f"op_{n}", "float32", "numpy", "passed") for n in range(100))
        checks[Check("zeta", "float32", "numpy", "failed")] += 1
        problems = failing(*(f"wrong_{n}" for n in range(2500)))
        shown = Page(Report(checks=checks, problems=problems, details=details))
        self.assertLess(len(shown.html), 10**6)
        for text in (
            "zeta numpy failed The whole table: 101 rows",
            "2,300 more failures",
            "Left off: 300 more.",
            "3,001 checks weak op",
            "Left off: 2,701 more checks",
        ):
            self.assertIn(text, shown.text)

    def test_a_large_grid_keeps_its_failures_and_its_counts(self):
        shown = Page(Report(details={"test": [grid_of(passed=3000, failed=5)]}))
        self.assertEqual(len(shown.values("title", "case")), html_layout.MOST_CELLS)
        self.assertEqual(len(shown.values("title", "case failed")), 5)
        self.assertRegex(shown.text, "3,000 passed .* for the page's size: 2,005 cases")

    def test_many_grids_share_the_page(self):
        with mock.patch.object(html_layout, "CELLS_OF_A_PAGE", 25):
            shown = Page(Report(details={f"test_{n}": [grid_of(passed=10)] for n in range(3)}))
        self.assertEqual(len(shown.values("title", "case")), 20)
        self.assertIn("for the page's size: 10 cases", shown.text)

    def test_a_long_text_keeps_both_ends(self):
        self.assertEqual(printable(fits := "x" * MOST_CHARACTERS), fits)
        self.assertRegex(printable(f"first{fits}last"), r"^firstx+\n\[9 characters are left off\]\nx+last$")


class TestText(unittest.TestCase):
    def hostile(self):
        """A report in which each field has a number of its own, and how many there are."""
        numbers = iter(range(1000))
        text = lambda: f"{HOSTILE}#{next(numbers)}#"
        cells = tuple(GridCell(text(), text(), s, text()) for s in ("failed", "refused", "left out"))
        errors, test = (ErrorRow(text(), TensorError(1, 1, 1), True, text()),), text()
        swept = Detail("sweep", text(), "failed", errors, "", (GridRow(text(), text(), cells),), (text(),))
        report = Report(
            tests=1,
            seeds=[0, 1],
            checks=Counter([Check(text(), text(), text(), "not run", text())]),
            problems={test: Problem(test, text(), text(), (pooled(text(), np.ones(2)),))},
            details={test: [swept], text(): [swept, Detail("output", text(), "weak", errors)]},
            weaknesses={text(): None},
            no_gradient={text(): text()},
            histories=[History(text(), (0,), (1,), "", text())],
            stopped=text(),
            unreached=[text()],
            uncollected={text(): text()},
        )
        return report, next(numbers)

    def assert_harmless(self, shown):
        self.assertNotRegex(shown.html, "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\udc80]|35m|<script")
        self.assertFalse(shown.values("onload") + shown.values("href"))
        self.assertIn(POLICY, shown.values("content"))
        self.assertTrue(is_page(shown.html.encode()[:HEAD_BYTES]))

    def test_every_field_stays_text(self):
        report, fields = self.hostile()
        self.assert_harmless(shown := Page(report))
        everything = " ".join([shown.text, *shown.values("title")])
        self.assertEqual([n for n in range(fields) if f"{AS_TEXT}#{n}#" not in everything], [])

    def test_the_plain_page_has_the_table_and_the_messages(self):
        report, _ = self.hostile()
        with without_jinja():
            self.assert_harmless(shown := Page(report))
        (problem,) = report.problems.values()
        for text in ("optest: 1 failure", "report extra", "Checks: 1 not run", printable(problem.message)):
            self.assertIn(text, shown.text)
        self.assertIn(AS_TEXT, shown.text)
        self.assertNotIn("report extra", Page(report).text)

    @parameterized.expand([(Report(),), (Report(tests=1),), (Report(stopped="stopped by SIGTERM"),)])
    def test_both_kinds_of_page_are_recognised(self, report):
        with without_jinja():
            self.assert_harmless(Page(report))
        self.assert_harmless(Page(report))

    @parameterized.expand(
        [
            ("python", '  File \x1b[35m"a.py"\x1b[0m\n\x1b[1;35mError\x1b[0m', '  File "a.py"\nError'),
            ("pytest", "\x1b[94mdef\x1b[39;49;00m\x1b[38:5:9m f", "def f"),
            ("link", "\x1b]8;;file:a\x1b\\a\x1b]8;;\x07b", "ab"),
            ("reset", "a\x1b(B\x1b[m\x1bcb", "ab"),
            ("unfinished", "a\x1b]b\nc\x1b", "ab\nc"),
            ("windows", "a\r\n\tb", "a\n\tb"),
            ("no_sequence", "x[0m] \\x1b[31m \xe9\u4e2d", "x[0m] \\x1b[31m \xe9\u4e2d"),
        ]
    )
    def test_terminal_sequences_go(self, _, text, due):
        self.assertEqual(printable(text), due)
