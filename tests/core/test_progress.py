"""Work that costs calls per element is limited, and shows its progress on a terminal."""

import contextlib
import io
import os
import re
from unittest import mock

import numpy as np

from optest import create_op, get_numeric_gradient
from optest.core import progress
from tests.support.cases import Case, square_grad, uniform


class Terminal(io.StringIO):
    def isatty(self):
        return True


class TestCost(Case):
    def setUp(self):
        self.forward = mock.Mock(side_effect=np.square, spec=[])
        self.use(lambda x: self.forward(x), square_grad())
        self.inputs = {"X": uniform(20)}

    def checks(self):
        yield lambda: self.check_grad("X", "Out", exhaustive=True)
        yield lambda: get_numeric_gradient(create_op(self.op_type), self.inputs, "Out", "X")

    def test_too_much_is_refused_at_once(self):
        self.inputs = {"X": uniform(100_000)}
        for check in self.checks():
            with self.assertRaisesRegex(
                ValueError, r"would take about [\d,]+ kernel calls.*OPTEST_MAX_CALLS"
            ):
                check()
        self.assertEqual(self.forward.call_count, 2)

    def test_the_limit_that_it_suggests_is_enough(self):
        for check in self.checks():
            os.environ["OPTEST_MAX_CALLS"] = "10"
            with self.assertRaises(ValueError) as caught:
                check()
            os.environ["OPTEST_MAX_CALLS"] = re.search(r"OPTEST_MAX_CALLS=(\d+)", str(caught.exception))[1]
            check()

    def test_the_default_check_has_no_limit(self):
        os.environ["OPTEST_MAX_CALLS"] = "1"
        self.assertLess(self.check_grad("X", "Out").calls, 100)

    def test_a_bad_limit(self):
        for text in ("many", "nan", "-1"):
            os.environ["OPTEST_MAX_CALLS"] = text
            with self.assertRaisesRegex(ValueError, "OPTEST_MAX_CALLS must be"):
                self.check_grad("X", "Out", exhaustive=True)

    def shown(self, check, stream, after):
        with contextlib.redirect_stderr(stream), mock.patch.object(progress, "QUIET_SECONDS", after):
            check()
        return stream.getvalue()

    def test_progress_shows_on_a_terminal_and_is_wiped(self):
        for check in self.checks():
            self.assertRegex(self.shown(check, Terminal(), 0), r"1 of 20 elements, .* left.*\r\x1b\[K$")

    def test_otherwise_it_is_silent(self):
        for check in self.checks():
            self.assertEqual(self.shown(check, io.StringIO(), 0) + self.shown(check, Terminal(), np.inf), "")
