"""Every built-in op is tested and documented."""

import unittest
from pathlib import Path

from optest import register_op
from optest.core.dtypes import FLOATS
from optest.ops import BUILTINS
from optest.report import op_table
from tests.ops import test_layers, test_movement, test_pointwise, test_reductions

TABLES = [module.TestTable for module in (test_pointwise, test_reductions, test_movement, test_layers)]
CASES = [case for table in TABLES for case in table.cases]
PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


class TestCoverage(unittest.TestCase):
    def test_every_op_is_tested_in_every_dtype_and_at_hard_inputs(self):
        missing = []
        for name, op in BUILTINS.items():
            first = next((case.name for case in CASES if case.op == name), name)
            due = [f"test_{first}_{dtype}" for dtype in op.dtypes]
            due += [f"test_edges_{first}_{dtype}" for dtype in FLOATS if op.backward_kernel]
            due.append(f"test_sweep_{first}")
            missing += [test for test in due if not any(hasattr(table, test) for table in TABLES)]
        self.assertEqual(missing, [])

    def test_case_names_are_distinct(self):
        self.assertEqual(len({case.name for case in CASES}), len(CASES))

    def test_only_ops_with_no_floating_output_lack_a_backward(self):
        without = [name for name, op in BUILTINS.items() if op.backward_kernel is None]
        self.assertCountEqual(without, ["arg_max", "equal"])

    def test_every_op_takes_all_four_floats(self):
        for op in BUILTINS.values():
            self.assertLessEqual(set(FLOATS), set(op.dtypes), op)


class TestText(unittest.TestCase):
    def test_the_page_is_current(self):
        page = PAGE.read_text("utf-8")
        self.assertTrue(page == op_table.refreshed(page), "run: python -m optest.report.op_table docs/ops.md")
        self.assertIn(f"for {len(BUILTINS)} ops", page)

    def test_a_stale_page_changes(self):
        page = PAGE.read_text("utf-8")
        self.assertEqual(op_table.refreshed(page.replace("`alpha=0.02`", "`alpha=0.01`")), page)
        self.assertIn("`alpha=0.02`", page)

    def test_signature_of_a_builtin(self):
        text = " ".join(op_table.signature(BUILTINS["slice"]).split())
        self.assertIn("inputs: Input, StartsTensor?, EndsTensor?, StartsTensorList[]?", text)
        self.assertIn("attrs: axes, starts=[], ends=[]", text)
        self.assertIn("never cast: StartsTensor", text)

    def test_signature_of_a_users_op(self):
        op = register_op("catalogue_shift", ["X"], dtypes=["float32"], replace=True)(lambda x, by=1: x + by)
        self.assertEqual(
            op_table.signature(op).splitlines(),
            [
                "catalogue_shift",
                "  inputs:   X",
                "  attrs:    by=1",
                "  outputs:  Out",
                "  dtypes:   float32",
                "  gradient: no",
            ],
        )
        self.assertNotIn("catalogue_shift", op_table.table())
