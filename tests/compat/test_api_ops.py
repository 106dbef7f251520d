"""Ops that have no NumPy kernel, and that a test defines by its python_api."""

import importlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from parameterized import parameterized

from optest import convert_float_to_uint16, gradcheck, list_ops, register_op
from tests.compat.test_python_api import resolve
from tests.support.cases import Case, uniform
from tests.support.markers import needs
from tests.support.properties import seeded_examples


class ApiOpCase(Case):
    def declare(self, op_type, api, inputs, outputs=None, **attrs):
        self.assertNotIn(op_type, list_ops())
        self.op_type, self.python_api, self.inputs, self.attrs = op_type, api, inputs, attrs
        self.outputs = outputs if outputs is None or isinstance(outputs, dict) else {"Out": outputs}

    def assert_passed(self, result):
        self.assertEqual((result.implementation, result.status), ("python_api", "passed"))
        self.assertTrue(all(result.verified.values()))


class EveryFramework:
    def setUp(self):
        self.library = importlib.import_module(self.module)
        self.x, self.y = uniform(2, 3), uniform(3, 2)

    @parameterized.expand(["float64", "float32"])
    def test_outputs_and_gradients(self, dtype):
        self.declare("kron", self.library.kron, {"X": self.x, "Y": self.y}, np.kron(self.x, self.y))
        self.dtype = dtype
        self.assert_passed(self.check_output(check_prim=True))
        self.assert_passed(self.check_grad(["X", "Y"], "Out"))

    def test_wrong_output(self):
        self.declare("kron", self.library.kron, {"X": self.x, "Y": self.y}, np.kron(self.y, self.x))
        with self.fails("python_api.*Out is wrong"):
            self.check_output()

    def test_wrong_gradient(self):
        wrong = lambda x, y: self.library.kron(x, 1.001 * y - 0.001 * self.stop(y))
        self.declare("kron", wrong, {"X": self.x, "Y": self.y}, np.kron(self.x, self.y))
        self.python_api_framework = self.framework
        self.assert_passed(self.check_output())
        self.assert_passed(self.check_grad("X", "Out"))
        with self.fails("the gradient of Y is wrong"):
            self.check_grad(["X", "Y"], "Out")

    def test_attrs(self):
        expected = np.roll(self.x, 1, 1)
        self.declare(
            "roll", self.library.roll, {"X": self.x}, expected, axis=[1], shifts=[1], use_mkldnn=False
        )
        self.assert_passed(self.check_output())
        self.attrs = {"axsi": [1], "shifts": [1]}
        with self.assertRaisesRegex(ValueError, "axsi"):
            self.check_grad("X", "Out")

    def test_a_reference_or_nothing(self):
        self.declare("cosh", self.library.cosh, {"X": self.x})
        with self.weak("the formula was not checked"):
            self.check_output()
        self.reference = np.cosh
        self.assert_passed(self.check_output())
        self.reference = np.sinh
        with self.fails():
            self.check_output()

    def test_the_other_checks(self):
        self.declare("cosh", self.library.cosh, {"X": self.x}, np.cosh(self.x))
        self.check_output_customized(lambda outs: np.testing.assert_allclose(outs[0], np.cosh(self.x)))
        np.testing.assert_allclose(self._get_gradient("X", "cpu", "Out")[0], np.sinh(self.x) / 6)
        self.declare("expm1_squared", lambda x: (self.library.exp(x) - 1) ** 2, {"X": self.x})
        self.python_api_framework = self.framework
        self.assertEqual(self.check_double_grad("X", "Out").status, "passed")

    def test_no_flag_turns_off_all_that_can_run(self):
        self.declare("cosh", self.library.cosh, {"X": self.x}, np.sinh(self.x))
        self.use_custom_device = True
        with self.fails("the test turns python_api off"):
            self.check_output(check_dygraph=False, only_check_prim=True)


@needs("torch")
class TestTorch(EveryFramework, ApiOpCase):
    framework = module = "torch"

    def stop(self, x):
        return x.detach()

    def test_an_output_that_is_not_returned(self):
        outputs = {"Out": np.cosh(self.x), "Slope": np.sinh(self.x)}
        self.declare("cosh_and_slope", self.library.cosh, {"X": self.x}, outputs)
        with self.weak("no implementation gives Slope"):
            self.check_output()
        self.assert_passed(self.check_output(no_check_set=["Slope"]))
        with self.weak("no implementation gives Slope"):
            self.check_grad("X", ["Out", "Slope"])

    def test_with_no_outputs_all_that_it_returns_is_checked(self):
        self.declare("pair", lambda x: (self.library.sin(x), 2 * x - x.detach()), {"X": self.x})
        self.python_api_framework = "torch"
        with self.fails("the gradient of X is wrong"):
            self.check_grad("X", "Out")

    def test_plain_lists(self):
        self.declare("joined", self.library.cat, {"X": [self.x, self.y.T[:1]]}, np.r_[self.x, self.y.T[:1]])
        self.assert_passed(self.check_output())
        self.declare("rows", self.library.unbind, {"X": self.x}, list(self.x))
        self.assert_passed(self.check_output())

    def test_a_hint_that_the_function_takes_reaches_it(self):
        api = lambda x, is_test=False: x if is_test else self.library.zeros_like(x)
        self.declare("masking", api, {"X": self.x}, self.x, is_test=True)
        self.python_api_framework = "torch"
        self.assert_passed(self.check_output())

    @needs("paddle")
    def test_paddle_knows_the_order(self):
        importlib.import_module("paddle")
        self.declare("kron", self.library.kron, {"Y": self.y, "X": self.x}, np.kron(self.x, self.y))
        self.assert_passed(self.check_output())


@needs("jax")
class TestJax(EveryFramework, ApiOpCase):
    framework, module = "jax", "jax.numpy"

    def stop(self, x):
        return resolve("jax.lax.stop_gradient")(x)


@needs("paddle")
class TestPaddle(EveryFramework, ApiOpCase):
    framework = module = "paddle"

    def stop(self, x):
        return x.detach()

    def test_paddle_knows_the_order(self):
        import paddle

        a, b, c = uniform(3, 2, 2)
        api = lambda p, q, r, s=1.0, t=1.0: paddle.addmm(p, q, r, s, t)
        self.declare("addmm", api, {"Y": c, "X": b, "Input": a}, 2 * a + 0.5 * b @ c, Alpha=0.5, Beta=2.0)
        self.assert_passed(self.check_output())

    def test_misspelt_names(self):
        self.declare("trace", self.library.trace, {"input": self.x}, np.trace(self.x))
        with self.assertRaisesRegex(ValueError, "did you mean 'Input'"):
            self.check_output()
        self.inputs = {}
        with self.assertRaisesRegex(ValueError, "input 'Input' .* is missing"):
            self.check_output()
        self.inputs, self.attrs = {"Input": self.x}, {"ofset": 0}
        with self.assertRaisesRegex(ValueError, "did you mean 'offset'"):
            self.check_output()
        self.attrs, self.python_out_sig = {}, ["out"]
        with self.assertRaisesRegex(ValueError, "did you mean 'Out'"):
            self.check_output()

    def test_an_attr_that_the_function_lacks(self):
        import paddle

        self.declare("trace", lambda x: paddle.trace(x), {"Input": self.x}, np.trace(self.x, 1), offset=1)
        with self.fails("no parameter for the attr offset=1"):
            self.check_output()
        with self.weak("no parameter for the attr offset=1"):
            self.check_grad("Input", "Out")

    def test_a_position_gives_way_to_a_name(self):
        attrs = {"porder": 3.0, "axis": 1, "epsilon": 1e-12}
        self.declare("p_norm", self.library.linalg.norm, {"X": self.x}, np.linalg.norm(self.x, 3, 1), **attrs)
        self.dtype = "float32"
        self.assert_passed(self.check_output())

    def test_a_tensor_for_an_attr(self):
        inputs = {"X": self.x, "ShiftsTensor": np.array([1, 2])}
        self.declare(
            "roll", self.library.roll, inputs, np.roll(self.x, (1, 2), (0, 1)), shifts=[0], axis=[0, 1]
        )
        self.assert_passed(self.check_output())
        sizes = [("rows", np.int32([1])), ("columns", np.int32([2]))]
        inputs = {"X": self.x, "ShapeTensor": sizes}
        self.declare("crop_tensor", self.library.crop, inputs, self.x[1:, 1:], offsets=[1, 1], shape=[0, 0])
        self.assert_passed(self.check_output())

    def test_no_inputs(self):
        self.declare("eye", self.library.eye, {}, np.eye(3, 4), num_rows=3, num_columns=4, dtype=6)
        del self.inputs
        self.assertEqual(self.check_output().verified, {"Out": 12})

    def test_lists_and_an_output_with_no_cotangent(self):
        import paddle

        a, b = uniform(3), uniform(4)
        outputs = {"Out": list(zip("pq", np.meshgrid(a, b, indexing="ij"), strict=True))}
        self.declare("meshgrid", lambda x: paddle.meshgrid(*x), {"X": [("a", a), ("b", b)]}, outputs)
        self.assert_passed(self.check_output())
        self.assert_passed(self.check_grad("a", "p"))

    def test_a_list_of_one_is_a_tensor_for_a_wrapper(self):
        api = lambda x: resolve("paddle.meshgrid")([x, x])[0][:, 0]
        self.declare("meshgrid", api, {"X": [("a", self.x[0])]}, {"Out": [("p", self.x[0])]})
        self.python_api_framework, self.python_out_sig = "paddle", ["p"]
        self.assert_passed(self.check_output())

    @parameterized.expand([(None,), (["Out"],)])
    def test_an_update_in_place(self, out_sig):
        import paddle

        def step(param, rate, grad):
            paddle._C_ops.sgd_(param, rate, grad, None, False)

        inputs = {"Param": self.x, "Grad": self.y.T.copy(), "LearningRate": np.array([0.5])}
        self.declare("sgd", step, inputs, {"ParamOut": self.x - 0.5 * self.y.T})
        self.python_out_sig = out_sig
        self.assert_passed(self.check_output())
        self.outputs = {"ParamOut": self.x}
        with self.fails("ParamOut is wrong"):
            self.check_output()
        self.python_api, self.python_out_sig = lambda param, rate, grad: paddle.neg(param), ["ParamOtu"]
        with self.assertRaisesRegex(ValueError, "did you mean 'ParamOut'"):
            self.check_grad("Param", "ParamOut")

    def test_an_op_that_works_only_in_place(self):
        import paddle

        def unscale(x, scale):
            (out,), found = paddle._C_ops.check_finite_and_unscale_([x], scale)
            return out, found

        inputs = {"X": [("x0", self.x)], "Scale": np.array([4.0])}
        self.declare("check_finite_and_unscale", unscale, inputs, {"Out": [("out0", self.x / 4)]})
        self.python_out_sig = ["out0", "FoundInfinite"]
        self.assert_passed(self.check_output())

    def test_an_overwritten_input_has_no_gradient(self):
        self.declare("exponential", resolve("paddle.tensor.exponential_"), {"X": self.x})
        with self.weak("do not change with X"):
            self.check_grad("X", "Out")
        x = self.library.to_tensor(self.x, stop_gradient=False)
        with self.weak("do not change with x"):
            gradcheck(lambda x: self.python_api(x), x)

    def test_sequence_tensors(self):
        lods = []

        def api(x):
            lods.append(x.get_tensor().lod())
            return resolve("paddle.cosh")(x)

        self.declare("cosh", api, {"X": (self.y, [[1, 2]])}, {"Out": (np.cosh(self.y), [[1, 2]])})
        self.python_api_framework = "paddle"
        self.assert_passed(self.check_output())
        self.assertEqual(lods[0], [[0, 1, 3]])

    def test_uint16_is_always_bfloat16(self):
        bits = convert_float_to_uint16(self.x)
        self.declare("assign", self.library.assign, {"X": bits}, bits)
        self.assertEqual(self.check_output().dtype, "bfloat16")

    def test_an_output_in_no_grad_set(self):
        self.declare("cosh", self.library.cosh, {"X": self.x})
        self.assert_passed(self.check_grad("X", "Out", no_grad_set=["Out"]))

    def test_static_mode_is_kept(self):
        self.library.enable_static()
        self.addCleanup(self.library.disable_static)
        self.declare("cosh", self.library.cosh, {"X": self.x}, np.cosh(self.x))
        self.assert_passed(self.check_output())
        self.assertFalse(self.library.in_dynamic_mode())


class TestNumpy(ApiOpCase):
    @seeded_examples(25)
    @given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(-3, 3), st.data())
    def test_any_shape_axis_and_dtype(self, shape, shift, data):
        axis = data.draw(st.integers(-len(shape), len(shape) - 1))
        x = 1 + np.arange(np.prod(shape)).reshape(shape)
        x = x.astype(data.draw(st.sampled_from(["float64", "float32", "float16", "int32"])))
        self.declare("roll_numpy", np.roll, {"X": x}, np.roll(x, shift, axis), axis=axis, shift=shift)
        self.assert_passed(self.check_output())
        self.outputs = {"Out": -self.outputs["Out"]}
        with self.fails():
            self.check_output()

    def test_with_no_function_it_is_an_error(self):
        self.op_type, self.inputs = "kron", {"X": uniform(2), "Y": uniform(2)}
        with self.assertRaisesRegex(ValueError, "unknown op 'kron'"):
            self.check_output()

    def test_it_has_no_gradient(self):
        self.declare("cosh", np.cosh, {"X": uniform(3)})
        with self.assertRaisesRegex(ValueError, "has no autograd"):
            self.check_grad("X", "Out")

    def test_a_slip_for_an_op_of_the_users(self):
        register_op("my_hyperbolic_cosine", ["X"], replace=True)(np.sinh)
        x = uniform(3)
        self.declare("my_hyperbolic_cosin", np.cosh, {"X": x}, np.cosh(x))
        with self.weak("did you mean 'my_hyperbolic_cosine'"):
            self.check_output()

    def test_a_slip_for_a_built_in_or_an_output(self):
        x = uniform(3)
        self.declare("sofmax", np.cosh, {"X": x}, np.cosh(x))
        with self.weak("did you mean 'softmax'"):
            self.check_output()
        self.python_out_sig = ["out"]
        with self.assertRaisesRegex(ValueError, "did you mean 'Out'"):
            self.check_output()

    def test_attrs_arrive_as_they_are(self):
        x = uniform(3, 3)
        self.declare("sorted", np.sort, {"X": x}, np.sort(x, None), axis=None)
        self.assert_passed(self.check_output())
        self.declare("contracted", np.tensordot, {"X": x, "Y": x}, np.trace(x @ x), axes=[[0, 1], [1, 0]])
        self.assert_passed(self.check_output())

    def test_a_sequence_tensor_needs_paddle(self):
        self.declare("cosh", np.cosh, {"X": (uniform(3), [[1, 2]])})
        with self.assertRaisesRegex(TypeError, "sequence tensor"):
            self.check_output()
