"""A sweep hands on each of its cases, in rows that show a fault's pattern."""

import contextlib
import os
import pickle
import re
from collections import Counter
from unittest import mock

import numpy as np

from optest import CheckError, sweep
from optest.report import journal
from optest.report.details import detail_of
from tests.sweeping.helpers import ONLY_SIZES, Swept, matrix, row_sum, tiled_row_sum


def statuses(result):
    return Counter(cell.status for row in result.grid for cell in row.cells)


def cells(result, varied):
    return [cell for row in result.grid if row.varied == varied for cell in row.cells]


def listed(lines):
    """The cases that a result's lines count."""
    return sum(int(match[1]) for line in lines if (match := re.match(r"(\d+) cases? ", line)))


def narrow_row_sum(x):
    if x.shape[-1] > 100:
        raise ValueError("too wide")
    return row_sum(x)


class TestGrid(Swept):
    def results(self, check, *arguments, **options):
        """One for each implementation, also if the check fails."""
        entries = []
        with journal.listening(entries.append), contextlib.suppress(CheckError):
            check(*arguments, **options)
        for result in (results := [entry.result for entry in entries]):
            counts = statuses(result)
            self.assertEqual(counts["passed"] + counts["failed"], result.cases)
            self.assertEqual(counts["refused"], listed(result.refusals))
            self.assertEqual(counts["left out"], listed(result.left_out))
            words = [cell.words for row in result.grid for cell in row.cells]
            self.assertEqual(len(words), len(set(words)))
        return results

    def test_the_row_of_the_size_at_fault_has_the_pattern(self):
        (result,) = self.results(sweep, tiled_row_sum, row_sum, matrix, **ONLY_SIZES)
        judged = [cell for cell in cells(result, "width") if cell.status != "left out"]
        widths = [int(cell.label) for cell in judged]
        self.assertEqual(widths, sorted(widths))
        self.assertLessEqual({1, 15, 16, 17, 48}, set(widths))
        self.assertEqual([cell.status for cell in judged], ["failed" if n % 16 else "passed" for n in widths])
        self.assertNotIn("failed", {cell.status for cell in cells(result, "rows")})

    def test_the_cases_of_the_shrinking_count(self):
        kernel = lambda x: row_sum(x) + np.float32(x.shape[-1] > 100)
        (result,) = self.results(sweep, kernel, row_sum, matrix, **ONLY_SIZES)
        row = {cell.words: cell for cell in cells(result, "width")}
        self.assertEqual(row["rows=1, width=100"].status, "passed")
        self.assertEqual(row["rows=1, width=101"], ("101", "rows=1, width=101", "failed", "out is wrong"))

    def test_refused_and_left_out_cases_have_their_reasons(self):
        (result,) = self.results(self.quietly, narrow_row_sum, row_sum, matrix, **ONLY_SIZES)
        counts = statuses(result)
        warning = f"refused {counts['refused']} of {counts['refused'] + counts['passed']} cases"
        self.assertIn(warning, " ".join(result.weaknesses))
        self.assertEqual(
            {(cell.status, cell.reason) for cell in cells(result, "width") if int(cell.label) > 100},
            {("refused", "ValueError: too wide"), ("left out", "a case over max_elements")},
        )

    def test_each_kind_of_variation_has_its_rows(self):
        def scaled(x, gain=1, flip=False):
            return (x * np.float32(gain))[..., :: -1 if flip else 1]

        kernel = lambda x, gain=1, flip=False: scaled(x, 1 if flip else gain, flip)
        attrs = {"gain": [1, 2], "flip": [False, True]}
        (result,) = self.results(sweep, kernel, scaled, matrix, attrs=attrs, skip=["sizes"])
        self.assertEqual(
            [(row.varied, row.setting) for row in result.grid if row.varied != "ordinary case"],
            [
                *[(varied, "") for varied in ("gain=2", "flip=True", "several attrs", "rank", "values")],
                ("values", "gain=2"),
                ("values", "flip=True"),
                ("after a larger call", ""),
            ],
        )
        failed = [(r.varied, c.label) for r in result.grid for c in r.cells if c.status == "failed"]
        self.assertEqual(failed, [("several attrs", "gain=2, flip=True")])

    def test_a_replay_has_the_ordinary_case_and_its_own(self):
        token = re.search("OPTEST_CASE='(.*)'", self.failure(tiled_row_sum, row_sum, matrix, **ONLY_SIZES))[1]
        with mock.patch.dict(os.environ, OPTEST_CASE=token):
            (result,) = self.results(sweep, tiled_row_sum, row_sum, matrix, **ONLY_SIZES)
        self.assertEqual(
            [(cell.words, cell.status) for row in result.grid for cell in row.cells],
            [("rows=4, width=32", "passed"), ("rows=1, width=1", "failed")],
        )

    def test_each_implementation_has_its_own(self):
        self.use(row_sum).implementation("tiled")(tiled_row_sum)
        self.inputs, self.reference = {"X": matrix()[0]}, row_sum
        own, tiled = self.results(self.check_sweep, max_cases=20, **ONLY_SIZES)
        self.assertEqual((statuses(own)["failed"], statuses(tiled)["failed"] > 0), (0, True))
        self.assertEqual(pickle.loads(pickle.dumps(detail_of(tiled))).grid, tiled.grid)

    def test_edges_vary_values_alone(self):
        self.use_square()
        (result,) = self.results(self.check_edges)
        self.assertEqual([row.varied for row in result.grid], ["ordinary case", "values"])
        self.assertIn("ties in X", [cell.label for cell in cells(result, "values")])
