"""Every kernel of the zoo gets its known verdict, in every dtype."""

import unittest

from parameterized import parameterized

from tests.support.markers import RUNS_SLOW
from tests.zoo import SPECIMENS, trials

# `make test` tries each kernel in the first of its dtypes only, and none with more elements than this.
LARGE = 10_000
FIRST = {trial.name: trial.dtype for trial in reversed(list(trials(SPECIMENS)))}
TRIALS = [(f"{trial.name}_{trial.dtype}", trial) for trial in trials(SPECIMENS)]
# Forward rounds to 16 bits, even in its widest run: right, but only coarsely checked.
COARSE = ("half_inside", "only_float16", "only_bfloat16", "stored_statistic", "bfloat16_norm")
WEAK = {name for name, _ in TRIALS if name.startswith(COARSE)}
# One float32 output, whose many kinks keep the steps short.
WEAK |= {name for name, _ in TRIALS if name.startswith("single_network")}
# The gradient is zero, so a wrong factor would pass.
WEAK |= {name for name, _ in TRIALS if name.startswith("at_a_minimum")}
# The gradient has all but vanished in 1 - p, and a doubled one passes too.
WEAK |= {name for name, _ in TRIALS if name.startswith("sure_entropy")}


class TestVerdicts(unittest.TestCase):
    @parameterized.expand([(name, trial) for name, trial in TRIALS if not trial.is_wrong])
    def test_right(self, name, trial):
        self.assert_verdict(trial, "weak" if name in WEAK else "passed")

    @parameterized.expand([(name, trial) for name, trial in TRIALS if trial.is_wrong])
    def test_wrong(self, _, trial):
        self.assert_verdict(trial, "failed")

    def assert_verdict(self, trial, due):
        if not RUNS_SLOW and (
            trial.dtype != FIRST[trial.name] or sum(x.size for x in trial.inputs(0)) > LARGE
        ):
            self.skipTest("slow")
        self.assertEqual(trial.verdict(), due)
