import unittest

import numpy as np
from parameterized import parameterized

from optest.core.budget import OutOfCalls
from optest.core.dtypes import FLOAT16, FLOAT32, FLOAT64
from optest.core.errors import ContractError
from optest.core.kernel import Kernel, Sample
from optest.core.precision import FP32, FP64
from optest.core.runner import Runner

INPUTS = {"X": np.ones(3, FLOAT16), "Label": np.ones(3, FLOAT16), "Index": np.arange(3)}


def runner_of(forward=dict, backward=None, **traits):
    sample = Sample("op", INPUTS, FLOAT16, 0, exact=frozenset(["Label"]))
    return Runner(Kernel("numpy", forward, backward, **traits), sample)


def refusing_float64(inputs):
    assert inputs["X"].dtype != FLOAT64
    return inputs


class TestRunner(unittest.TestCase):
    def test_each_call_draws_the_same_numbers_and_the_state_comes_back(self):
        before = np.random.get_state()
        with runner_of(lambda inputs: {"Out": np.random.rand(3)}) as runner:
            first, second = (runner.outputs(INPUTS)["Out"] for _ in range(2))
        np.testing.assert_array_equal(first, second)
        np.testing.assert_equal(np.random.get_state(), before)
        self.assertEqual(runner.budget.spent, 2)

    @parameterized.expand(
        [
            ("any", runner_of(), [FP64, FP32]),
            ("declared", runner_of(dtypes=(FLOAT16, FLOAT32)), [FP32]),
            ("refused", runner_of(refusing_float64), [FP32]),
            ("none", runner_of(dtypes=(FLOAT16,)), []),
        ]
    )
    def test_wider_runs_come_widest_first(self, _, runner, due):
        self.assertEqual([precision for precision, _ in runner.wider(runner.outputs)], due)
        self.assertEqual(runner.ran, [FLOAT16, *(precision.dtype for precision in due)])

    def test_an_exact_input_is_widened_only_if_it_is_checked(self):
        for checked, label in (((), FLOAT16), (("Label",), FLOAT64)):
            widened = runner_of().widened(INPUTS, FP64, checked)
            self.assertEqual([a.dtype for a in widened.values()], [FLOAT64, label, INPUTS["Index"].dtype])

    def test_a_later_budget_ends_the_calls(self):
        runner = runner_of()
        with runner.resumed(1):
            self.assertIsNotNone(runner.attempt(INPUTS))
            self.assertRaises(OutOfCalls, runner.attempt, INPUTS)

    @parameterized.expand([(None, "returned None"), (np.ones(2), "has shape"), ([1, 1, 1], "is a list")])
    def test_a_gradient_is_vetted(self, gradient, message):
        with self.assertRaisesRegex(ContractError, message):
            runner_of(backward=lambda *_: {"X": gradient}).backward({}, {}, INPUTS, ("X",))

    def test_a_kernels_error_keeps_its_type_and_names_the_call(self):
        with self.assertRaisesRegex(AssertionError, r"forward of 'op' \(numpy\), called with X float64\[3\]"):
            runner_of(refusing_float64).forward({"X": np.ones(3)})
