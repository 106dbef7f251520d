"""check_grad's arguments and its result. The numerics have tests of their own."""

import numpy as np
from parameterized import parameterized

from tests.support.cases import FLOATS, Case, square, square_grad, uniform


class TestNames(Case):
    def setUp(self):
        self.op = self.use(np.multiply, lambda dout, out, x, y: (dout * y, dout * x), ["X", "Y"])
        self.inputs = {"X": uniform(3, 4), "Y": uniform(3, 4)}

    @parameterized.expand([(list,), (tuple,), (set,), (dict.fromkeys,), (iter,)])
    def test_collections(self, kind):
        result = self.check_grad(kind(["X", "Y"]), kind(["Out"]), kind([]))
        self.assertEqual((result.inputs, result.outputs), (("X", "Y"), ("Out",)))

    def test_only_the_named_inputs_are_checked(self):
        self.op.backward(lambda dout, out, x, y: (dout * y, None))
        self.check_grad("X", "Out", no_grad_set="Y")
        with self.fails("returned None for Y"):
            self.check_grad(["X", "Y"], "Out")

    def test_the_result(self):
        calls = []
        self.use(
            lambda x: calls.append(0) or np.maximum(x, 0), lambda d, o, x: calls.append(0) or d * (x > 0)
        )
        self.inputs = {"X": [-1.0, 0.0, 2.0, 0.0, 3.0]}
        result = self.check_grad("X", "Out")
        self.assertEqual((result.check, result.op, result.dtype), ("gradient", self.op_type, "float64"))
        self.assertEqual((result.kinks, result.unverified, result.calls), (2, 0, len(calls)))
        self.assertTrue(result.compared)
        self.assertTrue(0 < result.resolution <= 1e-6)


class TestNothingToDifference(Case):
    def test_empty_outputs_give_a_zero_gradient(self):
        self.inputs = {"X": uniform(3)}
        op = self.use(lambda x: x[:0], lambda dout, out, x: np.zeros_like(x))
        with self.weak("only the contract"):
            self.check_grad("X", "Out")
        op.backward(lambda dout, out, x: np.ones_like(x))
        with self.fails("not zero, though the outputs are empty"):
            self.check_grad("X", "Out")

    def test_an_empty_input_beside_others_warns(self):
        self.use(lambda x, y: np.r_[x, y], lambda dout, out, x, y: (dout.copy(), y.copy()), ["X", "Y"])
        self.inputs = {"X": uniform(3), "Y": uniform(0)}
        self.assertEqual(self.check_grad("X", "Out").status, "passed")
        with self.weak("Y is empty"):
            self.check_grad(["X", "Y"], "Out")

    def test_an_output_that_overflows_on_the_way_fails(self):
        self.inputs, self.dtype = {"X": np.r_[uniform(9), 20]}, "float16"
        backward = lambda dout, out, x: dout / (1 + np.exp(-x))
        self.use(lambda x: x + np.log1p(np.exp(-x)), backward)
        self.assertEqual(self.check_grad("X", "Out").status, "passed")
        self.use(lambda x: np.log1p(np.exp(x)), backward)
        with self.fails("Out is not finite, though its dtype can hold the result"):
            self.check_grad("X", "Out")


class TestLoosening(Case):
    @parameterized.expand(FLOATS)
    def test_a_tolerance_never_tightens(self, dtype):
        self.use_square()
        self.dtype = dtype
        for tolerance in (0, 1e-15, 0.5):
            result = self.check_grad("X", "Out", max_relative_error=tolerance, atol=tolerance)
            self.assertEqual(result.status, "passed")

    def test_max_relative_error(self):
        self.use_square(2 * 1.003)
        for tolerance in (None, 0.001):
            with self.fails():
                self.check_grad("X", "Out", max_relative_error=tolerance)
        with self.weak(r"only thanks to max_relative_error=0.005.* 0.003"):
            self.check_grad("X", "Out", max_relative_error=0.005)

    def test_atol(self):
        self.use_square().backward(lambda dout, out, x: 2 * x * dout + 1e-4)
        with self.fails():
            self.check_grad("X", "Out", atol=1e-6)
        with self.weak("only thanks to atol=0.001"):
            self.check_grad("X", "Out", atol=1e-3)

    def test_the_contract_is_not_loosened(self):
        self.use_square().backward(lambda dout, out, x: np.float32(2 * x * dout))
        with self.fails("dtype"):
            self.check_grad("X", "Out", max_relative_error=0.5)

    @parameterized.expand([(1e-12,), (0.005,), (10.0,)])
    def test_the_step_is_only_a_first_try(self, delta):
        op = self.use(np.log, lambda dout, out, x: dout / x)
        self.inputs = {"X": 1e-3 * uniform(20)}
        self.check_grad("X", "Out", numeric_grad_delta=delta)
        op.backward(lambda dout, out, x: 1.001 * dout / x)
        with self.fails():
            self.check_grad("X", "Out", numeric_grad_delta=delta)


class TestSwitches(Case):
    def test_in_place(self):
        def backward(dout, out, x):
            dout *= 2 * x
            return dout

        op = self.use_square()
        op.backward(backward)
        with self.fails("modified its argument dout"):
            self.check_grad("X", "Out")
        self.check_grad("X", "Out", in_place=True)
        op.backward(square_grad(3))
        with self.fails():
            self.check_grad("X", "Out", in_place=True)

    def test_an_op_that_declares_in_place(self):
        self.use(lambda x: np.exp(x, out=x), lambda dout, out, x: dout * out, in_place=True)
        self.inputs, self.reference = {"X": uniform(3, 4)}, np.exp
        self.assertEqual([self.check_output().status, self.check_grad("X", "Out").status], ["passed"] * 2)

    def test_an_op_that_declares_contiguous(self):
        def forward(x):
            if not x.flags.c_contiguous:
                raise ValueError("not contiguous")
            return x * x

        self.inputs = {"X": uniform(3, 4)}
        self.use(forward, square_grad())
        with self.weak("refused strided arrays"):
            self.check_grad("X", "Out")
        self.use(forward, square_grad(), contiguous=True)
        self.check_grad("X", "Out")

    def test_exhaustive_moves_each_element_alone(self):
        x, moved = uniform(40), set()

        def forward(at):
            if len(changed := np.flatnonzero(at != x)) == 1:
                moved.add(changed[0])
            return at * at

        op = self.use(forward, square_grad())
        self.inputs = {"X": x}
        self.check_grad("X", "Out")
        self.assertLess(len(moved), 40)
        self.check_grad("X", "Out", exhaustive=True)
        self.assertEqual(len(moved), 40)
        op.backward(square_grad(2.01))
        with self.fails():
            self.check_grad("X", "Out", exhaustive=True)

    def test_ties(self):
        op = self.use(lambda x: x.max(), lambda dout, out, x: dout * (x == out))
        self.inputs = {"X": [1.0, 3.0, 2.0, 3.0]}
        self.check_grad("X", "Out")
        with self.fails():
            self.check_grad("X", "Out", ties="strict")
        op.backward(lambda dout, out, x: dout * (x == out) / (x == out).sum())
        self.check_grad("X", "Out", ties="strict")


class TestUserDefinedGrads(Case):
    def setUp(self):
        self.op = self.use_square()
        self.x = self.inputs["X"]

    @parameterized.expand(FLOATS)
    def test_alone_they_are_those_of_the_mean(self, dtype):
        self.dtype, of_mean = dtype, 2 * self.x / self.x.size
        for given in ([of_mean], of_mean, {"X": of_mean}):
            self.assertIn(
                "user_defined_grads", self.check_grad("X", "Out", user_defined_grads=given).compared
            )
        for wrong in (2 * self.x, 1.2 * of_mean, 0 * of_mean):
            with self.fails("(?s)differs from user_defined_grads.* 1/N"):
                self.check_grad("X", "Out", user_defined_grads=[wrong])

    def test_a_mean_too_small_for_float16(self):
        x = uniform(400, 500, dtype="float16")
        self.inputs, of_mean = {"X": x}, 2 * x.astype("float64") / x.size
        for given in (of_mean, of_mean.astype("float16")):
            self.check_grad("X", "Out", user_defined_grads=[given])
        with self.fails():
            self.check_grad("X", "Out", user_defined_grads=[1.1 * of_mean])

    def test_several_outputs_have_the_mean_of_their_means(self):
        self.use(lambda x: (2 * x, x.sum()), lambda dout, out, x: 2 * dout[0] + dout[1], outputs=["A", "B"])
        self.check_grad("X", ["A", "B"], user_defined_grads=[np.full((4, 5), (2 / 20 + 1) / 2)])
        with self.fails():
            self.check_grad("X", ["A", "B"], user_defined_grads=[np.full((4, 5), 2 / 20 + 1)])

    def test_they_follow_the_order_of_inputs_to_check(self):
        self.use(np.subtract, lambda dout, out, x, y: (dout, -dout), ["X", "Y"])
        self.inputs, grads = {"X": uniform(4), "Y": uniform(4)}, [np.full(4, -0.25), np.full(4, 0.25)]
        self.check_grad(["Y", "X"], "Out", user_defined_grads=grads)
        with self.fails():
            self.check_grad(["X", "Y"], "Out", user_defined_grads=grads)

    @parameterized.expand(FLOATS)
    def test_with_cotangents(self, dtype):
        self.dtype, dout = dtype, np.random.uniform(-1, 1, (4, 5))
        self.check_grad("X", "Out", user_defined_grads=[2 * self.x * dout], user_defined_grad_outputs=[dout])
        with self.fails():
            self.check_grad("X", "Out", user_defined_grads=[self.x * dout], user_defined_grad_outputs=[dout])

    def test_cotangents_alone_are_tried_too(self):
        self.op.backward(lambda dout, out, x: 2 * x * np.where(dout == 0, 1, dout))
        with self.fails():
            self.check_grad("X", "Out", user_defined_grad_outputs=[np.eye(4, 5)])
        self.op.backward(square_grad())
        self.check_grad("X", "Out", user_defined_grad_outputs=[np.eye(4, 5)])

    def test_they_do_not_replace_the_numeric_gradient(self):
        self.op.backward(square_grad(3))
        with self.fails():
            self.check_grad("X", "Out", user_defined_grads=[3 * self.x / self.x.size])

    @parameterized.expand(FLOATS)
    def test_straight_through_estimator(self, dtype):
        op = self.use(np.rint, lambda dout, out, x: dout, numerically_differentiable=False)
        self.dtype, given = dtype, [np.full((4, 5), 1 / 20)]
        self.assertEqual(self.check_grad("X", "Out", user_defined_grads=given).status, "passed")
        with self.weak("not numerically differentiable"):
            self.check_grad("X", "Out")
        op.backward(lambda dout, out, x: dout + dout)
        with self.fails("user_defined_grads"):
            self.check_grad("X", "Out", user_defined_grads=given)

    def test_a_backward_that_clips(self):
        self.use(square, lambda dout, out, x: np.clip(dout, -0.1, 0.1), numerically_differentiable=False)
        self.check_grad("X", "Out", user_defined_grads=[np.full((4, 5), 1 / 20)])

    def test_a_scalar_loss_that_ignores_its_cotangent(self):
        self.use(np.sum, lambda dout, out, x: np.ones_like(x), numerically_differentiable=False)
        with self.fails():
            self.check_grad("X", "Out", user_defined_grads=[np.ones((4, 5))])
