"""A first custom op: register forward and backward, declare some data, and ask for the verdict."""

import numpy as np

from optest import CheckError, OpTest, register_op


@register_op("rms_scale", inputs=["X", "Gain"], outputs=["Out"])
def rms_scale(x, gain, *, epsilon=1e-6):
    return gain * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)


@rms_scale.backward
def rms_scale_grad(dout, out, x, gain, *, epsilon):
    rms = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon)
    unit, scaled = x / rms, dout * gain
    dx = (scaled - unit * np.mean(scaled * unit, axis=-1, keepdims=True)) / rms
    return dx, np.sum(dout * unit, axis=0)


# The same op with a slip that is easy to make, and only 1.6% of one gradient.
rms_scale_slip = register_op("rms_scale_slip", inputs=["X", "Gain"])(rms_scale)


@rms_scale_slip.backward
def rms_scale_slip_grad(dout, out, x, gain, *, epsilon):
    dx, dgain = rms_scale_grad(dout, out, x, gain, epsilon=epsilon)
    return dx, dgain * len(x) / (len(x) - 1)


class TestRmsScale(OpTest):
    def setUp(self):
        self.op_type = "rms_scale"
        self.dtype = "float32"
        self.inputs = {"X": np.random.normal(size=(64, 100)), "Gain": np.random.uniform(0.5, 2, 100)}
        self.attrs = {"epsilon": 1e-5}

    def reference(self, x, gain, *, epsilon):
        """Another way to the same values. It runs in float64."""
        return np.array([gain * row / np.sqrt(row @ row / len(row) + epsilon) for row in x])

    def test_right_kernel_passes(self):
        self.check_output()
        result = self.check_grad(["X", "Gain"], "Out")
        print(
            f"\nThe right kernel passes after {result.calls} calls. "
            f"A relative error of {result.resolution:.0e} in any one element would have failed."
        )

    def test_wrong_kernel_is_caught(self):
        self.op_type = "rms_scale_slip"
        with self.assertRaises(CheckError) as caught:
            self.check_grad(["X", "Gain"], "Out")
        print(f"\nThe kernel with the planted slip gets this message:\n\n{caught.exception}\n")
