"""The function-style checker of Paddle's 2017 design. None of these float32 checks needs a tolerance."""

import numpy as np

from optest import GradientChecker, create_op, get_numeric_gradient


def random(*shape):
    return np.random.uniform(0.1, 1, shape).astype("float32")


class TestGradients(GradientChecker):
    def test_mul(self):
        self.check_grad(create_op("mul"), {"X": random(32, 84), "Y": random(84, 100)}, {"X", "Y"}, "Out")

    def test_rowwise_add_without_its_bias(self):
        inputs = {"X": random(5, 10), "b": random(10)}
        self.check_grad(create_op("rowwise_add"), inputs, {"X"}, "Out", no_grad_set={"b"})

    def test_cross_entropy(self):
        inputs = {"X": random(30, 10), "label": np.random.randint(0, 10, 30).astype("float32")}
        self.check_grad(create_op("onehot_cross_entropy"), inputs, {"X"}, "Y")

    def test_scatter(self):
        inputs = {"Ref": random(3, 10), "Index": np.array([1, 2], "int32"), "Updates": random(2, 10)}
        self.check_grad(create_op("scatter"), inputs, {"Ref", "Updates"}, "Out", in_place=True)

    def test_sigmoid(self):
        self.check_grad(create_op("sigmoid"), {"X": random(11, 17)}, {"X"}, "Y")

    def test_numeric_gradient_is_that_of_the_sum(self):
        inputs = {"X": random(10, 10)}
        slopes = get_numeric_gradient(create_op("mean"), inputs, "Out", "X")
        np.testing.assert_allclose(slopes, np.full((10, 10), 1 / 100))
        # Each row of a softmax sums to 1, so a check of that sum alone would pass a backward of zeros.
        slopes = get_numeric_gradient(create_op("softmax"), inputs, "Y", "X")
        np.testing.assert_allclose(slopes, 0, atol=1e-9)
