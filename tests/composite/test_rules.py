"""The rules of the built-in ops, against the kernels and the numeric gradient."""

import math
from contextlib import nullcontext

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from parameterized import parameterized

from optest import CheckError, WeakCheckWarning, prim, register_op
from optest.core.dtypes import FLOATS
from optest.core.precision import precision_of
from optest.ops import BUILTINS
from tests.ops.table import NO_GRADIENT, StrictTest, has_gradient, runs
from tests.ops.test_catalogue import CASES
from tests.support.markers import RUNS_SLOW, slow
from tests.support.properties import seeded_examples

OPS = BUILTINS
DECOMPOSED = ["gelu", "layer_norm", "log_softmax", "reduce_mean", "rms_norm", "silu", "softmax"]
RUNS = [run for run in runs(CASES) if OPS[run[1].op].forward_rule or OPS[run[1].op].backward_rule]
NAMES = [dtype.name for dtype in FLOATS]
quick = seeded_examples(25)


def expand(selected):
    return parameterized.expand(selected, name_func=lambda test, _, p: f"{test.__name__}_{p.args[0]}")


class RuleTest(StrictTest):
    def declare(self, op, x, **attrs):
        self.op_type, self.attrs = OPS[op], attrs
        self.inputs = {OPS[op].inputs[0].name: x}

    def outputs_with_gradients(self):
        return [slot.name for slot in self.op_type.outputs if slot.name not in NO_GRADIENT]

    def check_rule(self, *checked, second_order=True):
        checked, outputs = checked or list(self.inputs)[:1], self.outputs_with_gradients()
        if self.op_type.forward_rule:
            self.check_output(check_prim=True)
        self.check_grad(checked, outputs, check_prim=True, ties="strict")
        if second_order:
            self.check_double_grad(checked, outputs)


class TestEveryRule(RuleTest):
    """Each case of the op library's own tables, for each op that has a rule."""

    def use(self, case, dtype):
        self.op_type, self.attrs, self.dtype, self.inputs = OPS[case.op], case.attrs, dtype, case.draw(dtype)
        return list(case.outputs or self.outputs_with_gradients())

    def test_which_ops_have_one(self):
        self.assertCountEqual([name for name, op in OPS.items() if op.forward_rule], DECOMPOSED)
        for name in ("reduce_max", "reduce_sum", "cumsum", "gather"):
            self.assertIsNotNone(OPS[name].backward_rule, name)

    @expand(run for run in RUNS if run[1].op in DECOMPOSED)
    def test_output(self, _, case, dtype):
        self.use(case, dtype)
        self.assertEqual(self.check_output(check_prim=True).implementation, "numpy, rule")

    @expand(run for run in RUNS if has_gradient(*run[1:]))
    def test_gradient(self, _, case, dtype):
        if dtype != "float64" and not RUNS_SLOW:
            self.skipTest("slow")
        self.check_grad(case.checked(), self.use(case, dtype), only_check_prim=True, ties="strict")

    @expand(
        run
        for run in RUNS
        if run[2] in ("float64", "complex128") or run[1].op in DECOMPOSED
        if has_gradient(*run[1:])
    )
    @slow
    def test_second_order(self, _, case, dtype):
        self.check_double_grad(case.checked(), self.use(case, dtype))

    @expand(run for run in RUNS if run[1].op in DECOMPOSED and not run[1].label and run[2] in NAMES)
    @slow
    def test_edges(self, _, case, dtype):
        self.check_edges(case.checked(), self.use(case, dtype), check_prim=True)


class TestReduceMax(RuleTest):
    prim_op_type = "prim"
    DTYPES = ["float64", "float32", "float16"]

    @parameterized.expand((f"{dtype}_{keep}", dtype, keep) for dtype in DTYPES for keep in (False, True))
    def test_keep_dim(self, _, dtype, keep_dim):
        self.declare("reduce_max", np.random.random((4, 5, 6)).astype(dtype), dim=[0, -1], keep_dim=keep_dim)
        self.check_rule(second_order=False)

    @parameterized.expand(DTYPES)
    def test_0d(self, dtype):
        for dim in ([], [0], [-1]):
            self.declare("reduce_max", np.array(0.7, dtype), dim=dim)
            self.check_rule()

    @parameterized.expand(DTYPES)
    def test_ties_share_the_gradient(self, dtype):
        self.declare("reduce_max", np.array([[1, 3, 3, 3, 3], [2, 0, 2, 1, 0]], dtype), dim=[1])
        self.check_grad(
            ["X"],
            "Out",
            user_defined_grads=[np.array([[0, 1, 1, 1, 1], [3, 0, 3, 0, 0]], dtype)],
            user_defined_grad_outputs=[np.array([4, 6], dtype)],
            only_check_prim=True,
            ties="strict",
        )

    def test_a_rule_that_gives_each_tie_the_whole_gradient(self):
        self.op_type = register_op("rules_max", ["X"], replace=True)(lambda x: x.max(1, keepdims=True))
        self.op_type.composite_backward(lambda dout, out, x: prim.where(prim.equal(x, out), dout, 0))
        self.inputs = {"X": np.array([[1.0, 3, 3], [2, 0, 1]])}
        self.check_grad(["X"], "Out", only_check_prim=True)
        with self.assertRaisesRegex(CheckError, "the composite rule is wrong"):
            self.check_grad(["X"], "Out", only_check_prim=True, ties="strict")

    @parameterized.expand([(2,), (-3,)])
    def test_axis_out_of_range(self, axis):
        text, x = rf"axis {axis} is out of range \[-2, 1\]", prim.constant(np.ones((2, 3)))
        with self.assertRaisesRegex(ValueError, text):
            OPS["reduce_max"].backward_rule(x, x, x, dim=[axis], reduce_all=False)
        self.declare("reduce_max", np.ones((2, 3)), dim=[axis])
        with self.assertRaisesRegex(ValueError, text):
            self.check_grad(["X"], "Out", only_check_prim=True)


@slow
class TestShapes(RuleTest):
    @quick
    @given(st.sampled_from(["reduce_sum", "reduce_mean", "reduce_max"]), st.sampled_from(NAMES), st.data())
    def test_reductions(self, op, dtype, data):
        shape = data.draw(array_shapes(min_dims=0, max_dims=4, max_side=3))
        dim = [
            a - len(shape) * data.draw(st.booleans()) for a in range(len(shape)) if data.draw(st.booleans())
        ]
        self.declare(op, self.values(shape, dtype), dim=dim, keep_dim=data.draw(st.booleans()))
        self.check_rule(second_order=False)

    @quick
    @given(st.sampled_from(["softmax", "log_softmax", "cumsum", "gather"]), st.sampled_from(NAMES), st.data())
    def test_along_an_axis(self, op, dtype, data):
        shape = data.draw(array_shapes(max_dims=3, min_side=2, max_side=4))
        self.declare(op, self.values(shape, dtype), axis=data.draw(st.integers(-len(shape), len(shape) - 1)))
        if op == "gather":
            self.inputs["Index"] = np.array(data.draw(st.sampled_from([1, [1, -1, 1], [[0], [0]]])))
        self.check_rule(second_order=False)

    @quick
    @given(
        st.sampled_from([(3,), (2, 3), (4, 1, 2, 3)]), st.sampled_from([(3,), (3, 5), (2, 3, 5)]), st.data()
    )
    def test_matmul(self, left, right, data):
        flips = {"trans_x": data.draw(st.booleans()), "trans_y": data.draw(st.booleans())}
        x, y = (
            self.values(shape[:-2] + shape[-2:][:: -1 if flip else 1], "float64")
            for shape, flip in zip((left, right), flips.values(), strict=True)
        )
        self.declare("matmul_v2", x, **flips)
        self.inputs["Y"] = y
        self.check_rule("X", "Y", second_order=False)

    @staticmethod
    def values(shape, dtype):
        return np.asarray(np.random.default_rng(0).uniform(-2, 2, shape)).astype(dtype)

    @parameterized.expand(["gelu", "silu", "softmax", "log_softmax", "reduce_mean", "reduce_sum", "cumsum"])
    def test_0d(self, op):
        self.declare(op, np.array(0.75, np.float32))
        # The softmax of one element is a constant.
        with self.assertWarnsRegex(WeakCheckWarning, "do not change") if "softmax" in op else nullcontext():
            self.check_rule()

    @parameterized.expand([*DECOMPOSED, "reduce_sum", "cumsum", "gather"])
    def test_empty(self, op):
        for shape in ((0, 3), (3, 0), (2, 0, 3)):
            self.declare(op, np.zeros(shape, np.float16))
            if op == "gather":
                self.inputs["Index"] = np.zeros(0, np.int64)
            with self.assertWarnsRegex(WeakCheckWarning, "empty"):
                self.check_output(check_prim=True, equal_nan=True)
                self.check_double_grad(list(self.inputs)[:1], self.outputs_with_gradients())


class TestHardValues(RuleTest):
    @parameterized.expand((f"{op}_{dtype.name}", op, dtype) for op in DECOMPOSED for dtype in FLOATS)
    def test_no_overflow_inside(self, _, op, dtype):
        # float64 must hold its square, and for rms_norm the dtype its reciprocal.
        huge = min(precision_of(dtype).largest / (64 if op == "rms_norm" else 2), 1e150)
        x = np.array([[huge, huge, huge, 0.75 * huge], [-huge, -0.75 * huge, -huge, -huge]]).astype(dtype)
        self.declare(op, x, **({"dim": [1]} if op == "reduce_mean" else {}))
        result = self.check_output(check_prim=True, no_check_set=["Variance"] * (op == "layer_norm"))
        self.assertEqual(result.implementation, "numpy, rule")

    @parameterized.expand(["softmax", "log_softmax"])
    def test_masked_logits(self, op):
        self.declare(op, np.array([[1, -np.inf, 2], [-np.inf, -np.inf, 1e4]], np.float32))
        self.assertEqual(self.check_output(check_prim=True).implementation, "numpy, rule")

    def test_gelu_is_exact_far_into_its_tail(self):
        x = np.linspace(-37, 9, 4001)
        self.declare("gelu", x)
        self.outputs = {"Out": np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x])}
        self.check_output(atol=0, rtol=1e-12, only_check_prim=True)

    @parameterized.expand([(False,), (True,)])
    def test_gelu_has_no_seam(self, approximate):
        seams = np.array([0, 2 * math.pi * math.sqrt(2), 40])
        self.declare("gelu", np.concatenate([seams, -seams[1:], [1, -1]]), approximate=approximate)
        self.check_rule()

    def test_zeros_among_the_factors_put(self):
        self.declare("put_along_axis", np.array([[2.0, 0, 3, 0]]), Axis=1, Reduce="mul")
        self.inputs.update(Index=np.array([[0, 0, 1, 1, 3]]), Value=np.array([[0, 1.5, 0, 2, 4]]))
        self.check_rule("Input", "Value")

    @parameterized.expand(["layer_norm", "rms_norm"])
    def test_a_wider_scale(self, op):
        self.declare(op, np.random.uniform(-2, 2, (3, 8)).astype("bfloat16"))
        self.inputs["Scale"] = np.random.uniform(1, 2, 8).astype(np.float32)
        self.check_rule(*self.inputs)
