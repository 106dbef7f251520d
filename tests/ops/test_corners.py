"""Direct calls: 0-d and empty arrays, extreme values, dtypes, and bad input."""

import math
import unittest
import warnings

import numpy as np
from parameterized import parameterized

from optest.core.dtypes import BFLOAT16, is_floating
from optest.core.op import Parameters
from optest.ops import BUILTINS
from optest.ops._math import erfc
from tests.ops.table import StrictTest
from tests.ops.test_catalogue import CASES

OPS = BUILTINS
FIRST_CASES = list({case.op: case for case in reversed(CASES)}.items())
INDEX = np.zeros(0, np.int64)
ones = lambda *shape: np.ones(shape, np.float32)


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(function, item) for item in value)
    return None if value is None else function(value)


def run(name, *inputs, **attrs):
    """An op's result, and its gradients for a cotangent of ones. A warning is an error."""
    op = OPS[name]
    inputs += (None,) * (len(op.inputs) - len(inputs))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = op(*inputs, **attrs)
        if op.backward_kernel is None:
            return out, None
        named = Parameters.of(op.backward_kernel, len(inputs) + 2).pick(op.bind_attrs(attrs))
        return out, op.backward_kernel(mapped(np.ones_like, out), out, *inputs, **named)


def arguments(case, dtype):
    drawn = case.draw(dtype)
    values = (drawn.get(slot.name) for slot in OPS[case.op].inputs)
    return [[array for _, array in value] if isinstance(value, list) else value for value in values]


class TestEveryOp(StrictTest):
    @parameterized.expand(FIRST_CASES)
    def test_16_bits_are_float32_rounded_once(self, name, case):
        for dtype in (np.dtype(np.float16), BFLOAT16):
            inputs = arguments(case, dtype)
            wide = mapped(lambda x, half=dtype: x.astype(np.float32) if x.dtype == half else x, inputs)
            results = (leaves(run(name, *values, **case.attrs)) for values in (inputs, wide))
            for narrow, full in zip(*results, strict=True):
                self.assertEqual(narrow.tobytes(), full.astype(narrow.dtype).tobytes())

    @parameterized.expand(FIRST_CASES)
    def test_arguments_are_neither_written_nor_returned(self, name, case):
        inputs = arguments(case, "float32")
        for x in leaves(inputs):
            x.setflags(write=False)
        for out in leaves(run(name, *inputs, **case.attrs)[0]):
            self.assertIsInstance(out, np.ndarray)
            self.assertTrue(out.flags.writeable)
            self.assertFalse(any(np.shares_memory(out, x) for x in leaves(inputs)))


POINTWISE = [name for name, case in FIRST_CASES if list(case.inputs) == ["X"] and len(OPS[name].outputs) == 1]
NEEDS_AXES = (
    "pad",
    "flip",
    "tile",
    "expand_v2",
    "tril_triu",
    "split",
    "pool2d",
    "concat",
    "stack",
    "sum",
    "cast",
)
POINTWISE = sorted(set(POINTWISE) - {*NEEDS_AXES, "arg_max", "clip", "rope"})

SCALARS = [
    *((name, [ones()], {}, ()) for name in POINTWISE),
    *((f"elementwise_{name}", [ones(), ones()], {}, ()) for name in ("add", "div", "max", "pow")),
    ("elementwise_mul", [ones(), ones(2, 3)], {}, (2, 3)),
    ("reduce_max", [ones()], {"dim": [-1], "keep_dim": True}, ()),
    ("cumsum", [ones()], {"flatten": True}, (1,)),
    ("clip", [ones()], {"min": 0, "max": 2}, ()),
    ("cast", [ones()], {"in_dtype": 5, "out_dtype": 4}, ()),
    ("sum", [[ones(), ones()]], {}, ()),
    ("stack", [[ones(), ones()]], {}, (2,)),
    ("where", [np.array(True), ones(), ones()], {}, ()),
    ("reshape2", [ones()], {"shape": [-1, 1]}, (1, 1)),
    ("reshape2", [ones(1)], {}, ()),
    ("squeeze2", [ones()], {"axes": [0]}, ()),
    ("unsqueeze2", [ones()], {"axes": [-1]}, (1,)),
    ("transpose2", [ones()], {"axis": []}, ()),
    ("flip", [ones()], {"axis": []}, ()),
    ("pad", [ones()], {"paddings": []}, ()),
    ("tile", [ones()], {}, ()),
    ("tile", [ones()], {"repeat_times": [2, 3]}, (2, 3)),
    ("expand_v2", [ones()], {"shape": [2]}, (2,)),
    ("top_k_v2", [ones()], {}, ()),
    ("arg_max", [ones()], {"axis": 0}, ()),
    ("gather", [ones(3), np.array(1)], {}, ()),
    ("take_along_axis", [ones(), np.array(0)], {"Axis": 0}, ()),
    ("put_along_axis", [ones(), np.array(0), ones()], {"Axis": 0}, ()),
    ("lookup_table_v2", [np.array(1), ones(3, 2)], {}, (2,)),
    ("huber_loss", [ones(), ones()], {"delta": 1}, ()),
    ("sigmoid_cross_entropy_with_logits", [ones(), ones()], {}, ()),
    ("dropout", [ones()], {}, ()),
]
COLLAPSED = {"mean": (), "logsumexp": ()} | {name: (0,) for name in POINTWISE if name.startswith("reduce")}
EMPTY = [
    *((name, [ones(3, 0)], {}, COLLAPSED.get(name, (3, 0))) for name in POINTWISE),
    *((name, [ones(0, 3)], {}, (3,)) for name in ("reduce_sum", "reduce_prod", "reduce_mean")),
    ("elementwise_mul", [ones(0, 3), ones(1, 3)], {}, (0, 3)),
    ("matmul_v2", [ones(2, 0), ones(0, 3)], {}, (2, 3)),
    ("mul", [ones(0, 2, 2), ones(4, 3)], {}, (0, 3)),
    ("reshape2", [ones(0, 3)], {"shape": [3, 0]}, (3, 0)),
    ("reshape2", [ones(0, 6)], {"shape": [-1, 2]}, (0, 2)),
    ("tile", [ones(0, 2)], {"repeat_times": [2, 3]}, (0, 6)),
    ("tile", [ones(2)], {"repeat_times": [0]}, (0,)),
    ("expand_v2", [ones(1)], {"shape": [2, 0]}, (2, 0)),
    ("concat", [[ones(0, 2), ones(3, 2)]], {}, (3, 2)),
    ("split", [ones(3)], {"sections": [0, 3]}, (0,)),
    ("slice", [ones(3)], {"axes": [0], "starts": [2], "ends": [1]}, (0,)),
    ("pad", [ones(0)], {"paddings": [1, 1]}, (2,)),
    ("gather", [ones(3, 2), INDEX], {}, (0, 2)),
    ("gather_nd", [ones(3, 2), INDEX.reshape(0, 1)], {}, (0, 2)),
    ("scatter", [ones(3, 2), INDEX, ones(0, 2)], {}, (3, 2)),
    ("scatter_add", [ones(3, 2), INDEX, ones(0, 2)], {}, (3, 2)),
    ("take_along_axis", [ones(3), INDEX], {"Axis": 0}, (0,)),
    *(
        ("put_along_axis", [ones(n), INDEX, ones(0)], {"Axis": 0, "Reduce": mode}, (n,))
        for n in (0, 3)
        for mode in ("assign", "mul", "mean", "amax")
    ),
    ("lookup_table_v2", [INDEX, ones(3, 2)], {}, (0, 2)),
    ("top_k_v2", [ones(0, 3)], {"k": 2}, (0, 2)),
    ("softmax_with_cross_entropy", [ones(0, 3), INDEX.reshape(0, 1)], {}, (0, 3)),
    ("onehot_cross_entropy", [ones(0, 3), INDEX], {}, (0,)),
    ("sigmoid_cross_entropy_with_logits", [ones(0), ones(0)], {"normalize": True}, (0,)),
    ("layer_norm", [ones(0, 3), ones(3), ones(3)], {}, (0, 3)),
    ("group_norm", [ones(0, 4, 2), ones(4), ones(4)], {"groups": 2}, (0, 4, 2)),
    ("batch_norm", [ones(0, 3), ones(3), ones(3), ones(3), ones(3)], {"is_test": True}, (0, 3)),
    ("rms_norm", [ones(0, 3), ones(3)], {}, (0, 3)),
    ("conv2d", [ones(0, 2, 4, 4), ones(3, 2, 2, 2)], {}, (0, 3, 3, 3)),
    ("pool2d", [ones(0, 2, 4, 4)], {"ksize": [2, 2], "pooling_type": "max"}, (0, 2, 3, 3)),
    ("scaled_dot_product_attention", [ones(2, 3, 4), ones(2, 0, 4), ones(2, 0, 5)], {}, (2, 3, 5)),
    ("rope", [ones(2, 0, 4)], {}, (2, 0, 4)),
    ("swiglu", [ones(0, 4)], {}, (0, 2)),
]


class TestDegenerateShapes(StrictTest):
    @parameterized.expand(SCALARS + EMPTY)
    def test_shapes(self, name, inputs, attrs, shape):
        out, grads = run(name, *inputs, **attrs)
        self.assertEqual(leaves(out)[0].shape, shape)
        if OPS[name].backward_kernel:
            floating = [(x.shape, x.dtype) for x in leaves(inputs) if is_floating(x.dtype)]
            self.assertEqual([(grad.shape, grad.dtype) for grad in leaves(grads)], floating)
            self.assertTrue(all(np.isfinite(grad).all() for grad in leaves(grads)))

    @parameterized.expand(
        ["reduce_max", "reduce_sum", "reduce_prod", "logsumexp", "cumsum", "cumprod", "mean"]
    )
    def test_a_scalar_is_its_own_reduction(self, name):
        self.op_type, self.inputs, self.outputs = name, {"X": np.float32(0.7)}, {"Out": np.float32(0.7)}
        self.check_output()
        self.check_grad(["X"], "Out")

    @parameterized.expand([("softmax", 1), ("log_softmax", 0)])
    def test_the_softmax_of_a_scalar_is_constant(self, name, value):
        self.assertEqual(run(name, np.array(0.7, np.float16)), (value, 0))


class TestExtremes(unittest.TestCase):
    @parameterized.expand(
        [
            ("sigmoid", [-1e30, 1e30], {}, [0, 1], [0, 0]),
            ("tanh", [-1e30, 20], {}, [-1, 1], [0, 4 * math.exp(-40)]),
            ("gelu", [-1e38, 1e38], {}, [0, 1e38], [0, 1]),
            ("gelu", [-1e38, 1e38], {"approximate": True}, [0, 1e38], [0, 1]),
            ("silu", [-1e38, 1e38], {}, [0, 1e38], [0, 1]),
            ("elu", [-1e-20, 1e30], {}, [-1e-20, 1e30], [1, 1]),
            ("hard_swish", [-3e38, 3e38], {}, [0, 3e38], [0, 1]),
            ("softrelu", [-50, 1e30], {}, [math.exp(-50), 1e30], [math.exp(-50), 1]),
            ("softplus", [0.5, 2], {"threshold": 1}, [0.97407698, 2], [0.62245933, 1]),
            ("pow", [0, 2], {"factor": 0}, [1, 1], [0, 0]),
            ("pow", [0, 2], {"factor": 1}, [0, 2], [1, 1]),
            ("log", [0, 1], {}, [-np.inf, 0], [np.inf, 1]),
            ("softmax", [-np.inf, 1e30, 1e30], {}, [0, 0.5, 0.5], [0, 0, 0]),
            ("logsumexp", [-np.inf, 1e30], {}, 1e30, [0, 1]),
            ("reduce_prod", [1e30, 1e30, 1e-30, 0], {}, 0, [0, 0, 0, 1e30]),
            ("reduce_prod", [1e30] * 12 + [0, 0] + [1e30] * 12, {}, 0, [0] * 26),
            ("cumprod", [2, 0, 3, 0, 5], {}, [2, 0, 0, 0, 0], [1, 8, 0, 0, 0]),
            ("cumprod", [0, 0] + [1e30] * 30, {}, [0] * 32, [1] + [0] * 31),
            ("reduce_max", [1, 3, 3], {}, 3, [0, 0.5, 0.5]),
        ]
    )
    def test_float32(self, name, x, attrs, value, gradient):
        out, grads = run(name, np.array(x, np.float32), **attrs)
        np.testing.assert_allclose(out, value, rtol=1e-6)
        np.testing.assert_allclose(leaves(grads)[0], gradient, rtol=1e-6)

    def test_erfc_is_right_to_rounding(self):
        x = np.linspace(-7, 26, 20_011)
        error = np.abs(erfc(x) / [math.erfc(v) for v in x] - 1)
        self.assertLess((error / (4 + x * x / 8)).max(), np.finfo(float).eps)
        np.testing.assert_array_equal(erfc(np.array([-np.inf, np.inf, np.nan])), [2, 0, np.nan])

    def test_a_constant_row_normalises_to_zero(self):
        y, _, variance = OPS["layer_norm"](np.full((2, 7), 1e30 / 3))
        self.assertFalse(y.any() or variance.any())

    def test_long_float32_sums_do_not_drift(self):
        x = np.full((200_000, 2), 0.1, np.float32)
        np.testing.assert_allclose(OPS["reduce_sum"](x), 20_000, rtol=1e-7)
        np.testing.assert_allclose(OPS["cumsum"](x, axis=0)[-1], 20_000, rtol=1e-7)

    def test_cross_entropy_of_a_hopeless_class(self):
        (_, loss), (dlogits, _) = run(
            "softmax_with_cross_entropy", np.array([[1e3, -np.inf, 0]]), np.array([[2]])
        )
        self.assertEqual((loss.tolist(), dlogits.tolist()), ([[1e3]], [[1, 0, -1]]))

    def test_a_confident_class_keeps_its_small_gradient(self):
        logits, small = np.array([[30, 0]], np.float32), math.exp(-30)
        dx = OPS["softmax"].backward_kernel(np.array([[2, 1]], np.float32), None, logits, axis=-1)
        np.testing.assert_allclose(dx, [[small, -small]], rtol=1e-6)

    def test_a_pooling_window_in_the_padding(self):
        attrs = {"ksize": [1, 1], "paddings": [0, 0, 0, 1]}
        for kind, filler in (("avg", 0), ("max", -np.inf)):
            out, dx = run("pool2d", ones(1, 1, 1, 1), pooling_type=kind, **attrs)
            self.assertEqual((out.ravel().tolist(), dx.item()), ([1, filler], 1))


class TestDtypes(unittest.TestCase):
    @parameterized.expand(
        [
            ("reduce_sum", ["bool"], {}, "int64"),
            ("reduce_sum", ["int32"], {}, "int64"),
            ("reduce_sum", ["float32"], {"out_dtype": 4}, "float16"),
            ("reduce_sum", ["float32"], {"out_dtype": 2}, "int32"),
            ("reduce_prod", ["int32"], {}, "int32"),
            ("reduce_mean", ["int16"], {}, "int16"),
            ("reduce_max", ["float32"], {"out_dtype": 6}, "float32"),
            ("cumsum", ["int32"], {}, "int32"),
            ("scale", ["uint8"], {"scale": 2.5, "bias": -1.0}, "uint8"),
            ("clip", ["int8"], {"min": -np.inf, "max": 1e9}, "int8"),
            ("pow", ["int32"], {"factor": 2.5}, "int32"),
            ("abs", ["complex64"], {}, "float32"),
            ("exp", [">f4"], {}, "float32"),
            ("arg_max", ["float32"], {"axis": 0, "dtype": 2}, "int32"),
            ("cast", ["float32"], {"in_dtype": 5, "out_dtype": 22}, "bfloat16"),
            ("cast", ["complex64"], {"in_dtype": 23, "out_dtype": "float16"}, "float16"),
            ("elementwise_add", ["float16", "float32"], {}, "float32"),
            ("elementwise_add", ["float16", "bfloat16"], {}, "float32"),
            ("elementwise_mul", ["float64", "complex64"], {}, "complex128"),
            ("elementwise_div", ["int8", "int8"], {}, "int8"),
            ("layer_norm", ["float16", "float32"], {"begin_norm_axis": 0}, "float16"),
            ("sigmoid_cross_entropy_with_logits", ["float16", "float64"], {}, "float16"),
        ]
    )
    def test_result(self, name, dtypes, attrs, expected):
        out = OPS[name](*(np.ones(3, dtype) for dtype in dtypes), **attrs)
        self.assertEqual(leaves(out)[0].dtype, np.dtype(expected))

    def test_python_numbers_adapt(self):
        out = OPS["elementwise_mul"](np.ones(2, np.float16), 0.5)
        self.assertEqual((out.dtype, out.tolist()), (np.float16, [0.5, 0.5]))

    def test_cast(self):
        x = np.array([-1.7, 0, 2.5], np.float32)
        out, dx = run("cast", x, in_dtype=5, out_dtype=2)
        self.assertEqual((out.tolist(), dx.tolist()), ([-1, 0, 2], [0, 0, 0]))
        self.assertEqual(OPS["cast"](x, in_dtype=5, out_dtype=0).tolist(), [True, False, True])
        self.assertEqual(run("cast", x, in_dtype=5, out_dtype=4)[1].tolist(), [1, 1, 1])
        self.assertEqual(OPS["cast"](np.array([0x3FC0], np.uint16), in_dtype=22, out_dtype=5), 1.5)

    def test_large_integers_stay_exact(self):
        big = np.array([2**62 + 1, -(2**62) - 1])
        self.assertEqual(OPS["elementwise_div"](big, np.array(2)).tolist(), [2**61, -(2**61)])
        self.assertEqual(OPS["scatter"](big, np.array([1]), big[:1]).tolist(), [2**62 + 1] * 2)


class TestDropout(unittest.TestCase):
    def test_the_seed_alone_fixes_the_mask(self):
        state = np.random.get_state()[1].tolist()
        masks = [OPS["dropout"](ones(100, 100), dropout_prob=0.3, seed=seed)[1] for seed in (1, 1, 2)]
        self.assertEqual(np.random.get_state()[1].tolist(), state)
        np.testing.assert_array_equal(masks[0], masks[1])
        self.assertAlmostEqual(masks[0].mean(), 0.7, delta=0.02)
        self.assertAlmostEqual((masks[0] & masks[2]).mean(), 0.49, delta=0.02)

    def test_all_or_nothing(self):
        for probability in (0, 1):
            (out, _), (dx, _) = run(
                "dropout", ones(9), dropout_prob=probability, dropout_implementation="upscale_in_train"
            )
            self.assertEqual({*out, *dx}, {1 - probability})


X, IMAGE = ones(2, 3), ones(1, 2, 4, 4)


class TestBadInput(unittest.TestCase):
    @parameterized.expand(
        [
            ("reduce_max", [X], {"dim": [2]}, r"axis 2 is out of range \[-2, 1\]"),
            ("reduce_max", [ones(0, 3)], {}, "no element"),
            ("reduce_sum", [X], {"dim": [1, -1]}, "twice"),
            ("reduce_sum", [X], {"out_dtype": 7}, "no dtype code"),
            ("softmax", [X], {"axis": -3}, "out of range"),
            ("cumsum", [ones()], {"axis": 1}, "out of range"),
            ("elementwise_add", [X, ones(2)], {}, r"X \(2, 3\) and Y \(2,\) do not broadcast"),
            ("elementwise_add", [X, ones(3)], {"axis": 2}, "axis 2 is out of range"),
            ("elementwise_div", [np.array([1]), np.array([0])], {}, "division by zero"),
            ("rowwise_add", [X, ones(2)], {}, "no row"),
            ("sum", [[X, ones(3)]], {}, "one shape"),
            ("clip", [X], {"min": 1, "max": 0}, "min <= max"),
            ("pow", [X, ones(2)], {}, "FactorTensor must hold one value"),
            ("swiglu", [X], {}, "even"),
            ("matmul_v2", [X, X], {}, "cannot multiply"),
            ("bmm", [X, X.T], {}, "3-d"),
            ("mul", [X, X.T], {"x_num_col_dims": 2}, "x_num_col_dims"),
            ("reshape2", [X], {"shape": [4, -1]}, "cannot reshape"),
            ("reshape2", [X], {"shape": [-1, -1]}, "cannot reshape"),
            ("transpose2", [X], {"axis": [0]}, "no permutation"),
            ("expand_v2", [X], {"shape": [4, 3]}, "does not broadcast"),
            ("tile", [X], {"repeat_times": [-1]}, "negative"),
            ("pad", [X], {"paddings": [1, 1]}, "4 sizes"),
            ("slice", [X], {"axes": [0], "starts": [0]}, "differ in length"),
            ("slice", [X], {"axes": [0], "starts": [0], "ends": [2], "decrease_axis": [0]}, "size 1"),
            ("concat", [[X, X.T]], {}, "along axis 0 only"),
            ("split", [X], {"num": 2, "axis": 1}, "equal parts"),
            ("split", [X], {"sections": [3, -1]}, "sections"),
            ("gather", [X, np.array([0, 2])], {}, "Index holds 2, which is out of range for size 2"),
            ("gather", [X, np.zeros((2, 2), int)], {}, r"\[n, 1\]"),
            ("gather_nd", [X, np.array([1, 3])], {}, "holds 3, which is out of range for size 3"),
            ("scatter", [X, np.array([0, 1]), ones(1, 3)], {}, "a row"),
            ("take_along_axis", [X, np.zeros((3, 1), int)], {"Axis": 1}, "fit in it"),
            (
                "put_along_axis",
                [X, np.zeros((1, 1), int), ones()],
                {"Axis": 1, "Reduce": "max"},
                "mean 'amax'",
            ),
            ("lookup_table_v2", [np.array([-1]), X], {}, "out of range"),
            ("top_k_v2", [X], {"k": 4}, "k is 4"),
            ("arg_max", [X], {"axis": 0, "dtype": 5}, "int32"),
            ("onehot_cross_entropy", [X, np.array([0, 1.5])], {}, "whole numbers, but holds 1.5"),
            ("softmax_with_cross_entropy", [X, np.array([[0], [3]])], {}, "holds 3"),
            ("softmax_with_cross_entropy", [X, X], {}, r"shape \(2, 1\)"),
            ("layer_norm", [X, ones(2)], {}, "Scale must hold 3 values"),
            ("layer_norm", [X], {"begin_norm_axis": 2}, "out of range"),
            ("group_norm", [IMAGE], {}, "groups is -1"),
            ("group_norm", [IMAGE], {"groups": 1, "data_layout": "NWHC"}, "unknown layout"),
            ("rms_norm", [X], {"normalized_shape": [2]}, "end in"),
            ("conv2d", [IMAGE, ones(2, 3, 1, 1)], {}, "in / groups"),
            ("conv2d", [IMAGE, ones(2, 2, 5, 1)], {}, "does not fit"),
            ("conv2d", [IMAGE, ones(2, 2, 1, 1)], {"padding_algorithm": "same"}, "mean 'SAME'"),
            ("pool2d", [IMAGE], {"ksize": [2, 2]}, "pooling_type"),
            ("pool2d", [IMAGE], {"ksize": [2, 0], "pooling_type": "max"}, "ksize"),
            ("scaled_dot_product_attention", [ones(3, 2, 2), ones(2, 2, 2), ones(2, 2, 2)], {}, "groups"),
            ("scaled_dot_product_attention", [X, X, X, np.ones((2, 2), int)], {}, "bool or floating"),
            ("rope", [X], {}, "even"),
            ("rope", [X.T, ones(3, 1)], {}, "together"),
            ("dropout", [X], {"dropout_prob": 1.5}, r"within \[0, 1\]"),
        ]
    )
    def test_value_error(self, name, inputs, attrs, message):
        with self.assertRaisesRegex(ValueError, message):
            OPS[name](*inputs, **attrs)
