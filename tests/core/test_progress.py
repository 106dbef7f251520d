"""Work that costs calls per element is limited, and any long check shows its progress on a terminal."""

import contextlib
import io
import itertools
import os
import re
from functools import partial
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

    def test_the_limit_is_not_for_each_element_of_a_default_check(self):
        os.environ["OPTEST_MAX_CALLS"] = "50"
        self.assertEqual(self.check_grad("X", "Out").status, "passed")

    def test_a_bad_limit(self):
        for text, check in itertools.product(("many", "nan", "-1"), self.checks()):
            os.environ["OPTEST_MAX_CALLS"] = text
            with self.assertRaisesRegex(ValueError, "OPTEST_MAX_CALLS must be"):
                check()


class TestLine(Case):
    """Each call of the kernel takes ``self.seconds`` on a fake clock."""

    def setUp(self):
        self.now, self.seconds, self.factor, self.terminal = 0.0, 1.0, 2.0, Terminal()
        self.use(self.forward, lambda dout, out, x: square_grad(self.factor)(dout, out, x))
        self.inputs = {"X": uniform(20, dtype="float32")}

    def forward(self, x):
        self.now += self.seconds
        return x * x

    def shown(self, check, *args, **kwargs):
        """Each state of the line."""
        with (
            contextlib.redirect_stderr(self.terminal),
            mock.patch.object(progress, "monotonic", lambda: self.now),
        ):
            check(*args, **kwargs)
        return re.findall(r"\r([^\r]*)\x1b\[K", self.terminal.getvalue())

    def test_it_names_the_op_the_calls_the_time_and_the_step(self):
        first, *others, last = self.shown(self.check_grad)
        self.assertEqual(first, f"{self.op_type}: 2 calls in 2 s; the contract")
        steps = dict.fromkeys(line.partition("; ")[2] for line in others)
        self.assertEqual(list(steps), ["the formula of X", "the precision in float32"])
        self.assertEqual(last, "")

    def test_it_leaves_a_row_that_is_in_use_and_fits_its_own(self):
        with mock.patch.object(progress, "COLUMNS", 20):
            self.assertEqual(max(map(len, self.shown(self.check_grad))), 19)
        self.assertRegex(self.terminal.getvalue(), r"^ {20}\r\S[^\n]*$")

    def test_a_quick_check_shows_nothing(self):
        self.seconds = 0.01
        self.shown(self.check_grad)
        self.assertEqual(self.terminal.getvalue(), "")

    def test_only_on_a_terminal(self):
        self.terminal = io.StringIO()
        self.shown(self.check_grad)
        self.assertEqual(self.terminal.getvalue(), "")

    def test_it_is_not_drawn_for_each_call(self):
        self.seconds = 0.05
        self.assertLess(
            len(self.shown(self.check_grad, exhaustive=True)), self.now / progress.REFRESH_SECONDS
        )

    def test_elements_are_counted(self):
        op = create_op(self.op_type)
        for check in (
            partial(self.check_grad, exhaustive=True),
            partial(get_numeric_gradient, op, self.inputs, "Out", "X"),
        ):
            self.terminal = Terminal()
            self.assertRegex("\n".join(self.shown(check)), r"calls in .*; 7 of 20 elements, \d+ s left")

    def test_a_sweep_has_one_line(self):
        lines = self.shown(self.check_edges)
        self.assertRegex("\n".join(lines), r"\d calls in .*; 2 of \d+ cases, .* left; the formula")
        self.assertEqual(lines.index(""), len(lines) - 1)

    def test_the_diagnosis_shows_and_is_erased(self):
        self.factor = 3.0
        with self.fails():
            self.shown(self.check_grad)
        self.assertRegex(self.terminal.getvalue(), r"; the search for a cause.*\r\x1b\[K$")

    def test_it_is_erased_on_an_interrupt(self):
        def forward(x):
            if self.now > 4:
                raise KeyboardInterrupt
            return self.forward(x)

        self.use(forward, square_grad())
        self.assertRaises(KeyboardInterrupt, self.shown, self.check_grad)
        self.assertRegex(self.terminal.getvalue(), r"calls in.*\r\x1b\[K$")

    def test_it_is_erased_before_a_warning(self):
        with mock.patch("warnings.warn", lambda *args, **kwargs: self.terminal.write("warned")):
            self.shown(self.check_grad, max_calls=8)
        self.assertTrue(self.terminal.getvalue().endswith("\r\x1b[Kwarned"))
