"""Gradients of numbers, of NumPy's arrays among JAX's, and of a callable pytree's parameters."""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np
from parameterized import parameterized

from optest import compare, gradcheck
from tests.backends.helpers import uniform
from tests.support.cases import Case
from tests.support.markers import needs


def scale(x, s):
    return x * s


def both(fn, args, **options):
    """Each door as a function of no arguments."""
    yield functools.partial(gradcheck, fn, args, **options)
    yield functools.partial(compare, fn, scale, args, **options)


class TestNumpy(Case):
    @parameterized.expand([(0.7, "f8"), (0.7, "f4"), (np.float32(0.7), "f4"), (np.float64(0.7), "f8")])
    def test_number(self, s, dtype):
        args = uniform(4, 5).astype(dtype), s
        for check in both(scale, args, backward=lambda d, o, x, s: (d * s, float((d * x).sum()))):
            result = check()
            self.assertEqual((result.status, result.inputs), ("passed", ("x", "s")))
        for check in both(scale, args, backward=lambda d, o, x, s: (d * s, 1.01 * (d * x).sum())):
            with self.fails("gradient of s"):
                check()

    def test_a_number_stays_one(self):
        kinds = set()
        forward = lambda x, s: kinds.add(type(s)) or x * s
        gradcheck(forward, (uniform(4), 0.7), backward=lambda d, o, x, s: (d * s, d @ x))
        self.assertEqual(kinds, {float})

    def test_none_makes_a_number_a_constant(self):
        for check in both(scale, (uniform(4), 0.7), backward=lambda d, o, x, s: (d * s, None)):
            self.assertEqual(check().inputs, ("x",))

    def test_zero_for_a_number_warns(self):
        for check in both(scale, (uniform(4), 0.7), backward=lambda d, o, x, s: (d * s, 0.0)):
            with self.weak("gradient of s is zero, though"):
                check()

    def test_names_decide(self):
        args, backward = (uniform(4), 0.7), lambda d, o, x, s: (d * s, 99.0)
        self.assertEqual(gradcheck(scale, args, backward=backward, inputs_to_check="x").status, "passed")
        with self.fails("gradient of s"):
            gradcheck(scale, args, backward=backward, inputs_to_check="s")

    def test_nested_numbers(self):
        forward, args = lambda x, p: x * p["a"] + p["b"], (uniform(4), {"a": 2.0, "b": 1.0})
        backward = lambda d, o, x, p: (d * p["a"], {"a": d @ x, "b": 2 * d.sum()})
        with self.fails(r"gradient of p\['b'\]"):
            gradcheck(forward, args, backward=backward)

    def test_a_gradient_that_cannot_be_checked_warns(self):
        forward = lambda x, s: x * np.asarray(s, x.dtype)
        for s in (2, np.arange(4), [1.0, 2.0, 3.0, 4.0], np.ones(4, ml_dtypes.float8_e4m3fn)):
            with self.subTest(s), self.weak("backward returns a gradient for s, which was not checked"):
                gradcheck(forward, (uniform(4), s), backward=lambda d, o, x, s: (forward(d, s), d * x))

    def test_a_gradient_that_was_not_summed(self):
        with self.fails(r"gradient of s has shape \(4,\)"):
            gradcheck(scale, (uniform(4), 0.7), backward=lambda d, o, x, s: (d * s, d * x))

    def test_a_number_is_an_attr_of_an_op(self):
        op = self.use(lambda x, *, s=1.0: x * s, lambda dout, out, x, *, s: dout * s)
        with self.weak("gradient of s could not be checked"):
            compare(scale, op, (uniform(4), 0.7), backward=lambda d, o, x, s: (d * s, d @ x))

    def test_zeros_for_indices_are_no_claim(self):
        backward = lambda d, o, x, s: (d * s, np.zeros_like(s))
        self.assertEqual(gradcheck(scale, (uniform(4), np.arange(4)), backward=backward).status, "passed")


def custom_scale(gradient):
    """``gradient`` makes that of ``s`` from the right one."""

    def backward(saved, dout):
        x, s = saved
        return dout * s, gradient((dout * x).sum(range(x.ndim - jnp.ndim(s))))

    function = jax.custom_vjp(scale)
    function.defvjp(lambda x, s: (x * s, (x, s)), backward)
    return function


def model(factor=1.0, frozen=False):
    """A callable pytree. The gradient of its weight is off by ``factor``."""

    @dataclasses.dataclass
    class Model:
        w: object
        table: object
        eps: float

        def __call__(self, x):
            w = factor * self.w + (1 - factor) * jax.lax.stop_gradient(self.w)
            return jnp.sin(x * w + self.eps) * (jax.lax.stop_gradient(self.table) if frozen else self.table)

        def loss(self, x, power=1):
            return self(x).sum() ** power

    jax.tree_util.register_dataclass(Model, ["w", "table", "eps"], [])
    return Model(jnp.asarray(uniform(5, seed=1)), jnp.asarray(uniform(5, seed=2)), 0.1)


@needs("jax")
class TestJax(Case):
    @classmethod
    def setUpClass(cls):
        global jax, jnp
        import jax
        import jax.numpy as jnp

    def setUp(self):
        self.x = jnp.asarray(uniform(4, 5))

    @parameterized.expand([("float", 0.7), ("scalar", np.float32(0.7)), ("array", uniform(5, seed=1))])
    def test_host_value(self, _, s):
        for check in both(custom_scale(lambda g: g), (self.x, s)):
            result = check()
            self.assertEqual((result.status, result.inputs), ("passed", ("x", "s")))
        for check in both(custom_scale(lambda g: 1.05 * g), (self.x, s)):
            with self.fails("gradient of s"):
                check()

    def test_keyword(self):
        with self.fails("gradient of s"):
            gradcheck(custom_scale(lambda g: 2 * g), self.x, {"s": 0.7})

    def test_the_first_call_gets_them_as_they_are(self):
        seen, w = [], uniform(5)
        gradcheck(lambda x, w, s: seen.append((w, s)) or x * w * s, (self.x, w, 0.7))
        self.assertEqual([type(value) for value in seen[0]], [np.ndarray, float])

    def test_no_gradient(self):
        for check in both(custom_scale(lambda g: None), (self.x, 0.7)):
            self.assertEqual(check().inputs, ("x",))
        for gradient, s in ((lambda g: None, uniform(5)), (jnp.zeros_like, 0.7)):
            for check in both(custom_scale(gradient), (self.x, s)):
                with self.weak("gradient of s is zero, though"):
                    check()

    def test_constants(self):
        identity, key = custom_scale(lambda g: g), jax.random.key(0)
        for name, fn, value in [
            ("static", jax.jit(lambda x, s: identity(x, 1.0) * s, static_argnums=1), 0.7),
            ("read by Python", lambda x, s: identity(x, 1.0) * math.sqrt(s), 0.7),
            ("read by NumPy", lambda x, w: x * np.exp(w), uniform(5)),
            ("whole exponent", lambda x, p: identity(x, 1.0) ** p, 2.0),
            ("mask", lambda x, mask: jnp.where(mask > 0, x, 0), np.tri(4, 5)),
            ("rate", lambda x, p: jax.nn.relu(x) * jax.random.bernoulli(key, 1 - p, x.shape) / (1 - p), 0.25),
        ]:
            with self.subTest(name):
                self.assertEqual(gradcheck(fn, (self.x, value)).inputs, ("x",))

    def test_a_static_argument_hides_no_other(self):
        wrong = custom_scale(lambda g: 2 * g)
        with self.fails("gradient of s"):
            gradcheck(lambda x, a, s: wrong(x, s) * math.sqrt(a), (self.x, 2.0, 0.7))

    def test_other_rules(self):
        shift = jax.custom_jvp(jnp.add)
        shift.defjvp(lambda primals, tangents: (shift(*primals), tangents[0] + tangents[1]))
        self.assertEqual(gradcheck(jax.jit(lambda x, s: shift(x, s)), (self.x, 0.7)).inputs, ("x", "s"))
        with self.fails("gradient of s"):
            gradcheck(lambda x, s: x * (2 * s - jax.lax.stop_gradient(s)), (self.x, 0.7))

    def test_max_calls(self):
        with self.weak("max_calls=4 left any gradient of s unchecked"):
            result = compare(custom_scale(lambda g: 2 * g), scale, (self.x, 0.7), max_calls=4)
        self.assertEqual(result.calls, 4)

    @parameterized.expand(["itself", "method", "partial", "Partial"])
    def test_callable_pytree(self, how):
        def called(net):
            return {
                "itself": net,
                "method": net.loss,
                "partial": functools.partial(net.loss, power=2),
                "Partial": jax.tree_util.Partial(type(net).loss, net),
            }[how]

        self.assertEqual(len(gradcheck(called(model()), self.x).inputs), 3)
        with self.fails(r"gradient of self.*\.w"):
            gradcheck(called(model(1.01)), self.x)

    def test_pytree_with_no_floating_argument(self):
        self.assertEqual(gradcheck(model(), np.arange(5)).inputs, ("self.w", "self.table"))
        with self.fails("gradient of self.w"):
            gradcheck(model(1.01), jnp.arange(5))

    def test_frozen_buffer_warns(self):
        with self.weak("gradient of self.table is zero"):
            gradcheck(model(frozen=True), self.x)
        self.assertEqual(
            gradcheck(model(frozen=True), self.x, inputs_to_check=["x", "self.w"]).status, "passed"
        )

    def test_pytrees_are_paired(self):
        self.assertEqual(compare(model(), model(), self.x).inputs, ("x", "self.w", "self.table"))
        with self.fails("gradient of self.w"):
            compare(model(1.05), model(), self.x)
        with self.weak("gradient of self.w, self.table could not be checked"):
            compare(model(), lambda x: model()(x), self.x)
