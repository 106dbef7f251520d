import numpy as np
from parameterized import parameterized

from optest import CheckError, gradcheck
from tests.backends.helpers import Strict, uniform
from tests.support.markers import needs


def custom(forward, backward):
    """A ``PyLayer`` of one tensor. ``backward`` takes ``(dout, x)``."""

    class Custom(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, dout):
            return backward(dout, *ctx.saved_tensor())

    return Custom.apply


def tensor(*shape, dtype="float32", seed=0, stop_gradient=False):
    made = paddle.to_tensor(uniform(*shape, seed=seed)).astype(dtype)
    made.stop_gradient = stop_gradient
    return made


@needs("paddle")
class TestPaddle(Strict):
    @classmethod
    def setUpClass(cls):
        global paddle
        import paddle

    @parameterized.expand(["float64", "float32", "bfloat16"])
    def test_both_ways(self, dtype):
        x = tensor(7, 9, dtype=dtype)
        result = gradcheck(custom(lambda x: x * x, lambda dout, x: dout * x * 2), x)
        self.assertEqual((result.status, result.dtype, result.inputs), ("passed", dtype, ("x",)))
        with self.assertRaises(CheckError):
            gradcheck(custom(lambda x: x * x, lambda dout, x: dout * x * 2.02), x)

    def test_which_are_checked(self):
        plain, other = tensor(5, stop_gradient=True), tensor(5, seed=1, stop_gradient=True)
        self.assertEqual(gradcheck(paddle.multiply, (plain, tensor(5, seed=1))).inputs, ("y",))
        self.assertEqual(gradcheck(paddle.multiply, (plain, other)).inputs, ("x", "y"))

    def test_detached(self):
        with self.assertRaises(CheckError):
            gradcheck(lambda x: x.detach() * 2, tensor(5))

    def test_backward_overwrites_its_input(self):
        with self.assertRaisesRegex(CheckError, "modifie|overwr|changed"):
            gradcheck(custom(lambda x: x * x, lambda dout, x: dout * x.detach().scale_(2.0)), tensor(5))

    def test_in_place(self):
        x = tensor(5, dtype="float64")
        gradcheck(lambda x: x.scale_(2.0).sin(), x)
        np.testing.assert_array_equal(x.numpy(), uniform(5))

    def test_second_order(self):
        gradcheck(paddle.tanh, tensor(9), order=2)
        with self.assertRaises(CheckError):
            gradcheck(lambda x: x * x.detach() * 2 - (x * x).detach(), tensor(9), order=2)

    def test_closed_over_tensor_gets_no_gradient(self):
        weight = tensor(5, dtype="float64", seed=1)
        gradcheck(lambda x: x * weight, tensor(5, dtype="float64"))
        self.assertIsNone(weight.grad)

    def test_argument_used_only_through_a_closure(self):
        x = tensor(5)
        with self.assertRaisesRegex(ValueError, "ignores the copy of w"):
            gradcheck(lambda w: x * 2, x)
        self.assertIsNone(x.grad)

    def test_sparse_gradient(self):
        index = paddle.to_tensor([0, 2, 2])
        result = gradcheck(lambda w: paddle.nn.functional.embedding(index, w, sparse=True), tensor(4, 3))
        self.assertEqual(result.status, "passed")

    def test_layer_is_checked_and_left_alone(self):
        nn = paddle.nn
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(5, 4, bias_attr=False), nn.BatchNorm1D(4), nn.Dropout(0.25))
        before = {name: value.numpy() for name, value in model.state_dict().items()}
        self.assertEqual(gradcheck(model, tensor(8, 5)).inputs, ("input", "0.weight", "1.weight", "1.bias"))
        np.testing.assert_equal({name: value.numpy() for name, value in model.state_dict().items()}, before)
        self.assertTrue(all(parameter.grad is None for parameter in model.parameters()))

    def test_recurrent(self):
        paddle.seed(0)
        model = paddle.nn.LSTM(4, 3)
        before = model(tensor(2, 5, 4))[0].numpy()
        self.assertIn("weight_hh_l0", gradcheck(model, tensor(2, 5, 4)).inputs)
        np.testing.assert_array_equal(model(tensor(2, 5, 4))[0].numpy(), before)

    def test_repeated_and_integer_outputs(self):
        def fn(x):
            values, indices = paddle.topk(x, 2)
            return values, indices, values, x, values.sin()

        self.assertEqual(gradcheck(fn, tensor(3, 5)).outputs, ("out[0]", "out[2]", "out[3]", "out[4]"))

    @needs("torch")
    def test_mixed_frameworks(self):
        import torch

        with self.assertRaisesRegex(TypeError, "mix tensors of paddle and torch"):
            gradcheck(lambda a, b: a, (tensor(3), torch.ones(3)))
