"""JAX's and Paddle's functions get the user's tensors as they are."""

import ctypes
import warnings

import numpy as np
from parameterized import parameterized

from optest import compare, gradcheck
from tests.backends import test_gradcheck_jax, test_gradcheck_paddle
from tests.backends.helpers import uniform
from tests.backends.test_gradcheck_jax import array
from tests.backends.test_gradcheck_paddle import tensor
from tests.support.cases import Case, Project
from tests.support.markers import needs

SHARDED = """
import warnings, jax, jax.numpy as jnp, optest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

warnings.simplefilter("error", optest.WeakCheckWarning)
for kind in (AxisType.Auto, AxisType.Explicit):
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",), axis_types=(kind,)), PartitionSpec("rows"))
    x, seen = jax.device_put(jnp.linspace(-1, 1, 24).reshape(4, 6), sharding), []

    def fn(a):
        seen.append(getattr(a, "sharding", None))
        return jnp.sin(a)

    optest.gradcheck(fn, x)
    assert seen[0] == sharding, seen[0]
    optest.compare(fn, jnp.sin, x)
    try:
        optest.gradcheck(lambda a: 2 * a - jax.lax.stop_gradient(a), x)
    except optest.CheckError:
        print("caught")
"""


@needs("jax")
class TestJax(Case):
    @classmethod
    def setUpClass(cls):
        global jax, jnp
        import jax
        import jax.numpy as jnp

        test_gradcheck_jax.TestJax.setUpClass()

    @parameterized.expand([(False,), (True,)])
    def test_narrow_calls_are_in_the_users_mode(self, x64):
        seen = set()

        def fn(x):
            seen.add((x.dtype.name, jax.config.jax_enable_x64))
            return jnp.sin(x)

        with jax.enable_x64(x64):
            gradcheck(fn, array(4, 5))
            compare(fn, jnp.sin, array(4, 5))
        self.assertEqual(seen, {("float32", x64), ("float64", True)})

    def test_an_overflow_that_x64_would_hide(self):
        backward = lambda dout, x: (dout * (1e30 * jnp.ones(x.shape)) * 1e20 / 1e30 / 1e20).astype(x.dtype)
        identity = test_gradcheck_jax.custom(lambda x: x, backward)
        for check in (gradcheck, lambda fn, x: compare(fn, lambda x: x, x)):
            with self.fails():
                check(identity, array(4, 5))
            with jax.enable_x64(True):
                self.assertEqual(check(identity, array(4, 5)).status, "passed")

    def test_random_numbers_are_the_users(self):
        noisy = lambda x, key: x * jax.random.normal(key, x.shape)
        args, before = (array(4, 5), jax.random.key(0)), jax.config.jax_explicit_x64_dtypes
        self.assertEqual(gradcheck(noisy, args).dtypes, ("float32", "float64"))
        self.assertEqual(compare(noisy, noisy, args).status, "passed")
        self.assertEqual(jax.config.jax_explicit_x64_dtypes, before)

    @parameterized.expand([("float32",), ("float64",)])
    def test_a_numpy_constant_serves_both_modes(self, first):
        weights, rows, x = uniform(5, seed=1), np.array([2, 0]), array(4, 5)
        fn = jax.jit(lambda x: (x * weights)[rows])
        for dtype in (first, "float32"):
            with jax.enable_x64(True):
                given = x.astype(dtype)
            result = gradcheck(fn, given)
            self.assertEqual((result.status, result.dtypes[-1], result.refusals), ("passed", "float64", ()))
        for out in (fn(x), fn(x[:3]), x * weights, jnp.sin(weights)):
            self.assertEqual(out.dtype, "float32")
        self.assertEqual(jnp.negative(rows).dtype, "int32")

    def test_weak_type(self):
        seen = []
        fn = lambda x, s: seen.append(jax.typeof(s).weak_type) or x * s
        result = gradcheck(fn, (array(8, dtype="bfloat16"), jnp.asarray(0.5)))
        self.assertEqual((result.status, result.inputs, set(seen)), ("passed", ("x", "s"), {True}))
        seen.clear()
        gradcheck(fn, (array(8), jnp.float32(0.5)))
        self.assertEqual(set(seen), {False})

    def test_sharding(self):
        project = Project(self, {"sharded.py": SHARDED})
        status, text = project.python("sharded.py", XLA_FLAGS="--xla_force_host_platform_device_count=2")
        self.assertEqual((status, text.count("caught")), (0, 2), text)

    def test_indices_of_an_implementation(self):
        self.op_type, self.python_api = "arg_max", jnp.argmax
        self.inputs, self.attrs = {"X": uniform(4, 5).astype("float32")}, {"axis": 1}
        self.outputs = {"Out": self.inputs["X"].argmax(1)}
        self.assertEqual(self.check_output().status, "passed")

    def test_a_fatal_error_in_a_probe(self):
        def fn(x, s):
            if not isinstance(s, float):
                raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
            return x * s

        with self.assertRaisesRegex(RuntimeError, "RESOURCE_EXHAUSTED"):
            gradcheck(fn, (array(4), 0.5))


@needs("paddle")
class TestPaddle(Case):
    @classmethod
    def setUpClass(cls):
        global paddle
        import paddle

        test_gradcheck_paddle.TestPaddle.setUpClass()

    @parameterized.expand(
        [("transposed", lambda x: x.T), ("sliced", lambda x: x[:, ::2]), ("offset", lambda x: x[1:])]
    )
    def test_layout(self, _, view):
        x, seen = view(tensor(4, 6, stop_gradient=True)), []
        fn = lambda a: seen.append((a.strides, a.offset)) or paddle.sin(a)
        self.assertEqual(gradcheck(fn, x).status, "passed")
        self.assertEqual(seen[0], (x.strides, x.offset))
        self.assertEqual(compare(fn, paddle.sin, x).status, "passed")
        self.assertEqual(gradcheck(lambda a: a.tanh_(), x).status, "passed")
        with self.fails():
            gradcheck(lambda a: 2 * a - a.detach() if (a.strides, a.offset) == seen[0] else a * 1, x)

    @parameterized.expand(["float32", "bfloat16"])
    def test_guards(self, dtype):
        def forward(x):
            ctypes.memset(x.data_ptr() + x.size * x.element_size(), 0, x.element_size())
            return x * x

        fn = test_gradcheck_paddle.custom(forward, lambda dout, x: 2 * x * dout)
        with self.fails("forward writes out of bounds, past the end of"):
            compare(fn, lambda x: x * x, tensor(4, 5, dtype=dtype))

    def test_attributes(self):
        class Scaled(paddle.nn.Linear):
            def forward(self, x):
                weight, factor = self.weight, self.weight.factor
                return x @ (factor * weight + (1 - factor) * weight.detach()) * x.gain + self.bias

        layer, x = Scaled(5, 3), tensor(4, 5)
        layer.weight.factor, x.gain = 1.0, 2.0
        self.assertEqual(gradcheck(layer, x).status, "passed")
        layer.weight.factor = 1.01
        with self.fails("gradient of weight"):
            gradcheck(layer, x)

    def test_a_weight_that_is_computed_from_parameters(self):
        result = gradcheck(paddle.nn.utils.weight_norm(paddle.nn.Linear(5, 3)), tensor(4, 5, dtype="float32"))
        self.assertEqual(
            (result.status, set(result.inputs[1:])), ("passed", {"bias", "weight_v", "weight_g"})
        )

    @parameterized.expand([(full, used) for full in (True, False) for used in (True, False)])
    def test_to_static(self, full_graph, was_called):
        class Layer(paddle.nn.Linear):
            def forward(self, x):
                weight = self.weight + (self.weight - self.weight.detach()) * (self.factor - 1)
                return paddle.tanh(x @ weight + self.bias)

        def static(factor):
            layer = Layer(5, 3)
            layer.factor = factor
            layer = paddle.jit.to_static(layer, full_graph=full_graph, backend=None)
            return (layer(x), layer)[1] if was_called else layer

        warnings.filterwarnings("ignore", module="paddle")
        x = tensor(4, 5)
        layer = static(1.0)
        self.assertEqual(gradcheck(layer, x).inputs[1:], ("weight", "bias"))
        self.assertIsNone(layer.weight.grad)
        out = layer(x)
        out.sum().backward()
        self.assertIsNotNone(layer.weight.grad)
        np.testing.assert_allclose(out.numpy(), paddle.tanh(x @ layer.weight + layer.bias).numpy(), atol=1e-6)
        with self.fails("gradient of weight"):
            gradcheck(static(1.01), x)
