"""Test classes as Paddle's authors write them."""

import os
import unittest
from unittest import mock

import ml_dtypes
import numpy as np
from parameterized import parameterized

import optest
from optest import OpTest, convert_float_to_uint16, convert_uint16_to_float, skip_check_grad_ci
from optest.compat import (
    _set_use_system_allocator,
    paddle_static_guard,
    randomize_probability,
    skip_check_inplace_ci,
)
from optest.compat.flags import HINTS, INERT_FLAGS, OFF_HINTS
from optest.compat.helpers import no_gradient_reason
from tests.support.cases import Case, Project, problems, run_cases, square, square_grad, uniform
from tests.support.markers import needs


class CPUPlace:
    pass


class CustomPlace:
    def get_device_type(self):
        return "npu"


class TestAdd(Case):
    def setUp(self):
        self.__class__.use_custom_device = True
        self.place, self.op_type = CPUPlace(), "elementwise_add"
        self.init_dtype()
        self.x, self.y = uniform(6, 7, 3).astype(self.dtype), uniform(7).astype(self.dtype)
        self.inputs = {"X": OpTest.np_dtype_to_base_dtype(self.x), "Y": OpTest.np_dtype_to_base_dtype(self.y)}
        self.attrs = {"axis": 1, "use_mkldnn": False}
        self.outputs = {"Out": self.x + self.y[:, None]}

    def init_dtype(self):
        self.dtype = np.float32

    def test_check_output(self):
        self.check_output_with_place(self.place, atol=1e-3, check_dygraph=False, check_prim=self.check_prim)

    def test_check_grad(self):
        self.check_grad_with_place(self.place, {"X", "Y"}, "Out", numeric_place=CPUPlace())

    def test_check_grad_ignore_x(self):
        self.check_grad_with_place(self.place, ["Y"], ["Out"], no_grad_set=set("X"), max_relative_error=0.006)


@skip_check_grad_ci(reason="as in float32")
class TestAddForwardingByPosition(TestAdd):
    def init_dtype(self):
        self.dtype = "float16"

    def check_grad_with_place(self, place, names, outputs, no_grad_set=None, max_relative_error=0.005, **_):
        arguments = (
            no_grad_set,
            0.005,
            False,
            max_relative_error,
            None,
            None,
            True,
            False,
            False,
            False,
            place,
        )
        return super().check_grad_with_place(place, names, outputs, *arguments, 1e-5)


class TestFlags(Case):
    def setUp(self):
        self.op, self.reference = self.use_square(), square

    @parameterized.expand([*INERT_FLAGS, "check_eager", "check_dygraph"])
    def test_changes_no_verdict(self, flag):
        for value in (True, False):
            self.check_output(**{flag: value})
            self.check_grad_with_place(CPUPlace(), ["X"], "Out", **{flag: value})
        self.op.backward(square_grad(3))
        with self.fails():
            self.check_grad(["X"], "Out", **{flag: False})

    def test_flags_keep_their_positions_under_a_wrapper(self):
        original = OpTest.check_output
        with mock.patch.object(OpTest, "check_output", lambda *arguments: original(*arguments)):
            self.assertEqual(self.check_output(None, None, None, False, True).status, "passed")

    def test_atol_twice_is_an_error(self):
        with self.assertRaisesRegex(TypeError, "two values for 'atol'"):
            self.check_grad("X", "Out", *[None] * 10, 1e-3, atol=1e-4)

    def test_eager_flags_switch_the_python_api_off(self):
        self.python_api = np.sqrt
        with self.fails("python_api"):
            self.check_output()
        self.check_output(check_eager=False)
        self.check_output(None, None, None, False, False)
        self.use_custom_device = True
        self.check_output()

    def test_prim_flags_without_a_rule(self):
        for flag in ("check_prim", "check_prim_pir"):
            with self.weak("no composite rule"):
                self.check_grad(["X"], "Out", **{flag: True})
        with self.assertRaisesRegex(ValueError, "no composite rule"):
            self.check_output(only_check_prim=True)

    def test_positions(self):
        self.op.backward(lambda dout, out, x: 2 * x * dout + 1e-4)
        shared = (["X"], "Out", None, 0.005, False, None, None, None, True, False, False, False)
        with self.weak("atol=0.001"):
            self.check_grad(*shared, 1e-3)
        with self.weak("atol=0.001"):
            self.check_grad_with_place(CPUPlace(), *shared, CPUPlace(), 1e-3)
        with self.assertRaisesRegex(ValueError, "no composite rule"):
            self.check_output(1e-5, 1e-5, None, False, True, False, False, None, False, True)
        with self.assertRaisesRegex(ValueError, "no composite rule"):
            self.check_output_with_place(CPUPlace(), 0, 0, None, False, True, False, False, True)
        with self.assertRaisesRegex(TypeError, "two values for 'check_dygraph'"):
            self.check_grad(*shared, check_dygraph=True)
        with self.assertRaisesRegex(TypeError, "too many"):
            self.check_grad(*shared, *[False] * 6)

    def test_hints(self):
        self.attrs = {**dict.fromkeys(HINTS, True), **dict.fromkeys(OFF_HINTS, False)}
        self.check_output()
        self.attrs = {"fuse_relu": True}
        with self.assertRaisesRegex(ValueError, "'fuse_relu' can only be off"):
            self.check_output()
        self.attrs = {"use_mkldn": True}
        with self.assertRaisesRegex(ValueError, "did you mean 'use_mkldnn'"):
            self.check_output()

    def test_preset_flags(self):
        self.check_output(check_prim_pir=self.check_prim_pir, check_pir_onednn=self.check_pir_onednn)

    def test_attrs_that_paddle_ignores(self):
        self.op_type, self.reference = "gather", lambda x, index: x[index]
        self.inputs, self.attrs = {"X": uniform(4, 3), "Index": np.array([2, 0])}, {"overwrite": False}
        self.assertEqual(self.check_output().status, "passed")
        self.attrs = {"overwirte": False}
        with self.assertRaisesRegex(ValueError, "did you mean 'overwrite'"):
            self.check_output()
        self.op_type, self.inputs, self.attrs = "exp", {"X": uniform(3)}, {"overwrite": False}
        with self.assertRaisesRegex(ValueError, "unknown attr 'overwrite'"):
            self.check_output()

    def test_a_hint_that_the_op_takes_reaches_it(self):
        def forward(x, *, is_test=False):
            return x * x if is_test else x

        self.attrs = {"is_test": True, "use_cudnn": True}
        for kernel in (forward, lambda *args, **kwargs: forward(*args, **kwargs)):
            self.use(kernel)
            self.assertEqual(self.check_output().status, "passed")

    def test_a_set_of_letters(self):
        self.use(np.add, lambda dout, out, x, bias: (dout, dout), ["X", "Bias"])
        self.inputs = {"X": uniform(3), "Bias": uniform(3)}
        self.check_grad(["X"], "Out", no_grad_set=set("Bias"))
        self.check_grad(["X"], "Out", no_grad_set=set("residual"))
        with self.assertRaisesRegex(ValueError, "both in"):
            self.check_grad(["Bias"], "Out", no_grad_set=set("Bias"))
        with self.assertRaisesRegex(ValueError, "unknown input 'Y'"):
            self.check_grad(["X"], "Out", no_grad_set=set("Y"))


class TestBfloat16Bits(Case):
    def test_conversion_truncates(self):
        x = np.float32([[1 + 2**-7 - 2**-20, -2.5], [np.inf, 0]]).T
        bits = convert_float_to_uint16(x)
        self.assertEqual((bits.dtype, bits.tolist()), (np.uint16, [[0x3F80, 0x7F80], [0xC020, 0]]))
        back = convert_uint16_to_float(bits)
        self.assertEqual((back.dtype, back.tolist()), (np.float32, [[1, np.inf], [-2.5, 0]]))

    @parameterized.expand([(1.5,), ([1.5],), (np.array(1.5),), (np.full((2, 0), 1.5),)])
    def test_round_trip(self, x):
        back = convert_uint16_to_float(convert_float_to_uint16(x))
        self.assertEqual((back.shape, back.tolist()), (np.shape(x), np.asarray(x).tolist()))

    @parameterized.expand([(np.uint16,), ("bfloat16",), (ml_dtypes.bfloat16,)])
    def test_bits_are_read_as_bfloat16(self, dtype):
        op, x = self.use_square(), uniform(4, 5, dtype="float32")
        self.dtype, self.inputs = dtype, {"X": convert_float_to_uint16(x)}
        for expected in (x * x, convert_float_to_uint16(x * x)):
            self.outputs = {"Out": expected}
            self.assertEqual(self.check_output().dtype, "bfloat16")
        self.assertTrue(self.is_bfloat16_op() and not self.is_float16_op())
        self.check_grad(["X"], "Out", user_defined_grads=[convert_float_to_uint16(2 * x / x.size)])
        op.backward(square_grad(2.2))
        with self.fails():
            self.check_grad(["X"], "Out")
        self.outputs = {"Out": convert_float_to_uint16(1.2 * x * x)}
        with self.fails():
            self.check_output()

    def test_expected_values_made_before_truncation(self):
        x = np.random.uniform(4, 8, 500).astype("float32")
        self.op_type, self.dtype = "exp", np.uint16
        self.inputs, self.outputs = {"X": convert_float_to_uint16(x)}, {"Out": np.exp(x)}
        self.assertEqual(self.check_output().status, "passed")

    @parameterized.expand([("uint16",), (None,), ("float32",)])
    def test_otherwise_they_are_integers(self, dtype):
        self.use_square()
        self.dtype, self.inputs, self.outputs = dtype, {"X": np.uint16([3, 200])}, {"Out": [9, 40000]}
        self.assertEqual(self.check_output().dtype, "uint16")

    def test_output_dtype(self):
        x = uniform(5, dtype="float32")
        self.use(lambda x: x.astype(ml_dtypes.bfloat16), exact=["X"])
        self.inputs, self.outputs = {"X": x}, {"Out": convert_float_to_uint16(x)}
        with self.fails():
            self.check_output()
        self.output_dtype = np.uint16
        self.check_output()

    @parameterized.expand([("Index", ()), ("Rows", ["Rows"])])
    def test_never_as_indices(self, slot, exact):
        x = uniform(4, 5)
        self.use(lambda x, rows: x[rows], inputs=["X", slot], exact=exact)
        self.dtype, self.inputs = np.uint16, {"X": convert_float_to_uint16(x), slot: np.uint16([3, 1])}
        self.outputs = {"Out": x[[3, 1]]}
        self.assertEqual(self.check_output().status, "passed")


class TestOtherMethods(Case):
    def setUp(self):
        self.op = self.use_square()
        self.x = self.inputs["X"]

    def test_only_a_check_that_uses_the_reference_reads_it(self):
        self.reference = self.x * self.x
        self.check_output_customized(lambda outs: np.testing.assert_allclose(outs[0], self.reference))
        self.assertEqual(len(self._get_gradient("X", "cpu", "Out")), 1)
        with self.weak("only one implementation"):
            self.compare_grad()
        with self.assertRaisesRegex(TypeError, "reference must be a function"):
            self.check_output()

    def test_customized_gets_the_listed_outputs_sorted_by_length(self):
        self.use(lambda x: (x, x[:2], x.sum(), x[:1]), outputs=["A", "B", "C", "D"])
        self.outputs, seen = dict.fromkeys("ABC", self.x), []
        self.check_output_customized(seen.append)
        self.check_output_customized(seen.append, custom_place=CPUPlace(), check_pir=True)
        self.check_output_with_place_customized(seen.append, CPUPlace())
        self.assertEqual([[out.shape for out in outs] for outs in seen], [[(), (2, 5), (4, 5)]] * 3)
        with self.assertRaisesRegex(AssertionError, "mine"):
            self.check_output_customized(lambda outs: self.fail("mine"))
        with self.assertRaisesRegex(ValueError, "npu"):
            self.check_output_customized(seen.append, CustomPlace())

    def test_customized_gets_bits_if_the_test_gave_bits(self):
        self.dtype, self.inputs, seen = np.uint16, {"X": convert_float_to_uint16([3.0])}, []
        self.check_output_customized(seen.extend)
        self.assertEqual((seen[0].dtype, convert_uint16_to_float(seen[0]).tolist()), (np.uint16, [9]))

    def test_inplace_output(self):
        self.outputs = {"Out": self.x**2 + 1e-4}
        self.check_inplace_output_with_place(CPUPlace(), inplace_atol=1e-3)
        with self.fails():
            self.check_inplace_output_with_place(CPUPlace())

    @parameterized.expand([(np.float32, 1e-5), (np.uint16, 0.03)])
    def test_get_gradient_and_assert_is_close(self, dtype, tolerance):
        self.dtype = dtype
        (place,) = self._get_places()
        found = self._get_gradient(["X"], place, ["Out"], None)
        self._assert_is_close([2 * self.x / 20], found, ["X"], tolerance, "on the CPU")
        with self.fails("on the CPU the gradient of X"):
            self._assert_is_close([2.2 * self.x / 20], found, ["X"], tolerance, "on the CPU")
        found = self._get_gradient(["X"], place, ["Out"], None, [self.x])
        self._assert_is_close([2 * self.x**2], found, ["X"], tolerance, "")

    def test_assert_is_close_rejects_shapes_and_nan(self):
        for wrong in (np.ones((2, 1)), [1, np.nan], [1, 1 + 1j]):
            with self.fails():
                self._assert_is_close([np.ones(2)], [wrong], ["X"], 0.1, "")


class TestHelpers(Case):
    def test_skip_check_grad_ci_records_and_skips_nothing(self):
        op = self.use_square(3)

        @skip_check_inplace_ci(reason="no in-place form")
        @skip_check_grad_ci(reason="covered elsewhere")
        class Test(OpTest):
            op_type, inputs = op.name, self.inputs

            def test(self):
                self.check_grad(["X"], "Out")

        self.assertEqual((no_gradient_reason(Test), no_gradient_reason(OpTest)), ("covered elsewhere", None))
        self.assertIn("gradient of X", problems(run_cases(Test))[0])

    def test_the_reason_is_required(self):
        for arguments, error in (((), TypeError), ((Case,), TypeError), ((" ",), ValueError)):
            with self.assertRaisesRegex(error, "reason"):
                skip_check_grad_ci(*arguments)

    def test_small_helpers(self):
        rows = randomize_probability(3, 4)
        self.assertEqual((rows.dtype, rows.shape, rows.min() > 0), (np.float32, (3, 4), True))
        np.testing.assert_allclose(rows.sum(1), 1, 1e-6)
        self.assertTrue(_set_use_system_allocator(True))
        self.assertEqual(optest.copy_bits_from_float_to_uint16(-2.5), 0xC020)
        for condition in (True, False):
            test = optest.OpTestTool.skip_if(condition, "why")(type("Test", (OpTest,), {}))
            self.assertEqual(getattr(test, "__unittest_skip__", False), condition)

    def test_a_one_line_op_test_module_has_them_all(self):
        names = {}
        exec("from optest import *", names)
        self.assertLessEqual(set(optest.compat.__all__), set(names))


REAL_FILE = """
    import numpy as np
    import paddle
    from optest import OpTest, convert_float_to_uint16

    paddle.enable_static()

    class TestMax(OpTest):
        python_api = public_python_api = paddle.max

        def setUp(self):
            self.op_type, self.place = "reduce_max", paddle.CPUPlace()
            self.init_data(np.random.random((5, 6, 10)))
            self.attrs = {"dim": [-1], "use_mkldnn": False}

        def init_data(self, x):
            self.inputs, self.outputs = {"X": x}, {"Out": x.max(-1)}

        def test_check_output(self):
            print(self.check_output_with_place(self.place, check_pir=True).implementation)
            assert not paddle.in_dynamic_mode()

        def test_check_grad(self):
            for place in self._get_places():
                self.check_grad_with_place(place, ["X"], "Out", numeric_place=paddle.CPUPlace())

    def create_test_bf16_class(parent):
        class TestBF16(parent):
            use_custom_device = True

            def init_data(self, x):
                self.dtype = np.uint16
                self.inputs = {"X": convert_float_to_uint16(x)}
                self.outputs = {"Out": convert_float_to_uint16(x.max(-1))}

        TestBF16.__name__ = parent.__name__ + "_BF16"
        globals()[TestBF16.__name__] = TestBF16

    create_test_bf16_class(TestMax)
"""


@needs("paddle")
class TestWithPaddle(unittest.TestCase):
    def test_a_whole_file(self):
        status, text = Project(self, {"test_max.py": REAL_FILE}).python("-m", "unittest", OPTEST_STRICT="1")
        self.assertEqual(status, 0, text)
        self.assertIn("Ran 4 tests", text)
        self.assertIn("numpy, python_api", text)

    def test_places(self):
        self.assertEqual(
            list(map(str, [*optest.get_places(), optest.get_device_place()])), ["Place(cpu)"] * 2
        )
        self.assertFalse(optest.is_custom_device())
        self.assertFalse(hasattr(optest.OpTestTool.skip_if_not_cpu()(lambda: 0), "__unittest_skip__"))

    def test_check_out_dtype(self):
        import paddle

        optest.check_out_dtype(paddle.flip, [([2, 3],)], ["float64", "int32"], axis=0)
        with self.assertRaisesRegex(ValueError, "equal gives bool for float32 inputs"):
            optest.check_out_dtype(paddle.equal, [([2], "float32"), ([2],)], ["float32"], target_index=1)
        self.assertTrue(paddle.in_dynamic_mode())

    def test_static_guard(self):
        import paddle

        with paddle_static_guard():
            self.assertFalse(paddle.in_dynamic_mode())
        self.assertTrue(paddle.in_dynamic_mode())


class TestCustomPlace(Case):
    def test_error_unless_the_reference_stands_in(self):
        self.use_square()
        with self.assertRaisesRegex(ValueError, "can run on npu"):
            self.check_grad_with_place(CustomPlace(), ["X"], "Out")
        os.environ["OPTEST_PLACE"] = "reference"
        with self.weak("stood in"):
            self.check_grad_with_place(place=CustomPlace(), inputs_to_check=["X"], output_names="Out")
