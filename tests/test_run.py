"""Several NumPy kernels of one op, and the places that select among them."""

import os

import numpy as np
from parameterized import parameterized

from tests.support.cases import FLOATS, Case, square, square_grad, statuses, uniform


def attach(op, name, forward=square, factor=2.0, **traits):
    implementation = op.implementation(name, **traits)(forward)
    if factor is not None:
        implementation.backward(square_grad(factor))
    return implementation


class TestImplementations(Case):
    def setUp(self):
        self.op = self.use_square()

    def test_every_one_is_covered(self):
        attach(self.op, "fast")
        for result in (self.check_output(), self.check_grad("X", "Out")):
            self.assertEqual(statuses(result), {"numpy": "passed", "fast": "passed"})

    def test_one_error_names_each_that_failed(self):
        attach(self.op, "first", np.sqrt, 2.1)
        attach(self.op, "right")
        attach(self.op, "second", np.exp, 2.2)
        for check in (self.check_output, lambda: self.check_grad("X", "Out")):
            with self.fails(r"(?s)2 implementations failed: first, second.*right \(passed\)"):
                check()

    def test_a_consistent_pair_for_another_function_fails(self):
        attach(self.op, "twice", lambda x: 2 * x * x, 4.0)
        with self.fails("twice"):
            self.check_grad("X", "Out")

    def test_a_wrong_own_kernel_is_not_held_against_the_others(self):
        self.op.backward(square_grad(3))
        attach(self.op, "right")
        self.dtype = "float32"
        with self.fails(r"others: right \(passed\)"):
            self.check_grad("X", "Out")

    def test_a_rule_is_compared_with_the_op_though_another_kernel_cannot_run(self):
        op = self.use(np.rint, lambda dout, out, x: dout, numerically_differentiable=False)
        op.composite_backward(lambda dout, out, x: dout * 3)
        attach(op, "narrow", np.rint, dtypes=["float32"])
        with self.fails("the composite rule is wrong"):
            self.check_grad("X", "Out", implementations=["rule", "narrow"])

    def test_narrowing(self):
        attach(self.op, "wrong", np.sqrt)
        attach(self.op, "right")
        self.assertEqual(statuses(self.check_output(implementations="right")), {"right": "passed"})
        self.assertEqual(len(statuses(self.check_grad("X", "Out", implementations=["numpy", "right"]))), 2)
        with self.fails():
            self.check_output(implementations=["wrong"])

    def test_those_that_cannot_run_are_reported(self):
        attach(self.op, "half", np.sqrt, dtypes=["float16"])
        attach(self.op, "absent", np.sqrt, device="cuda:99")
        attach(self.op, "forward only", factor=None)
        found = statuses(self.check_grad("X", "Out"))
        self.assertEqual([name for name in found if found[name] != "not run"], ["numpy"])
        self.assertEqual((len(found), statuses(self.check_output())["forward only"]), (4, "passed"))
        with self.assertRaisesRegex(ValueError, "half: it takes float16, not float64"):
            self.check_output(implementations=["half"])

    @parameterized.expand([("float32", 2.0002), ("bfloat16", 2.2)])
    def test_one_dtype_only(self, dtype, wrong):
        self.dtype = dtype
        kernel = attach(self.op, "narrow", dtypes=[dtype])
        self.assertEqual(self.check_grad("X", "Out", implementations="narrow").dtypes, (dtype,))
        kernel.backward(square_grad(wrong))
        with self.fails("narrow"):
            self.check_grad("X", "Out")

    def test_peers_are_compared_where_the_own_kernel_cannot_run(self):
        op, self.dtype = self.use_square(dtypes=["float32"]), "float16"
        attach(op, "a")
        attach(op, "b")
        self.check_output()
        attach(op, "b", np.sqrt, replace=True)
        with self.fails():
            self.check_output()

    def test_stacked_decorators_pass_only_the_named_attrs(self):
        op = self.use(lambda x, *, block=16: x * x)
        op.implementation("a")(op.implementation("b")(square))
        self.assertEqual(set(statuses(self.check_output())), {"numpy", "a", "b"})

    def test_bad_attachment(self):
        attach(self.op, "taken")
        for name, traits, error, pattern in [
            ("taken", {}, ValueError, "replace=True"),
            ("numpy", {}, ValueError, "is taken"),
            (square, {}, TypeError, "needs parentheses"),
            ("new", {"framework": "pytorch"}, ValueError, "did you mean 'torch'"),
            ("new", {"dtype": "float32"}, TypeError, "did you mean 'dtypes'"),
        ]:
            with self.assertRaisesRegex(error, pattern):
                attach(self.op, name, **traits)


class TestCompareGrad(Case):
    def setUp(self):
        self.op = self.use_square()

    @parameterized.expand(FLOATS)
    def test_both_ways(self, dtype):
        self.dtype = dtype
        other = attach(self.op, "other")
        other.backward(lambda dout, out, x: dout * x + x * dout)
        self.assertEqual(self.compare_grad().status, "passed")
        other.backward(square_grad(2.3))
        with self.fails("other"):
            self.compare_grad(["X"], "Out")

    def test_the_odd_one_out_is_in_every_failed_pair(self):
        attach(self.op, "odd", factor=3)
        attach(self.op, "right")
        with self.fails("failed: numpy vs odd, odd vs right"):
            self.compare_grad()

    def test_with_one_it_warns(self):
        with self.weak("only one implementation"):
            self.assertEqual(self.compare_grad().status, "weak")

    def test_nan_on_either_side_fails(self):
        other = attach(self.op, "other")
        for first, second in ((np.nan, 2), (2, np.nan)):
            self.op.backward(square_grad(first))
            other.backward(square_grad(second))
            with self.fails():
                self.compare_grad()

    def test_nan_on_both_sides_compares_nothing(self):
        self.op.backward(square_grad(np.nan))
        attach(self.op, "other", factor=np.nan)
        with self.weak("not finite"):
            self.compare_grad()

    def test_outputs_that_are_all_nan_compare_nothing(self):
        self.use(lambda x: x * np.nan, square_grad()).implementation("other")(square).backward(square_grad())
        with self.weak("no output is finite"):
            self.compare_grad()

    def test_outputs_of_another_shape_fail(self):
        attach(self.op, "other", lambda x: square(x).T)
        with self.fails("the outputs have shapes"):
            self.compare_grad()

    def test_empty_arrays_compare_nothing(self):
        attach(self.op, "other")
        self.inputs = {"X": np.ones(0)}
        with self.weak("empty"):
            self.compare_grad()

    def test_tie_conventions_may_differ(self):
        op = self.use(lambda x: np.maximum(x, 0), lambda dout, out, x: dout * (x > 0))
        op.implementation("other")(op.forward).backward(lambda dout, out, x: dout * (x >= 0))
        self.inputs = {"X": [-1.0, 0.0, 2.0]}
        self.assertEqual(self.compare_grad().status, "passed")

    def test_no_grad_set(self):
        op = self.use(np.add, lambda dout, out, x, y: (dout, dout), ["X", "Y"])
        op.implementation("other")(np.add).backward(lambda dout, out, x, y: (dout, -dout))
        self.inputs = {"X": uniform(3), "Y": uniform(3)}
        self.assertEqual(self.compare_grad(no_grad_set={"Y"}).inputs, ("X",))
        with self.fails("gradient of Y"):
            self.compare_grad()


class TestPlaces(Case):
    def setUp(self):
        self.op, self.reference = self.use_square(), square

    def checks(self, place):
        yield lambda: self.check_output_with_place(place)
        yield lambda: self.check_grad_with_place(place, ["X"], "Out")

    def test_a_place_selects_its_implementations(self):
        attach(self.op, "on npu", device="npu")
        attach(self.op, "on npu 1", np.sqrt, 3, device="npu:1")
        for place, name in (("cpu", "numpy"), ("npu:0", "on npu")):
            for check in self.checks(place):
                self.assertEqual(statuses(check()), {name: "passed"})
        for check in self.checks("npu:1"):
            with self.fails("on npu 1"):
                check()
        self.check_output(only_cpu=True)
        self.check_grad("X", "Out", only_cpu=True)

    def test_a_place_with_none_is_an_error(self):
        for check in self.checks("npu"):
            with self.assertRaisesRegex(ValueError, "no implementation that can run on npu.*OPTEST_PLACE"):
                check()

    def test_the_numpy_kernel_may_stand_in(self):
        os.environ["OPTEST_PLACE"] = "reference"
        for check in self.checks("npu"):
            with self.weak("no kernel ran on npu"):
                check()
        for check in self.checks("cpu"):
            check()
        self.op.backward(square_grad(3))
        with self.fails():
            self.check_grad_with_place("npu", ["X"], "Out")

    def test_nothing_stands_in_for_a_kernel_that_can_run(self):
        os.environ["OPTEST_PLACE"] = "reference"
        attach(self.op, "on npu", np.sqrt, device="npu")
        with self.fails("on npu"):
            self.check_output_with_place("npu")

    def test_a_rule_is_checked_on_any_place_but_is_no_kernel_there(self):
        self.op.composite(lambda x: x * x * x)
        check = lambda: self.check_output_with_place("npu", check_prim=True)
        with self.assertRaisesRegex(ValueError, "no implementation that can run on npu"):
            check()
        os.environ["OPTEST_PLACE"] = "reference"
        with self.fails("rule is wrong, not the kernel"):
            check()
        attach(self.op, "on npu", device="npu")
        with self.fails(r"(?s)rule is wrong.*on npu \(passed\)"):
            check()

    def test_bad_place_or_setting(self):
        with self.assertRaisesRegex(TypeError, "a place must be"):
            self.check_output_with_place(1e-5)
        os.environ["OPTEST_PLACE"] = "refrence"
        with self.assertRaisesRegex(ValueError, "did you mean 'reference'"):
            self.check_output_with_place("npu")
