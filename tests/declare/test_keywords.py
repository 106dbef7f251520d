"""Keywords that mean the same in several of ``OpTest``'s checks."""

import numpy as np

from optest.core.dtypes import as_dtype
from tests.support.cases import Case, square, uniform, verdict
from tests.support.markers import needs


class TestKeywords(Case):
    def test_precision_on_a_place(self):
        def rounded(x):
            return x.astype(as_dtype("bfloat16")).astype(x.dtype) if x.dtype == np.float32 else x

        self.use(lambda x: rounded(x * x), lambda dout, out, x: rounded(2 * x * dout))
        self.inputs, self.reference = {"X": uniform(9, 11, dtype="float32")}, square
        for check in (
            lambda **options: self.check_output_with_place("cpu", **options),
            lambda **options: self.check_inplace_output_with_place("cpu", **options),
            lambda **options: self.check_grad_with_place("cpu", "X", "Out", **options),
        ):
            self.assertEqual(check(precision="bfloat16").status, "passed")
            self.assertNotEqual(verdict(check)[0], "passed")

    @needs("torch")
    def test_ties_at_second_order(self):
        op = self.use(lambda x: x.max() ** 2)
        op.implementation("shared", framework="torch")(lambda x: x.amax() ** 2)

        @op.implementation("each", framework="torch")
        def each_gets_all(x):
            return (x.detach().max() + ((x - x.detach()) * (x == x.max())).sum()) ** 2

        self.inputs = {"X": np.array([1.0, 2.0, 2.0, 0.5])}
        with self.assertRaisesRegex(ValueError, "value of ties"):
            self.check_double_grad(ties="all")
        with self.fails("tie"):
            self.check_double_grad(implementations=["each"], ties="strict")
        self.assertEqual(self.check_double_grad(implementations=["shared"], ties="strict").status, "passed")
