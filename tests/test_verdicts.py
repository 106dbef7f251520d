"""Every kernel of the zoo gets its known verdict, in every dtype."""

import unittest

from parameterized import parameterized

from tests.zoo import SPECIMENS, trials

TRIALS = [(f"{trial.name}_{trial.dtype}", trial) for trial in trials(SPECIMENS)]
# Forward rounds to 16 bits in a float32 test: right, but not shown sharply.
WEAK = {"half_inside_plain_float32"}


class TestVerdicts(unittest.TestCase):
    @parameterized.expand([(name, trial) for name, trial in TRIALS if not trial.is_wrong])
    def test_right(self, name, trial):
        self.assertEqual(trial.verdict(), "weak" if name in WEAK else "passed")

    @parameterized.expand([(name, trial) for name, trial in TRIALS if trial.is_wrong])
    def test_wrong(self, _, trial):
        self.assertEqual(trial.verdict(), "failed")
