"""A kernel that lacks the test's dtype or device has neither failed nor passed."""

import os
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import OpTest, gradcheck
from tests.compat.test_python_api import resolve
from tests.support.cases import Case, square, square_grad, statuses, uniform
from tests.support.markers import needs


def without_float16(x):
    """NumPy's linalg has no such kernel."""
    return np.linalg.inv(np.ones((1, 1), x.dtype))[0, 0] * x * x


class TestDtypes(Case):
    def setUp(self):
        self.op, self.dtype, self.python_api = self.use_square(), "float16", without_float16

    def test_the_others_keep_their_verdicts(self):
        self.reference = square
        result = self.check_output()
        self.assertEqual(statuses(result), {"numpy": "passed", "python_api": "not run"})
        self.assertEqual(result.implementations[1].not_run, "its forward has no float16 kernel")
        self.reference = np.sqrt
        with self.fails():
            self.check_output()

    def test_it_vouches_for_no_formula(self):
        with self.weak("the formula was not checked"):
            self.check_output()
        self.dtype = "float32"
        self.assertEqual(self.check_output().status, "passed")

    def test_nothing_ran(self):
        for changes in ({"implementations": "python_api"}, {}):
            with self.assertRaisesRegex(ValueError, "no kernel .* can run .*no float16 kernel"):
                self.check_output(**changes)
            self.op_type = "not_registered"
        with self.assertRaisesRegex(ValueError, "no float16 kernel"):
            self.check_output_customized(print)

    def test_a_dtype_of_its_own_choosing_is_no_excuse(self):
        self.dtype, self.python_api = "float32", lambda x: without_float16(x.astype(np.float16))
        with self.assertRaisesRegex(TypeError, "float16 is unsupported"):
            self.check_output()

    def test_a_function_that_runs_in_no_dtype_is_broken(self):
        self.python_api = lambda x: without_float16(x.astype(np.float16))
        with self.assertRaisesRegex(TypeError, "float16 is unsupported"):
            self.check_output()

    def test_only_python_api_may_say_so_by_raising(self):
        self.op.implementation("attached")(without_float16)
        with self.assertRaisesRegex(TypeError, "float16 is unsupported"):
            self.check_output()

    @parameterized.expand([("complex64", np.array([1 + 2j, -1j])), ("int32", np.array([3, 4]))])
    def test_a_kernel_judges_nobody_in_a_dtype_that_it_refuses(self, dtype, x):
        self.use(lambda x: np.abs(x) ** 2 + 1, dtypes=["float64", "float32"])
        self.dtype, self.python_api = None, np.square
        self.inputs, self.outputs = {"X": x.astype(dtype)}, {"Out": x * x}
        self.assertEqual(statuses(self.check_output()), {"numpy": "not run", "python_api": "passed"})

    def test_it_still_judges_a_narrower_one(self):
        self.use(square, dtypes=["float64"])
        self.python_api = np.sqrt
        with self.fails("the op's own kernel"):
            self.check_output()


class InFramework:
    def test_forward(self):
        self.op_type, self.python_api = "cholesky", resolve(self.cholesky)
        self.inputs, self.outputs = {"X": np.eye(2, dtype="float16")}, {"Out": np.eye(2)}
        for check in (self.check_output, lambda: self.check_grad("X", "Out")):
            with self.assertRaisesRegex(ValueError, "python_api: its forward has no float16 kernel"):
                check()


@needs("torch")
class TestTorch(InFramework, Case):
    cholesky = "torch.linalg.cholesky"

    def test_backward(self):
        import torch

        class Square(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * x)
            backward = staticmethod(lambda ctx, dout: torch.linalg.cholesky(dout[:1, :1]))

        op, self.dtype, self.python_api = self.use_square(), "bfloat16", Square.apply
        self.assertEqual(statuses(self.check_output())["python_api"], "passed")
        self.assertEqual(statuses(self.check_grad("X", "Out")), {"numpy": "passed", "python_api": "not run"})
        op.backward(square_grad(3))
        with self.fails("its backward has no bfloat16 kernel"):
            self.check_grad("X", "Out")


@needs("jax")
class TestJax(InFramework, Case):
    cholesky = "jax.numpy.linalg.cholesky"


@needs("paddle")
class TestPaddle(InFramework, Case):
    cholesky = "paddle.linalg.cholesky"

    def test_a_place_that_paddle_cannot_make(self):
        self.use_square()
        self.reference, self._get_places = square, lambda: [resolve("paddle.CustomPlace")("npu", 0)]
        with self.assertRaisesRegex(ValueError, "OPTEST_PLACE=reference"):
            self.check_output()
        os.environ["OPTEST_PLACE"] = "reference"
        with self.weak("stood in"):
            self.check_output()

    def test_a_fallback_to_the_cpu_warns(self):
        import paddle

        from optest.backends import paddle_adapter

        flag = "FLAGS_enable_api_kernel_fallback"

        def tanh(x):
            if not paddle.get_flags(flag)[flag]:  # as on a device that lacks the kernel
                key = "(npu, Undefined(AnyLayout), float32)"
                raise RuntimeError(f"The kernel with key {key} of kernel `tanh` is not registered. {flag}")
            return paddle.tanh(x)

        x = paddle.to_tensor(uniform(5, dtype="float32"), stop_gradient=False)
        with mock.patch.object(paddle_adapter, "_has_accelerator", lambda: True):
            self.assertEqual(gradcheck(paddle.tanh, x).status, "passed")
            with self.weak("no npu kernel of tanh for float32, and ran the CPU's"):
                gradcheck(tanh, x)
        self.assertTrue(paddle.get_flags(flag)[flag])


class TestPlaces(Case):
    def setUp(self):
        self.op, self.reference = self.use_square(), square

    def attach(self, device, forward=square):
        self.op.implementation(device, device=device)(forward).backward(square_grad())

    def test_they_choose_the_implementations(self):
        self.attach("npu")
        self.attach("mlu", np.sqrt)
        for places, due in (["npu:0"], {"npu"}), (["cpu"], {"numpy"}), (["npu", "cpu"], {"numpy", "npu"}):
            self._get_places = lambda places=places: places
            self.assertEqual(set(statuses(self.check_output())), due)
            self.assertEqual(set(statuses(self.check_grad("X", "Out"))), due)
        self._get_places = lambda: ["mlu"]
        with self.fails("mlu"):
            self.check_output()
        self.assertEqual(self.check_output(only_cpu=True).implementation, "numpy")
        self.assertEqual(self.check_output_with_place("npu").implementation, "npu")

    def test_implementations_are_still_compared_across_them(self):
        self.attach("npu")
        self._get_places = lambda: ["npu"]
        self.assertEqual(self.compare_grad().status, "passed")

    @parameterized.expand([(["npu:0"],), (["cpu", "npu:0"],)])
    def test_each_needs_a_kernel(self, places):
        self.python_api = np.square
        with mock.patch.object(OpTest, "_get_places", lambda self: places):
            for check in (self.check_output, lambda: self.check_output_customized(print)):
                with self.assertRaisesRegex(ValueError, "can run on npu"):
                    check()
            os.environ["OPTEST_PLACE"] = "reference"
            with self.weak("no kernel ran on npu: the NumPy kernel stood in"):
                self.check_output()
            self.op_type = "not_registered"
            with self.weak("no kernel ran on npu: python_api on the CPU stood in"):
                self.check_output()

    @parameterized.expand([([], ValueError, "no place"), ("cpu", TypeError, "a list of places")])
    def test_bad_places(self, places, kind, message):
        self._get_places = lambda: places
        with self.assertRaisesRegex(kind, message):
            self.check_output()
