"""``OpTest.check_sweep`` is the same sweep, from a declaration."""

import numpy as np
from parameterized import parameterized

from tests.support.cases import Case, gaussian, statuses
from tests.support.markers import needs
from tests.sweeping.helpers import ONLY_SIZES, row_sum, tiled_row_sum


def spread(dout, out, x):
    return np.broadcast_to(dout[..., None], x.shape).copy()


class TestCheckSweep(Case):
    def setUp(self):
        self.inputs = {"X": gaussian(4, 32)}

    def test_a_right_op_with_no_arguments(self):
        self.use(row_sum, spread)
        result = self.check_sweep(max_elements=300)
        self.assertEqual((result.check, result.status, result.inputs), ("sweep", "passed", ("X",)))
        self.assertLessEqual({"sizes", "ties in X"}, set(result.compared))

    def test_forward_against_the_reference(self):
        self.use(tiled_row_sum)
        self.reference = row_sum
        self.check_output()
        with self.fails(r"X.shape\[0\]=1, X.shape\[1\]=1, Out is wrong\n.*X.shape\[1\] is no multiple of 16"):
            self.check_sweep(**ONLY_SIZES)
        self.check_sweep(sizes={"X.shape[1]": [16, 48]}, **ONLY_SIZES)

    def test_backward_against_differences(self):
        self.use(row_sum, lambda dout, out, x: spread(dout, out, x) * (np.arange(x.shape[-1]) < 64))
        self.check_grad()
        with self.fails(r"the gradient of X is wrong\n.*X.shape\[1\] is above 64"):
            self.check_sweep(**ONLY_SIZES)

    def test_attrs_beside_the_declared_ones(self):
        def backward(dout, out, x, *, gain, power):
            return dout * gain * power * x if power == 2 else dout * gain * 2 * x

        self.use(lambda x, *, gain, power: gain * x**power, backward)
        self.attrs = declared = {"gain": 3.0, "power": 2}
        self.check_sweep(attrs={"gain": [3.0, -1.0]}, max_cases=9)
        with self.fails("wrong where power is 3"):
            self.check_sweep(attrs={"power": [2, 3]}, max_cases=9)
        self.assertIs(self.attrs, declared)
        self.assertEqual(declared, {"gain": 3.0, "power": 2})

    def test_each_implementation_has_a_verdict(self):
        op = self.use(row_sum, spread)
        op.implementation("same")(lambda x: x @ np.ones(x.shape[-1]))
        self.assertEqual(statuses(self.check_sweep(max_cases=9)), {"numpy": "passed", "same": "passed"})
        op.implementation("tiled")(tiled_row_sum)
        with self.fails(
            r"(?s)^\w+ \[float64, tiled\]: with .*others: numpy \(passed\); same \(passed\)\nOPTEST_SEED"
        ):
            self.check_sweep(max_cases=9)

    def test_with_nothing_to_compare_with_it_warns(self):
        self.use(row_sum)
        with self.weak("the formula was not checked"):
            self.check_sweep(max_cases=9)

    def test_the_tests_outputs_are_for_its_own_inputs(self):
        self.use(row_sum)
        self.dtype, self.outputs = "float32", {"Out": row_sum(self.inputs["X"])}
        with self.weak("compared only with the kernel's own wider run"):
            self.assertEqual(self.check_sweep(max_cases=9).cases, 9)
        self.dtype = "float64"
        with self.weak("no variation was judged"):
            self.check_sweep(max_cases=9)
        with self.assertRaisesRegex(ValueError, "reverse mode was asked for"):
            self.check_sweep(modes=["reverse"])

    def test_a_refusal_of_what_float64_takes_warns(self):
        def forward(x):
            assert x.itemsize == 8 or x.all(), "a zero"
            return row_sum(x)

        self.use(forward, spread)
        self.dtype = "float32"
        with self.weak(r"cases that its float64 forward takes.*one zero in X \(AssertionError: a zero"):
            self.check_edges()

    def test_a_built_in_op_refuses_nothing_by_raising(self):
        self.op_type, self.attrs = "reshape2", {"shape": [8, 16]}
        self.assertIn("that the reference does not take", str(self.check_sweep(max_cases=9)))

    @parameterized.expand([("float32", ("X",)), ("int32", ())])
    def test_a_cast(self, to, checked):
        self.op_type, self.attrs = "cast", {"in_dtype": "float64", "out_dtype": to}
        self.reference = lambda x: x.astype(to)
        self.assertEqual(self.check_sweep(max_cases=9).inputs, checked)

    def test_second_order(self):
        self.op_type = "tanh"
        result = self.check_sweep(order=2, max_cases=5)
        self.assertEqual(statuses(result), {"numpy": "passed", "rule": "passed"})

    @parameterized.expand(
        [
            ({"attrs": {"axes": [0]}}, ValueError, "unknown attr 'axes'"),
            ({"attrs": {"axis": []}}, ValueError, "is empty"),
            ({"inputs_to_check": "x"}, ValueError, "did you mean 'X'"),
            ({"modes": ["forward"]}, ValueError, "only PyTorch and JAX"),
            ({"ties": "all"}, ValueError, "value of ties"),
            ({"order": 3}, ValueError, "order must be"),
            ({"max_case": 3}, TypeError, "did you mean 'max_cases'"),
        ]
    )
    def test_bad_input(self, options, kind, pattern):
        self.op_type = "softmax"
        with self.assertRaisesRegex(kind, pattern):
            self.check_sweep(**options)

    @needs("torch")
    def test_a_python_api_gets_the_attrs_and_the_modes(self):
        import torch

        self.op_type, self.dtype = "softmax", "bfloat16"
        self.python_api = lambda x, axis: torch.softmax(x, axis)
        options = {"attrs": {"axis": [-1, 0]}, "implementations": "python_api", "skip": ["sizes", "values"]}
        self.assertLessEqual({"attrs", "forward mode", "vmap"}, set(self.check_sweep(**options).compared))
        self.python_api = lambda x, axis: torch.softmax(x, -1)
        with self.fails("wrong where axis is 0"):
            self.check_sweep(**options)
