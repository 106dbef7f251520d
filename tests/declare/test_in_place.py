"""What an op, an implementation or a check says that a kernel may overwrite."""

from functools import partial

import numpy as np
from parameterized import parameterized

from tests.support.cases import Case, square, square_grad, uniform
from tests.support.markers import needs


def squares_in_place(x):
    return np.multiply(x, x, out=x)


def consumes_dout(dout, out, x):
    dout *= 2 * x
    return dout


def adds_to_the_first(xs, bias):
    xs[0] += xs[1]
    return xs[0]


class TestDeclared(Case):
    def setUp(self):
        self.inputs, self.reference = {"X": uniform(4, 5)}, square

    @parameterized.expand([(["dout"],), ("dout",), ({"dout"},)])
    def test_only_what_is_named(self, names):
        self.use(square, consumes_dout, in_place=names)
        self.assertEqual(self.check_grad().status, "passed")
        self.use(squares_in_place, consumes_dout, in_place=names)
        for check in (self.check_output, self.check_grad):
            with self.fails("forward modified its argument X"):
                check()

    @parameterized.expand([(True,), (1,), (2,), (1.0,), (np.True_,)])
    def test_any_true_value_allows_all(self, value):
        op = self.use(squares_in_place, consumes_dout, in_place=value)
        op.implementation("other", in_place=value)(squares_in_place).backward(consumes_dout)
        self.assertEqual(self.check_grad().status, "passed")

    @parameterized.expand([(None,), (0,), ([],), ("",)])
    def test_any_false_value_allows_nothing(self, value):
        self.use(squares_in_place, in_place=value)
        with self.fails("modified its argument X"):
            self.check_output()

    def test_a_slot_stands_for_the_arrays_that_the_test_gives(self):
        self.inputs = {"X": [("a", uniform(3)), ("b", uniform(3))]}
        self.reference = lambda xs: xs[0] + xs[1]
        op = self.use(adds_to_the_first, inputs=["X[]", "Bias?"], in_place=["X", "Bias"])
        op.implementation("other", in_place=["X", "Bias"])(adds_to_the_first)
        self.assertEqual(self.check_output().status, "passed")
        self.use(adds_to_the_first, inputs=["X[]", "Bias?"], in_place=["Bias"])
        with self.fails("modified its argument a"):
            self.check_output()

    def test_a_slot_that_is_named_as_a_gradient(self):
        self.inputs = {"Out@GRAD": uniform(4, 5)}
        self.use(squares_in_place, inputs=["Out@GRAD"], in_place=["Out@GRAD"])
        self.assertEqual(self.check_output().status, "passed")

    def test_a_misspelt_name(self):
        self.use(square, in_place=["dot"])
        with self.assertRaisesRegex(ValueError, "'dot'.*'dout'"):
            self.check_output()

    def test_a_backward_rule_has_the_ops_names(self):
        op = self.use(squares_in_place, square_grad(), in_place=["Y"], aliases={"Y": "X"})
        op.composite_backward(lambda dout, out, x: dout * x * 2)
        self.assertEqual(self.check_grad(check_prim=True).status, "passed")

    @needs("torch")
    def test_a_python_api_named_as_working_in_place_still_may(self):
        import torch

        self.use(square, in_place=["dout"])
        self.python_api = torch.square_
        self.assertEqual(self.check_output().status, "passed")


class TestGivenToACheck(Case):
    def setUp(self):
        self.inputs, self.reference = {"X": uniform(4, 5)}, square

    @parameterized.expand(
        [
            ("check_output", {}),
            ("check_output_with_place", {"place": "cpu"}),
            ("check_edges", {}),
            ("check_sweep", {"max_cases": 10}),
        ]
    )
    def test_forward(self, name, options):
        check = partial(getattr(self, name), **options)
        self.use(squares_in_place, consumes_dout, in_place=["dout"])
        for allowed in (True, ["X"]):
            self.assertEqual(check(in_place=allowed).status, "passed")
        for allowed in (None, ["out"]):
            with self.fails("modified its argument X"):
                check(in_place=allowed)

    def test_check_double_grad(self):
        op = self.use(squares_in_place, square_grad())
        op.composite_backward(lambda dout, out, x: dout * x * 2)
        self.assertEqual(self.check_double_grad(in_place=["X"]).status, "passed")
        with self.fails("modified its argument X"):
            self.check_double_grad()

    @needs("torch")
    def test_a_cotangent_at_second_order(self):
        import torch

        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, dout):
                return dout.mul_(2) * ctx.saved_tensors[0]

        self.use_square().implementation(framework="torch")(lambda x: Square.apply(x))
        for allowed in (True, ["dout"]):
            self.assertEqual(self.check_double_grad(in_place=allowed).status, "passed")
        with self.fails("modified its argument dout"):
            self.check_double_grad()

    def test_compare_grad_needs_none(self):
        self.use_square().implementation("other")(squares_in_place).backward(consumes_dout)
        self.assertEqual(self.compare_grad().status, "passed")
