"""Sweeps of PyTorch's, JAX's and Paddle's kernels."""

import functools

import numpy as np
from parameterized import parameterized

from optest import compare, sweep
from tests.compare.helpers import TorchCase, custom, fused_rms_norm, rms_norm, tensor
from tests.support.cases import Case, gaussian
from tests.support.markers import needs
from tests.sweeping.helpers import Swept

NOT_SIZES = {"skip": ["sizes", "rank"]}
ONLY_ORDER = {"skip": ["sizes", "rank", "values", "modes"]}


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


class TestTorch(TorchCase, Swept):
    passes = Swept.passes

    def setUp(self):
        global torch
        import torch

    def test_the_readme_sweep_leaves_the_generator_alone(self):
        def make(rows=32, width=64):
            return torch.randn(rows, width).bfloat16().requires_grad_(), torch.randn(
                width
            ).bfloat16().requires_grad_()

        state = torch.get_rng_state()
        result = self.passes(fused_rms_norm(), rms_norm, make)
        self.assertIn("forward mode, which the kernel lacks", str(result))
        self.assertLessEqual({"two backwards", "interleaved calls"}, set(result.compared))
        self.assertTrue(torch.equal(state, torch.get_rng_state()))
        self.assertFalse(torch.are_deterministic_algorithms_enabled())

    @parameterized.expand(["float32", "bfloat16"])
    def test_attention_at_large_values(self, dtype):
        args = [tensor(2, 12, 8, dtype=dtype, seed=seed) for seed in range(3)]
        fused = lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]
        self.passes(fused, attention, args, **NOT_SIZES)

        def no_maximum(q, k, v):
            weights = (q.float() @ k.float().mT / 8**0.5).exp()
            return (weights / weights.sum(-1, keepdim=True) @ v.float()).to(q.dtype)

        self.assertIn("values of 100", self.failure(no_maximum, attention, args, **NOT_SIZES))

    def test_ties_in_windows_that_overlap(self):
        shared = lambda x: x.unfold(-2, 3, 1).unfold(-2, 3, 1).amax((-2, -1))
        first = lambda x: torch.nn.functional.max_pool2d(x, 3, 1)
        self.passes(first, shared, (tensor(2, 3, 8, 8),), skip=["sizes", "rank", "modes"])

    def test_large_negative_values_are_not_taken_for_a_mask(self):
        fused = lambda x, y: torch.nn.functional.binary_cross_entropy_with_logits(x, y, reduction="none")
        plain = lambda x, y: torch.logaddexp(x, torch.zeros_like(x)) - x * y
        y = torch.logspace(-4, 0, 40 * 30).reshape(40, 30).bfloat16()
        self.passes(fused, plain, (tensor(40, 30, dtype="bfloat16"), y), modes=[], **NOT_SIZES)

    def test_a_dominant_logit(self):
        def backward(dout, x, labels, rounds):
            p = x.float().softmax(-1)
            p = p.bfloat16().float() if rounds else p
            return (
                dout.float()[:, None] * (p - torch.nn.functional.one_hot(labels, x.shape[1]))
            ).bfloat16(), None

        loss = lambda x, labels: torch.nn.functional.cross_entropy(x.float(), labels, reduction="none").to(
            x.dtype
        )
        kernel = lambda rounds: custom(loss, functools.partial(backward, rounds=rounds))
        args = tensor(8, 20, dtype="bfloat16"), torch.arange(8)
        self.passes(kernel(False), loss, args, **NOT_SIZES)
        self.assertIn("a dominant logit", self.failure(kernel(True), loss, args, **NOT_SIZES))

    def test_a_backward_that_consumes_what_it_saved(self):
        class Consuming(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.slope = x.cos()
                return x.sin()

            @staticmethod
            def backward(ctx, dout):
                return ctx.slope.mul_(dout).clone()

        self.assertEqual(compare(Consuming.apply, torch.sin, tensor(9)).status, "passed")
        self.assertIn("two backwards", self.failure(Consuming.apply, torch.sin, (tensor(9),), **ONLY_ORDER))
        self.passes(Consuming.apply, torch.sin, (tensor(9),), in_place=True, **ONLY_ORDER)

    def test_a_forward_that_saves_outside_its_context(self):
        last = {}
        kernel = custom(lambda x: last.update(x=x.clone()) or x.sin(), lambda dout, x: dout * last["x"].cos())
        self.assertIn("interleaved calls", self.failure(kernel, torch.sin, (tensor(9),), **ONLY_ORDER))

    def test_a_gradient_that_is_not_all_written(self):
        def backward(dout, x, allocate):
            dx = allocate(x)
            dx[: len(dout)] = dout
            return dx

        head = lambda x: x[:4].clone()
        kernel = lambda allocate: custom(head, functools.partial(backward, allocate=allocate))
        self.passes(kernel(torch.zeros_like), head, (tensor(4, 3),), max_cases=12)
        message = self.failure(kernel(torch.empty_like), head, (tensor(4, 3),), max_cases=12)
        self.assertRegex(
            message, r"shape\[0\]=5, .*the gradient of .* comes from memory that was never written"
        )

    def test_a_module_keeps_its_own_sizes(self):
        layer = torch.nn.Linear(6, 5)
        weight, reference = layer.weight.detach().clone(), lambda x: x @ layer.weight.T + layer.bias
        result = self.passes(layer, reference, (tensor(4, 6),), max_cases=60)
        self.assertEqual(set(result.inputs), {"input", "weight", "bias"})
        self.assertTrue(torch.equal(layer.weight, weight))

    def test_with_no_reference_the_formula_is_differenced(self):
        abs_at_zero = lambda x: x.relu() + (-x.abs()).exp().log1p()
        self.passes(torch.nn.functional.softplus, None, (tensor(3, 4),), **NOT_SIZES)
        self.assertIn("one zero in x", self.failure(abs_at_zero, None, (tensor(3, 4),), **NOT_SIZES))

    @parameterized.expand([(True,), (False,)])
    def test_the_jvp_of_logcumsumexp(self, has_reference):
        scan = lambda x: x.logcumsumexp(-1)
        message = self.failure(scan, scan if has_reference else None, (tensor(3, 9),), **NOT_SIZES)
        self.assertIn("in forward mode along x", message)

    def test_a_named_mode_must_exist_whatever_the_budget(self):
        kernel = custom(torch.sin, lambda dout, x: dout * x.cos())
        with self.assertRaisesRegex(ValueError, "forward mode was asked for, but the kernel has none"):
            sweep(kernel, torch.sin, (tensor(9),), modes=["reverse", "forward"], max_cases=2)

    def test_a_gradient_that_is_lost_at_one_size(self):
        kernel = lambda x: x.sin().detach() if len(x) == 3 else x.sin()
        self.assertIn(
            "gives no gradient for x", self.failure(kernel, torch.sin, (tensor(9, grad=False),), max_cases=9)
        )

    def test_outputs_only(self):
        kernel = custom(torch.sin, lambda dout, x: dout)
        self.passes(kernel, torch.sin, (tensor(9),), modes=[], max_cases=40)


class TestEdges(TorchCase):
    """At values of 100 and more, rounding alone decides these."""

    @parameterized.expand(["float64", "float32", "bfloat16"])
    def test_attention(self, dtype):
        import torch

        self.op_type, self.dtype = "scaled_dot_product_attention", dtype
        self.inputs = {name: gaussian(2, 2, 9, 8, seed=ord(name)) for name in "QKV"}
        for self.python_api in (
            lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v),
            attention,
        ):
            self.python_api_framework = "torch"
            self.assertIn("ties in Q, K, V", self.check_edges(implementations="python_api").compared)

    @parameterized.expand(["float64", "float32", "float16", "bfloat16"])
    def test_pow(self, dtype):
        import torch

        self.op_type, self.dtype, self.python_api = "power", dtype, lambda x, y: torch.pow(x, y)
        self.inputs = {"X": np.abs(gaussian(6, 7)) + 0.5, "Y": gaussian(6, 7, seed=1)}
        self.assertIn("values of 100 in X", self.check_edges().compared)


@needs("jax")
class TestJax(Swept):
    def test_code_that_has_only_a_forward_mode(self):
        import jax

        def cube(x, factor=1):
            step = jax.custom_jvp(lambda y, x: y * x)
            step.defjvp(lambda p, t: (p[0] * p[1], factor * t[0] * p[1] + p[0] * t[1]))
            return jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1], x)), (0, x))[1]

        args = (jax.numpy.asarray(gaussian(5, dtype="float32")),)
        options = {"skip": ["values", "rank", "order"], "max_cases": 6}
        self.passes(jax.jit(cube), None, args, **options)
        self.assertIn(
            "in forward mode", self.failure(jax.jit(lambda x: cube(x, 1.01)), None, args, **options)
        )


@needs("paddle")
class TestPaddle(Case):
    def test_sizes_order_and_memory(self):
        import paddle

        def padded(x, allocate):
            out = allocate([x.shape[0] + 1])
            out[:-1] = x
            return out

        make = lambda n=4: paddle.to_tensor(np.random.randn(n).astype("float32"), stop_gradient=False)
        reference = lambda x: paddle.concat([x, paddle.zeros([1], x.dtype)])
        options = {"skip": ["values", "rank", "empty"], "max_elements": 20}
        result = sweep(lambda x: padded(x, paddle.zeros), reference, make, **options)
        self.assertLessEqual({"sizes", "two backwards", "interleaved calls"}, set(result.compared))
        with self.fails("memory that was never written"):
            sweep(lambda x: padded(x, paddle.empty), reference, make, max_cases=3)
