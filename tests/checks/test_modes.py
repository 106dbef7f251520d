"""Forward mode and vmap pass right rules and fail planted wrong ones, through every door."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from parameterized import parameterized

from optest import compare, get_op, gradcheck
from tests.compare.helpers import TorchCase, custom, tensor
from tests.support.cases import FLOATS, Case, gaussian, square, square_grad, statuses
from tests.support.markers import needs
from tests.support.properties import seeded_examples

FORWARD, VMAP = {"modes": ["forward"]}, {"modes": ["vmap"]}


def product(of_x=1.0, of_y=1.0):
    """x * sin(y), whose JVP is right if both factors are 1."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_forward(x, y)
            return x * y.sin()

        @staticmethod
        def jvp(ctx, dx, dy):
            x, y = ctx.saved_tensors
            return of_x * dx * y.sin() + of_y * dy * x * y.cos()

    return Product.apply


def running_sum(wrong_axis=None):
    """Along the first axis. Its batching rule forgets to move ``wrong_axis``."""

    class RunningSum(torch.autograd.Function):
        forward = staticmethod(lambda x: x.cumsum(0))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, dout: dout.flip(0).cumsum(0).flip(0))

        @staticmethod
        def vmap(info, axes, x):
            return x.cumsum(int((axes[0] == 0) != (axes[0] == wrong_axis))), axes[0]

    return RunningSum.apply


class TestTorch(TorchCase):
    def setUp(self):
        global torch
        import torch

    def pair(self, dtype="float32"):
        return tensor(8, 9, dtype=dtype), tensor(8, 9, dtype=dtype, seed=1)

    @parameterized.expand(FLOATS)
    def test_a_jvp_against_differences(self, dtype):
        result = gradcheck(product(), self.pair(dtype), **FORWARD)
        self.assertEqual((result.status, result.inputs), ("passed", ("x", "y")))
        self.assertEqual(result.verified["out@TANGENT"], 72)
        with self.fails("in forward mode along y, out@TANGENT is"):
            gradcheck(product(of_y=1.01), self.pair(dtype), **FORWARD)

    @parameterized.expand(FLOATS)
    def test_a_jvp_against_a_reference(self, dtype):
        plain = lambda x, y: x * y.sin()
        only_backward = custom(plain, lambda dout, x, y: (dout * y.sin(), dout * x * y.cos()))
        for reference in (plain, only_backward):
            self.assertEqual(self.passes(product(), reference, self.pair(dtype), **FORWARD).dtypes, (dtype,))
            self.rejects("in forward mode along x", product(1.05), reference, self.pair(dtype), **FORWARD)

    def test_a_registered_op_as_the_reference(self):
        self.passes(torch.tanh, get_op("tanh"), tensor(9), modes=["forward", "vmap"])
        stopped = lambda x: x.tanh() + x - x.detach()
        self.rejects("forward mode", stopped, get_op("tanh"), tensor(9), **FORWARD)

    def test_the_jvp_of_cholesky_inverse(self):
        inverse = lambda x: torch.cholesky_inverse(x.tril())
        x = tensor(3, 3, dtype="float64").detach() + 4 * torch.eye(3)
        self.passes(inverse, inverse, x)
        for check in (
            lambda: gradcheck(inverse, x, **FORWARD),
            lambda: compare(inverse, inverse, x, **FORWARD),
        ):
            with self.fails("in forward mode along x"):
                check()

    def test_the_jvp_of_logcumsumexp(self):
        scan, x = lambda x: x.logcumsumexp(0), torch.tensor([-20.0, 1, 2])
        gradcheck(scan, x)
        with self.fails("in forward mode along x"):
            gradcheck(scan, x, **FORWARD)

    def test_any_side_of_a_kink_will_do(self):
        x = torch.tensor(gaussian(30, 7).round() + np.arange(7) * (np.arange(30)[:, None] > 19) / 8)
        for kernel, reference in (
            (lambda x: x.topk(2).values, lambda x: x.sort(descending=True, stable=True).values[:, :2]),
            (torch.relu, lambda x: x.clamp(min=0)),
            (lambda x: x.max(-1).values, lambda x: x.amax(-1)),
            (lambda x: x.median(-1).values, lambda x: x.flip(-1).sort(-1).values[:, 3]),
        ):
            gradcheck(kernel, x, **FORWARD)
            self.passes(kernel, reference, x, **FORWARD)

    def test_a_symmetric_matrix_gets_a_symmetric_tangent(self):
        a = tensor(4, 4, dtype="float64").detach()
        gradcheck(torch.linalg.cholesky, a @ a.T + torch.eye(4), **FORWARD)

    def test_an_expanded_input(self):
        x, y = tensor(1, 9).detach().expand(8, 9), tensor(8, 9, grad=False)
        self.passes(product(), lambda x, y: x * y.sin(), (x, y), **FORWARD)

    def test_a_constant_is_not_listed_as_checked(self):
        args = [t.detach() for t in self.pair()]
        self.assertEqual(self.passes(lambda x, y: x * y.detach(), torch.mul, args, **FORWARD).inputs, ("x",))

    def test_complex(self):
        z = torch.complex(*self.pair("float64")).detach()
        gradcheck(lambda z: z * z.conj().exp(), z, **FORWARD)
        with self.fails("forward mode"):
            gradcheck(lambda z: z.conj() + (z - z.detach()) * 1j, z, **FORWARD)

    def test_a_modules_parameters_get_tangents(self):
        layer = torch.nn.LayerNorm(9)
        result = gradcheck(layer, tensor(4, 9), modes=["reverse", "forward", "vmap"])
        self.assertEqual(set(result.inputs), {"input", "weight", "bias"})

    def test_an_input_that_loses_its_tangent(self):
        self.rejects(
            "forward mode along x, y", lambda x, y: x * y.detach(), torch.mul, self.pair(), **FORWARD
        )

    def test_a_tangent_that_is_zero_throughout_warns(self):
        with self.weak("the tangents are zero at these inputs"):
            gradcheck(torch.relu, -tensor(5).abs(), **FORWARD)

    def test_a_tolerance_only_loosens_and_warns(self):
        with self.weak("passes only thanks to max_relative_error=0.05"):
            gradcheck(product(1.01), self.pair(), max_relative_error=0.05, **FORWARD)

    def test_max_calls_holds_for_all_modes_together(self):
        with self.weak("max_calls=6 left some of vmap unchecked"):
            result = compare(torch.mul, torch.mul, self.pair(), modes=["reverse", "vmap"], max_calls=6)
        self.assertLessEqual(result.calls, 6)

    @parameterized.expand([("forward", "forward mode"), ("vmap", "vmap")])
    def test_a_mode_that_the_kernel_lacks(self, mode, words):
        kernel = custom(torch.sin, lambda dout, x: dout * x.cos())
        for check in (gradcheck, lambda *a, **k: compare(a[0], torch.sin, a[1], **k)):
            with self.assertRaisesRegex(
                ValueError, f"{words} was asked for, but the kernel has none: it raised"
            ):
                check(kernel, tensor(5), modes=["reverse", mode])

    @seeded_examples(10)
    @given(array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=4), st.sampled_from(FLOATS), st.data())
    def test_vmap_on_each_axis(self, shape, dtype, data):
        x, axis = tensor(*shape, dtype=dtype), data.draw(st.integers(0, len(shape)))
        gradcheck(running_sum(), x, **VMAP)
        with self.fails(f"under vmap over axis {axis} of x, out is"):
            gradcheck(running_sum(axis), x, **VMAP)
        self.rejects(f"axis {axis} of x", running_sum(axis), lambda x: x.cumsum(0), x, **VMAP)

    def test_vmap_with_labels_and_random_numbers(self):
        loss = lambda x, labels: torch.nn.functional.cross_entropy(torch.dropout(x, 0.5, True), labels)
        self.passes(loss, loss, (tensor(6, 5), torch.arange(6) % 5), **VMAP)

    def test_check_grad(self):
        op = self.use(lambda x, y: x * np.sin(y), inputs="XY")
        self.inputs = {"X": gaussian(4, 5), "Y": gaussian(4, 5, seed=1)}
        op.implementation("right", framework="torch")(lambda x, y: product()(x, y))
        self.assertEqual(statuses(self.check_grad(**FORWARD)), {"numpy": "not run", "right": "passed"})
        op.implementation("wrong", framework="torch")(lambda x, y: product(1.001)(x, y))
        with self.fails(r"wrong\]: in forward mode along X"):
            self.check_grad(**FORWARD)


@needs("jax")
class TestJax(Case):
    def setUp(self):
        global jax, jnp
        import jax
        import jax.numpy as jnp

    def sine(self, factor):
        sine = jax.custom_jvp(jnp.sin)
        sine.defjvp(lambda x, dx: (jnp.sin(x[0]), factor * jnp.cos(x[0]) * dx[0]))
        step = lambda s: (s[0] + 1, sine(s[1]))
        return jax.jit(lambda x: jax.lax.while_loop(lambda s: s[0] < 2, step, (0, x))[1])

    @parameterized.expand(["float32", "bfloat16"])
    def test_a_while_loop(self, dtype):
        x, twice = jnp.asarray(gaussian(40, dtype=dtype)), lambda x: jnp.sin(jnp.sin(x))
        gradcheck(self.sine(1), x, modes=["forward", "vmap"])
        compare(self.sine(1), twice, x, **FORWARD)
        with self.fails("in forward mode"):
            gradcheck(self.sine(1.01), x, **FORWARD)
        with self.fails("in forward mode"):
            compare(self.sine(1.05), twice, x, **FORWARD)

    def test_a_batching_rule_that_forgets_an_argument(self):
        def scaled(forgets):
            kernel = jax.custom_batching.custom_vmap(lambda x, w: x * w)
            first = lambda w, batched: w[0] if forgets and batched == [False, True] else w
            kernel.def_vmap(lambda n, batched, x, w: (jnp.broadcast_to(x * first(w, batched), (n, 5)), True))
            return kernel

        args = jnp.asarray(gaussian(5, dtype="float32")), jnp.asarray(gaussian(5, dtype="float32", seed=1))
        compare(scaled(False), jnp.multiply, args, **VMAP)
        with self.fails(r"under vmap over axis 0 of w, out is"):
            compare(scaled(True), jnp.multiply, args, **VMAP)


class TestBadInput(Case):
    @parameterized.expand(
        [
            ({"modes": ["forward"]}, "forward mode was asked for.*only PyTorch and JAX"),
            ({"modes": ["reverse", "vmap"]}, "vmap was asked for.*only PyTorch and JAX"),
            ({"modes": ["froward"]}, "did you mean 'forward'"),
            ({"modes": []}, "modes is empty"),
        ]
    )
    def test_modes(self, options, pattern):
        self.use_square()
        with self.assertRaisesRegex(ValueError, pattern):
            self.check_grad(**options)
        with self.assertRaisesRegex(ValueError, pattern):
            gradcheck(square, gaussian(3), backward=square_grad(), **options)

    def test_second_order_needs_reverse(self):
        with self.assertRaisesRegex(ValueError, 'needs the mode "reverse"'):
            gradcheck(square, gaussian(3), order=2, **FORWARD)
