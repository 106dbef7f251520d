"""``compare`` in JAX and Paddle."""

import numpy as np
from parameterized import parameterized

from optest import compare, get_op
from tests.compare.helpers import SHIPPED, WRONG_OUT, Compared, normal
from tests.support.markers import needs


class EveryFramework:
    """A subclass gives ``array``, ``custom``, ``stop`` and ``sigmoid``."""

    def plain(self, x, y):
        return x * self.sigmoid(x) * y

    def upcasting(self, x, y):
        return self.plain(x.astype("float32"), y.astype("float32")).astype(x.dtype)

    def fused(self, out=1.0, dx=1.0):
        def forward(x, y):
            return (self.plain(x.astype("float32"), y.astype("float32")) * out).astype(x.dtype)

        def backward(dout, x, y):
            dtype, (dout, x, y) = x.dtype, (value.astype("float32") for value in (dout, x, y))
            gate = self.sigmoid(x)
            return (dout * y * gate * (1 + x * (1 - gate)) * dx).astype(dtype), (dout * x * gate).astype(
                dtype
            )

        apply = self.custom(forward, backward)
        return lambda x, y: apply(x, y)

    def pair(self, dtype="float32"):
        return self.array(normal(32, 64), dtype), self.array(normal(32, 64, seed=1), dtype)

    def both_ways(self, reference, dtype, **options):
        pair, off = self.pair(dtype), 1 + {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}[dtype]
        result = self.passes(self.fused(), reference, pair, **options)
        self.assertEqual((result.dtypes, list(result.errors)), ((dtype,), ["out", "x@GRAD", "y@GRAD"]))
        self.assertLessEqual(result.calls, 6)
        self.rejects(WRONG_OUT, self.fused(out=off), reference, pair, **options)
        self.rejects("gradient of x", self.fused(dx=off), reference, pair, **options)

    def test_plain_reference(self):
        self.both_ways(self.plain, "float32")

    @parameterized.expand(SHIPPED)
    def test_upcasting_reference(self, dtype):
        self.both_ways(self.upcasting, dtype)

    def test_op_as_reference(self):
        self.both_ways(get_op("swiglu"), "bfloat16")

    def test_only_its_own_dtype(self):
        seen, pair = set(), self.pair("bfloat16")
        watched = lambda kernel: lambda x, y: seen.add(x.dtype) or kernel(x, y)
        self.passes(watched(self.fused()), self.upcasting, pair)
        self.rejects("gradient of x", watched(self.fused(dx=1.05)), self.upcasting, pair)
        self.assertEqual(seen, {pair[0].dtype})

    def test_outputs_only(self):
        self.assertEqual(self.passes(self.fused(dx=2), self.plain, self.pair(), modes=[]).inputs, ())
        self.rejects(WRONG_OUT, self.fused(out=1.001), self.plain, self.pair(), modes=[])

    def test_second_order(self):
        x, square = self.array(normal(9, 7), "float32"), lambda x: x * x
        linear = lambda x: (2 * x - self.stop(x)) * self.stop(x)
        self.passes(lambda x: x**2, square, x, order=2)
        self.passes(linear, square, x)
        self.rejects("gradient", linear, square, x, order=2)

    def test_straight_through_estimator(self):
        reference = lambda x, y: (x + self.stop(x.round() - x)) * y
        kernel = lambda gain: self.custom(
            lambda x, y: x.round() * y, lambda d, x, y: (gain * d * y, d * x.round())
        )
        self.passes(kernel(1), reference, self.pair())
        self.rejects("gradient", kernel(0), reference, self.pair())


@needs("jax")
class TestJax(EveryFramework, Compared):
    @classmethod
    def setUpClass(cls):
        global jax, jnp
        import jax
        from jax import numpy as jnp

    def array(self, values, dtype):
        return jnp.asarray(values, dtype)

    def stop(self, x):
        return jax.lax.stop_gradient(x)

    def sigmoid(self, x):
        return jax.nn.sigmoid(x)

    def custom(self, forward, backward):
        fused = jax.custom_vjp(forward)
        fused.defvjp(lambda *saved: (forward(*saved), saved), lambda saved, dout: backward(dout, *saved))
        return fused

    @parameterized.expand(["plain", "upcasting"])
    def test_jit(self, way):
        pair, reference = self.pair("bfloat16"), jax.jit(getattr(self, way))
        self.passes(jax.jit(self.fused()), reference, pair)
        self.passes(self.plain, reference, pair)
        self.rejects("gradient of x", jax.jit(self.fused(dx=1.015)), reference, pair)

    def test_pytrees(self):
        def layer(product):
            return lambda params, x: {"y": product(x, params["gate"][0]), "best": x.argmax(1)}

        x, y = self.pair()
        result = self.passes(layer(self.fused()), layer(self.plain), ({"gate": [y]}, x))
        self.assertEqual(result.inputs, ("params['gate'][0]", "x"))
        self.rejects(r"out\['y'\]", layer(self.fused(out=1.001)), layer(self.plain), ({"gate": [y]}, x))

    @parameterized.expand(["key", "PRNGKey"])
    def test_random_key(self, make):
        arguments = self.pair()[0], getattr(jax.random, make)(0)
        dropout = lambda x, key: jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x / 0.75, 0)
        kernel = lambda gain: lambda x, key: x * gain * jax.random.bernoulli(key, 0.75, x.shape)
        self.passes(kernel(4 / 3), dropout, arguments)
        self.rejects(WRONG_OUT, kernel(1), dropout, arguments)

    def test_noise_in_the_arguments_dtype(self):
        noisy = lambda x, key: x + jax.random.normal(key, x.shape, x.dtype)
        with self.weak("the reference draws other random numbers in float64"):
            compare(noisy, noisy, (self.pair()[0], jax.random.key(0)))

    def test_other_random_numbers(self):
        dropout = lambda x, key: x * jax.random.bernoulli(key, 0.75, x.shape) / 0.75
        with self.assertRaisesRegex(ValueError, "random"):
            compare(lambda x, key: dropout(x.T, key).T, dropout, (self.pair()[0], jax.random.key(0)))

    def test_no_gradient(self):
        x, kernel = self.pair()[0], lambda x: jax.pure_callback(np.sin, x, x)
        self.assertEqual(self.passes(kernel, jnp.sin, x, modes=[]).inputs, ())
        self.assertEqual(self.passes(kernel, jnp.sin, x).inputs, ())
        self.rejects(WRONG_OUT, kernel, jnp.cos, x)
        with self.assertRaisesRegex((TypeError, ValueError), "gradient|backward"):
            compare(kernel, jnp.sin, x, modes=["reverse"])

    def test_stopped_gradient(self):
        x, kernel = self.pair()[0], lambda x: jnp.sin(self.stop(x))
        with self.weak("the kernel gives no gradient, and the reference does"):
            compare(kernel, jnp.sin, x)
        self.passes(kernel, jnp.sin, x, modes=[])
        self.passes(kernel, kernel, x)

    @parameterized.expand(["float16", "bfloat16"])
    def test_cancellation_inside_an_upcasting_reference(self, dtype):
        x, reference = self.pair(dtype)[0], lambda x: jax.nn.gelu(x.astype("float32")).astype(x.dtype)
        self.passes(jax.nn.gelu, reference, x)
        self.rejects(WRONG_OUT, lambda x: x * jax.nn.sigmoid(1.6 * x), reference, x)

    def test_x64_stays_off(self):
        self.passes(self.fused(), self.plain, self.pair())
        self.assertFalse(jax.config.jax_enable_x64)


@needs("paddle")
class TestPaddle(EveryFramework, Compared):
    @classmethod
    def setUpClass(cls):
        global paddle
        import paddle

    def array(self, values, dtype):
        made = paddle.to_tensor(values).astype(dtype)
        made.stop_gradient = False
        return made

    def stop(self, x):
        return x.detach()

    def sigmoid(self, x):
        return paddle.nn.functional.sigmoid(x)

    def custom(self, forward, backward):
        class Fused(paddle.autograd.PyLayer):
            @staticmethod
            def forward(ctx, *arguments):
                ctx.save_for_backward(*arguments)
                return forward(*arguments)

            @staticmethod
            def backward(ctx, dout):
                return backward(dout, *ctx.saved_tensor())

        return Fused.apply

    def layer(self, product):
        class Gate(paddle.nn.Layer):
            def forward(self, x):
                return product(self.inner(x), x)

        paddle.seed(0)
        made = Gate()
        made.inner = paddle.nn.Linear(64, 64)
        return made

    def test_layers(self):
        x, kernel, reference = self.pair()[0], self.layer(self.fused()), self.layer(self.plain)
        before = kernel.inner.weight.numpy()
        self.assertEqual(self.passes(kernel, reference, x).inputs, ("x", "inner.weight", "inner.bias"))
        self.rejects("gradient", self.layer(self.fused(dx=1.01)), reference, x)
        np.testing.assert_array_equal(kernel.inner.weight.numpy(), before)
        self.assertTrue(all(p.grad is None for p in [x, *kernel.parameters(), *reference.parameters()]))

    def test_buffers_that_both_update(self):
        x, norm = self.array(normal(16, 6), "float32"), paddle.nn.BatchNorm1D
        self.passes(norm(6), norm(6), x)
        self.rejects("_mean|_variance", norm(6, momentum=0.89), norm(6), x)

    def test_no_gradient(self):
        x, kernel = self.pair()[0].detach(), lambda x: paddle.to_tensor(np.sin(x.numpy()))
        self.assertEqual(self.passes(kernel, paddle.sin, x).inputs, ())
        self.rejects(WRONG_OUT, kernel, paddle.cos, x)

    def test_random_numbers(self):
        x, dropout = self.pair()[0], lambda x: paddle.nn.functional.dropout(x, 0.25)
        self.passes(lambda x: x * dropout(paddle.ones_like(x)), dropout, x)
        self.rejects(WRONG_OUT, lambda x: dropout(x) * 0.75, dropout, x)
        with self.assertRaisesRegex(ValueError, "random"):
            compare(lambda x: dropout(x.T.contiguous()).T, dropout, x)
