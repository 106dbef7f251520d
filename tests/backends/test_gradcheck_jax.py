import dataclasses

import numpy as np
from parameterized import parameterized

from optest import CheckError, gradcheck
from tests.backends.helpers import Strict, uniform
from tests.support.markers import needs


def custom(forward, backward):
    """A ``jax.custom_vjp`` of one array. ``backward`` takes ``(dout, x)``."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda x: (forward(x), x), lambda x, dout: (backward(dout, x),))
    return function


def array(*shape, dtype="float32", seed=0):
    values = uniform(*shape, seed=seed)
    return jnp.asarray(values + 1j * values[::-1] if dtype == "complex64" else values, dtype)


@needs("jax")
class TestJax(Strict):
    @classmethod
    def setUpClass(cls):
        global jax, jnp
        import jax
        import jax.numpy as jnp

    @parameterized.expand(["float32", "float16", "bfloat16", "complex64"])
    def test_both_ways(self, dtype):
        x, before = array(7, 9, dtype=dtype), jax.config.jax_enable_x64
        result = gradcheck(custom(jnp.sin, lambda dout, x: dout * jnp.cos(x)), x)
        self.assertEqual((result.status, result.dtype), ("passed", dtype))
        with self.assertRaises(CheckError):
            gradcheck(custom(jnp.sin, lambda dout, x: 1.0001 * dout * jnp.cos(x)), x)
        self.assertEqual(jax.config.jax_enable_x64, before)

    def test_complex_convention(self):
        z = array(7, 9, dtype="complex64")
        self.assertEqual(gradcheck(jnp.abs, z).status, "passed")
        with self.assertRaises(CheckError):
            gradcheck(custom(jnp.sin, lambda dout, x: dout * jnp.cos(x).conj()), z)

    def test_second_order(self):
        x = array(7, 9)
        gradcheck(custom(jnp.sin, lambda dout, x: dout * jnp.cos(x)), x, order=2)
        with self.assertRaises(CheckError):
            gradcheck(custom(jnp.sin, lambda dout, x: dout * jax.lax.stop_gradient(jnp.cos(x))), x, order=2)

    def test_none_means_zero(self):
        with self.assertRaises(CheckError):
            gradcheck(custom(jnp.sin, lambda dout, x: None), array(7, 9))

    def test_pytrees_keys_and_static_arguments(self):
        Layer = dataclasses.make_dataclass("Layer", ["w", "name"])
        jax.tree_util.register_dataclass(Layer, ["w"], ["name"])

        def fn(layer, x, key, axis):
            kept = jax.random.bernoulli(key, 0.5, x.shape)
            return {"y": jnp.where(kept, x * layer.w, 0).sum(axis), "top": (x > 0).sum()}

        args = Layer(array(9), "first"), array(7, 9, seed=1), jax.random.key(0), 1
        result = gradcheck(jax.jit(fn, static_argnums=3), args)
        self.assertEqual((result.inputs, result.outputs), (("layer.w", "x"), ("out['y']",)))

    def test_same_array_twice_is_two_arguments(self):
        x = array(7, 9)
        self.assertEqual(gradcheck(lambda a, b: a - b, (x, x)).inputs, ("a", "b"))

    def test_closed_over_narrow_array(self):
        weight = array(7, 9, seed=1)
        gradcheck(lambda x: jax.lax.mul(jnp.sin(x), weight), array(7, 9))
        wrong = custom(jnp.sin, lambda dout, x: 1.05 * dout * jnp.cos(x))
        with self.assertRaises(CheckError):
            gradcheck(lambda x: jax.lax.mul(wrong(x), weight), array(7, 9))

    def test_code_written_without_x64(self):
        scan = lambda x: jax.lax.scan(lambda total, row: (total + row * np.ones(9), None), x[0], x)[0]
        self.assertEqual(gradcheck(scan, array(7, 9)).status, "passed")
        widens = custom(lambda x: x * 2, lambda dout, x: dout * jnp.full(x.shape, 2.0) * jnp.ones(x.shape))
        self.assertEqual(gradcheck(widens, array(7, 9)).status, "passed")

    def test_donated_argument(self):
        x = array(7, 9)
        gradcheck(jax.jit(jnp.sin, donate_argnums=0), x)
        np.testing.assert_array_equal(x, array(7, 9))
