import functools
import importlib

import numpy as np
from parameterized import parameterized

from optest import CheckError, OpTest, WeakCheckWarning, register_op
from optest.backends.detect import framework_of
from tests.backends.helpers import Strict, uniform
from tests.support.cases import statuses
from tests.support.markers import needs

X = uniform(4, 5, 6)


@register_op("python_api_affine", ["X"])
def affine(x, *, gain=1.0, shift=0.0):
    return x * gain + shift


@affine.backward
def affine_grad(dout, out, x, *, gain):
    return dout * gain


def resolve(path):
    root, *steps = path.split(".")
    return functools.reduce(getattr, steps, importlib.import_module(root))


class ApiCase(Strict, OpTest):
    def declare(self, op_type, api, inputs=None, **attrs):
        self.op_type, self.python_api, self.attrs = op_type, api, attrs
        self.inputs = inputs or {"X": X}

    def assert_ran(self, result):
        self.assertEqual(statuses(result).get("python_api"), "passed")

    def check(self, output="Out"):
        self.assert_ran(self.check_output())
        name, first = next(iter(self.inputs.items()))
        self.assert_ran(self.check_grad([first[0][0] if isinstance(first, list) else name], output))


class EveryFramework:
    """``functions`` has the framework's function for each op."""

    @parameterized.expand(
        [
            ("default_axis_is_the_ops", "reduce_max", None, {}),
            ("axes", "reduce_max", None, {"dim": [0, -1], "keep_dim": True}),
            ("reduce_all", "reduce_max", None, {"reduce_all": True, "dim": [1]}),
            ("empty_dim", "reduce_sum", None, {"dim": [], "keep_dim": True}),
            ("zero_d", "reduce_sum", {"X": np.array(1.5)}, {}),
            ("one_axis", "reduce_prod", None, {"dim": [1]}),
            ("all_of_prod", "reduce_prod", {"X": X[0, :2]}, {"reduce_all": True}),
            ("default_slope_is_the_ops", "leaky_relu", None, {}),
            ("exact_gelu", "gelu", None, {}),
            ("tanh_gelu", "gelu", None, {"approximate": True}),
            ("factor", "pow", None, {"factor": 3.0}),
            ("permutation", "transpose2", None, {"axis": [1, 2, 0]}),
            ("copied_size", "reshape2", None, {"shape": [0, -1]}),
            ("mirror_input", "reshape2", {"X": X, "Shape": np.array([2, 60])}, {"shape": [-1]}),
            ("all_unit_axes", "squeeze2", {"X": X[None, :, :1]}, {}),
            ("list_input", "concat", {"X": [("a", X), ("b", X + 1)]}, {"axis": 1}),
            ("list_output", "split", None, {"sections": [1, -1, 2], "axis": 2}),
            ("paddings", "pad", None, {"paddings": [0, 1, 2, 0, 1, 3]}),
            ("implied_by_the_name", "tril_triu", None, {"lower": True, "diagonal": 1}),
            ("harmless_attr", "elementwise_add", {"X": X, "Y": X[0]}, {"axis": 1}),
        ]
    )
    def test_mapping(self, _, op_type, inputs, attrs):
        self.declare(op_type, resolve(self.functions[op_type]), inputs, **attrs)
        self.check()

    def test_attr_that_cannot_be_mapped(self):
        self.declare(
            "elementwise_add", resolve(self.functions["elementwise_add"]), {"X": X, "Y": X[:, 0, 0]}, axis=0
        )
        with self.assertRaisesRegex(ValueError, "no parameter for the attr axis=0"):
            self.check_output()

    def test_wrong_function(self):
        self.declare("reduce_max", resolve(self.functions["reduce_sum"]))
        with self.assertRaisesRegex(CheckError, "python_api"):
            self.check_output()

    def test_wrong_gradient(self):
        self.declare("python_api_affine", lambda x, gain: (x + self.stop(x)) * gain / 2, gain=3.0)
        self.python_api_framework = self.framework
        self.check_output()
        with self.assertRaisesRegex(CheckError, "python_api"):
            self.check_grad(["X"], "Out")

    def test_framework_is_told(self):
        module, function = importlib.import_module(self.framework), resolve(self.functions["reduce_max"])
        helper = lambda x: function(x, np.newaxis)
        from_globals = eval("lambda x: x * 2", {"library": module, "np": np})
        for api in (function, functools.partial(function), helper, lambda x: helper(x), from_globals):
            self.assertEqual(framework_of(api), self.framework)


@needs("torch")
class TestTorch(EveryFramework, ApiCase):
    framework = "torch"
    functions = {
        "reduce_max": "torch.amax",
        "reduce_sum": "torch.sum",
        "reduce_prod": "torch.prod",
        "leaky_relu": "torch.nn.functional.leaky_relu",
        "gelu": "torch.nn.functional.gelu",
        "pow": "torch.pow",
        "transpose2": "torch.permute",
        "reshape2": "torch.reshape",
        "squeeze2": "torch.squeeze",
        "concat": "torch.cat",
        "split": "torch.split",
        "pad": "torch.nn.functional.pad",
        "tril_triu": "torch.tril",
        "elementwise_add": "torch.add",
    }

    def stop(self, x):
        return x.detach()

    @parameterized.expand(["torch.max", "torch.Tensor.amax", "torch.ops.aten.amax"])
    def test_other_spellings(self, path):
        self.declare("reduce_max", resolve(path), dim=[1])
        self.check()

    def test_input_after_an_attr(self):
        self.declare(
            "index_select", resolve("torch.index_select"), {"X": X, "Index": np.array([1, 1, 3])}, dim=1
        )
        self.check()

    def test_only_the_first_output(self):
        inputs = {"X": X, "Bias": uniform(6, seed=1)}
        self.declare(
            "layer_norm", resolve("torch.nn.functional.layer_norm"), inputs, begin_norm_axis=2, epsilon=0.1
        )
        self.check("Y")

    def test_running_statistics_may_be_updated(self):
        inputs = {
            "X": X,
            "Scale": uniform(5),
            "Bias": uniform(5),
            "Mean": np.zeros(5),
            "Variance": np.ones(5),
        }
        self.declare("batch_norm", resolve("torch.nn.functional.batch_norm"), inputs)
        self.check("Y")


@needs("jax")
class TestJax(EveryFramework, ApiCase):
    framework = "jax"
    functions = {
        "reduce_max": "jax.numpy.max",
        "reduce_sum": "jax.numpy.sum",
        "reduce_prod": "jax.numpy.prod",
        "leaky_relu": "jax.nn.leaky_relu",
        "gelu": "jax.nn.gelu",
        "pow": "jax.numpy.power",
        "transpose2": "jax.numpy.transpose",
        "reshape2": "jax.numpy.reshape",
        "squeeze2": "jax.numpy.squeeze",
        "concat": "jax.numpy.concatenate",
        "split": "jax.numpy.split",
        "pad": "jax.numpy.pad",
        "tril_triu": "jax.numpy.tril",
        "elementwise_add": "jax.numpy.add",
    }

    def stop(self, x):
        return resolve("jax.lax.stop_gradient")(x)


@needs("paddle")
class TestPaddle(EveryFramework, ApiCase):
    framework = "paddle"
    functions = {
        "reduce_max": "paddle.max",
        "reduce_sum": "paddle.sum",
        "reduce_prod": "paddle.prod",
        "leaky_relu": "paddle.nn.functional.leaky_relu",
        "gelu": "paddle.nn.functional.gelu",
        "pow": "paddle.pow",
        "transpose2": "paddle.transpose",
        "reshape2": "paddle.reshape",
        "squeeze2": "paddle.squeeze",
        "concat": "paddle.concat",
        "split": "paddle.split",
        "pad": "paddle.nn.functional.pad",
        "tril_triu": "paddle.tril",
        "elementwise_add": "paddle.add",
    }

    def stop(self, x):
        return x.detach()

    def test_wrapper(self):
        import paddle

        def total(x, axis=None, out_dtype=None, keepdim=False):
            return paddle.sum(x, axis, keepdim=keepdim)

        for attrs in ({"dim": [1, 2], "keep_dim": True}, {"reduce_all": True}):
            self.declare("reduce_sum", total, **attrs)
            self.check()

    def test_uint16_stays_an_integer_where_paddle_does_not_run(self):
        u = np.uint16([20000, 7])
        self.declare("elementwise_add", resolve("paddle.add"), {"X": u, "Y": u})
        self.outputs = {"Out": u + u}
        self.assertEqual(self.check_output(check_dygraph=False).dtype, "uint16")

    def test_paddles_order_is_the_last_resort(self):
        import paddle

        self.declare("scale", lambda x, b: paddle.add(x, paddle.full([], b, x.dtype)), bias=2.0)
        self.check()
        self.declare(
            "elementwise_add", lambda x, y, gain=1: paddle.add(x, y) * gain, {"X": X, "Y": X[0, 0]}, axis=2
        )
        self.check()

    def test_an_unset_dtype_is_none(self):
        import paddle

        for api in (
            lambda x, out_dtype=None: paddle.sum(x, 0, out_dtype),
            lambda x, out_dtype: x.sum(0, out_dtype),
        ):
            self.declare("reduce_sum", api)
            self.python_api_framework = "paddle"
            self.check()

    @parameterized.expand(
        [
            (
                "tensors",
                lambda x, axes, StartsTensor=None, EndsTensor=None: (x, axes, StartsTensor, EndsTensor),
            ),
            ("position", lambda x, a, b=(), c=(): (x, a, b, c)),
        ]
    )
    def test_list_slots(self, _, arguments):
        import paddle

        api = functools.wraps(arguments)(lambda *a, **k: paddle._C_ops.slice(*arguments(*a, **k), [], []))
        starts = [("first", np.int32([1])), ("second", np.int32([2]))]
        self.declare(
            "slice", api, {"Input": X, "StartsTensorList": starts}, axes=[0, 2], starts=[-1, -1], ends=[3, 5]
        )
        self.check()

    def test_an_ignored_attr_reaches_the_function(self):
        inputs = {"Input": X, "Index": np.ones((2, 1, 3), int), "Value": X[:2, :1, :3] + 1}
        self.declare("put_along_axis", resolve("paddle.put_along_axis"), inputs, Axis=1, broadcast=False)
        self.assert_ran(self.check_output())

    def test_only_check_prim_with_no_rule(self):
        self.declare("elu", resolve("paddle.tanh"))
        with self.assertWarnsRegex(WeakCheckWarning, "no composite rule"):
            self.assertEqual(self.check_grad("X", "Out", only_check_prim=True).implementation, "python_api")

    def test_order_of_the_outputs(self):
        api = functools.partial(
            resolve("paddle.nn.functional.softmax_with_cross_entropy"), return_softmax=True
        )
        self.declare(
            "softmax_with_cross_entropy", api, {"Logits": X[0], "Label": np.array([[0], [5], [2], [2], [1]])}
        )
        self.python_out_sig = ["Loss", "Softmax"]
        self.check("Loss")
        self.python_out_sig = ["Softmax", "Loss"]
        with self.assertRaises(CheckError):
            self.check_output()

    def test_dtype_code(self):
        self.declare("cast", resolve("paddle.cast"), in_dtype=6, out_dtype=5)
        self.assert_ran(self.check_output())


class TestNumpy(ApiCase):
    def test_output_only(self):
        self.declare("reduce_max", np.max, dim=[0, 2], keep_dim=True)
        self.assert_ran(self.check_output())
        self.check_grad(["X"], "Out")
        self.python_api = np.min
        with self.assertRaisesRegex(CheckError, "python_api"):
            self.check_output()

    @parameterized.expand(
        [
            ("by_name", lambda x, shift, gain: np.add(x * gain, shift)),
            ("in_order", lambda x, a, b: np.add(x * a, b)),
            ("keywords", lambda *inputs, **attrs: np.add(inputs[0] * attrs["gain"], attrs["shift"])),
        ]
    )
    def test_wrapper(self, _, api):
        self.declare("python_api_affine", api, gain=3.0, shift=0.5)
        self.assert_ran(self.check_output())

    def test_a_wrapper_keeps_its_own_default(self):
        self.declare(
            "python_api_affine", lambda x, gain="unset": np.multiply(x, 1 if gain == "unset" else -gain)
        )
        self.assert_ran(self.check_output())
        self.attrs = {"gain": 1.0}
        with self.assertRaisesRegex(CheckError, "python_api"):
            self.check_output()
        self.declare("python_api_affine", lambda x, gain=2.0: np.multiply(x, gain))
        with self.assertRaisesRegex(CheckError, "keeps its default gain=2.0, where the op's is gain=1.0"):
            self.check_output()

    @parameterized.expand(
        [
            ("lost_attr", {"python_api": np.positive}, ValueError, "gain=3.0, which changes the result"),
            (
                "extra",
                {"python_api": lambda x, gain, mode: np.exp(x)},
                ValueError,
                "needs the argument 'mode'",
            ),
            (
                "unclear",
                {"python_api": eval("lambda x, gain: x * gain", {})},
                ValueError,
                "python_api_framework",
            ),
            ("framework", {"python_api_framework": "pytorch"}, ValueError, "did you mean 'torch'"),
            ("out_sig", {"python_out_sig": ["out"]}, ValueError, "did you mean 'Out'"),
            ("string", {"python_api": "np.multiply"}, TypeError, "python_api must be"),
        ]
    )
    def test_bad_declaration(self, _, changes, kind, message):
        self.declare("python_api_affine", lambda x, gain: np.multiply(x, gain), gain=3.0)
        vars(self).update(changes)
        with self.assertRaisesRegex(kind, message):
            self.check_output()
