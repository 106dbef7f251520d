import importlib.util
import unittest

import numpy as np
from parameterized import parameterized

from optest import CheckError, OpTest, register_op
from optest.backends import unavailable
from tests.backends.helpers import Strict, uniform
from tests.support.cases import statuses
from tests.support.markers import needs


class GateCase(Strict, OpTest):
    def setUp(self):
        super().setUp()
        self.op_type = "implementations_gate"
        self.op = register_op(self.op_type, ["X", "Y"], replace=True)(
            lambda x, y, *, gain=1.0: gain * x * y * y
        )
        self.op.backward(lambda dout, out, x, y, *, gain: (gain * dout * y * y, 2 * gain * dout * x * y))
        self.reference = lambda x, y, *, gain: gain * x * y**2
        self.inputs, self.attrs = {"X": uniform(7, 9), "Y": uniform(7, 9, seed=1)}, {"gain": 2.0}

    def attach(self, name, function, **options):
        return self.op.implementation(name, framework=self.framework, **options)(function)


class EveryFramework:
    @parameterized.expand(["float64", "float32", "bfloat16"])
    def test_right(self, dtype):
        self.dtype = dtype
        self.attach("mine", lambda x, y, gain: x * y * y * gain)
        for result in (self.check_output(), self.check_grad(["X", "Y"], "Out")):
            self.assertEqual(statuses(result), {"numpy": "passed", "mine": "passed"})

    def test_each_that_fails_is_named(self):
        self.attach("no_gain", lambda x, y: x * y * y)
        self.attach("half_of_y", lambda x, y, gain: x * y * self.stop(y) * gain)
        with self.assertRaisesRegex(CheckError, "no_gain") as caught:
            self.check_output()
        self.assertIn("half_of_y (passed)", str(caught.exception))
        with self.assertRaisesRegex(CheckError, "half_of_y"):
            self.check_grad(["Y"], "Out")

    def test_declared_dtypes(self):
        seen = set()
        self.dtype = "float32"
        self.attach(
            "narrow", lambda x, y, gain: seen.add(str(x.dtype)) or x * y * y * gain, dtypes=["float32"]
        )
        self.assertEqual(statuses(self.check_grad(["X", "Y"], "Out"))["narrow"], "passed")
        self.assertEqual({name.rpartition(".")[2] for name in seen}, {"float32"})

    def test_second_order(self):
        self.attach("mine", lambda x, y, gain: x * y * y * gain)
        self.check_double_grad(["X", "Y"], "Out", implementations=["mine"])
        self.attach("linear", lambda x, y, gain: x * (2 * y - self.stop(y)) * self.stop(y) * gain)
        self.check_grad(["X", "Y"], "Out")
        with self.assertRaisesRegex(CheckError, "linear"):
            self.check_double_grad(["X", "Y"], "Out", implementations=["linear"])

    def test_absent_device_is_not_run(self):
        self.assertIsNone(unavailable(self.attach("here", lambda x, y, gain: x * y * y * gain)))
        self.assertIn("cuda:99", unavailable(self.attach("away", lambda x, y: x, device="gpu:99")))
        self.assertEqual(statuses(self.check_output())["away"], "not run")


class Mutable(EveryFramework):
    def stop(self, x):
        return x.detach()

    def test_in_place_must_be_declared(self):
        overwrite = lambda x, y, gain: x.add_(x) * y * y
        self.attach("undeclared", overwrite)
        self.attach("declared", overwrite, in_place=True)
        self.check_output(implementations=["declared"])
        self.check_grad(["X", "Y"], "Out", implementations=["declared"])
        with self.assertRaisesRegex(CheckError, "undeclared"):
            self.check_output()


@needs("torch")
class TestTorch(Mutable, GateCase):
    framework = "torch"


@needs("paddle")
class TestPaddle(Mutable, GateCase):
    framework = "paddle"


@needs("jax")
class TestJax(EveryFramework, GateCase):
    framework = "jax"

    def stop(self, x):
        import jax

        return jax.lax.stop_gradient(x)


class TestNumpy(GateCase):
    framework = "numpy"

    def test_with_a_backward_of_its_own(self):
        mine = self.attach("mine", lambda x, y, gain: x * y**2 * gain)
        mine.backward(lambda dout, out, x, y: (dout * out / x, 2 * dout * out / y))
        self.assertEqual(statuses(self.check_grad(["X", "Y"], "Out"))["mine"], "passed")
        mine.backward(lambda dout, out, x, y: (dout * out / x, dout * out / y))
        with self.assertRaisesRegex(CheckError, "mine"):
            self.check_grad(["X", "Y"], "Out")

    def test_absent_device(self):
        self.assertIn("cuda:99", unavailable(self.attach("away", np.multiply, device="cuda:99")))

    @unittest.skipIf(importlib.util.find_spec("paddle"), "needs an environment without Paddle")
    def test_absent_framework(self):
        self.framework = "paddle"
        self.assertEqual(unavailable(self.attach("away", np.multiply)), "paddle is not installed")
