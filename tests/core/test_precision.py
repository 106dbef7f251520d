"""The table of precisions, and the bookkeeping of allowances."""

import unittest

import ml_dtypes
import numpy as np
from parameterized import parameterized

from optest.core.allowances import Allowances
from optest.core.dtypes import COMPLEXES, FLOATS
from optest.core.precision import BF16, FP16, FP32, FP64, narrowest, precision_of


class TestTable(unittest.TestCase):
    @parameterized.expand([(dtype.name, dtype) for dtype in FLOATS + COMPLEXES])
    def test_a_row_describes_its_dtype(self, _, dtype):
        row, known = precision_of(dtype), ml_dtypes.finfo(dtype)
        self.assertEqual((row.eps, row.largest), (float(known.eps), float(known.max)))
        self.assertIn(row.underflow, (float(known.tiny), float(known.smallest_subnormal)))

    def test_the_narrowest_ignores_integers(self):
        self.assertEqual(sorted([FP16, FP64, BF16, FP32]), [FP64, FP32, FP16, BF16])
        self.assertIs(narrowest({"X": np.ones(1), "Index": np.ones(1, "int8")}), FP64)
        self.assertIs(narrowest({"X": np.ones(1)}, {"Out": np.ones(1, "complex64")}), FP32)

    def test_a_dtype_without_a_row_gets_no_limits(self):
        self.assertRaises(KeyError, precision_of, np.dtype(ml_dtypes.float4_e2m1fn))


class TestAllowances(unittest.TestCase):
    @parameterized.expand(
        [
            (-1, True, ()),
            (2, True, ("conditioning",)),
            (3.5, True, ("conditioning", "cancellation")),
            (5, False, ()),
            (np.nan, False, ()),
        ]
    )
    def test_only_the_terms_that_a_pass_needed_are_named(self, excess, covered, used):
        allowances = Allowances()
        self.assertEqual(allowances.cover(excess, {"cancellation": 1, "conditioning": 3}), covered)
        self.assertEqual(allowances.used, used)
