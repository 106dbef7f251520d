"""The crossing between NumPy and each framework, apart from any check."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal
from parameterized import parameterized

from optest.backends.adapter import adapter_for
from optest.backends.bridge import Bridge
from optest.core.dtypes import BFLOAT16, as_dtype
from optest.core.errors import ContractError
from optest.core.kernel import grad_name
from optest.numerics.guards import guarded
from tests.backends.helpers import FLOATS, Strict, gapped, uniform
from tests.support.markers import needs
from tests.support.properties import seeded_examples


class EveryFramework:
    def kernel(self, function, seed=1):
        named = lambda tensors: {"out": function(**tensors)}
        return Bridge(adapter_for(self.framework), named, "cpu", seed).kernel("test")

    def test_every_bfloat16_crosses_exactly(self):
        bits = np.arange(2**16, dtype=np.uint16)
        out = self.kernel(lambda x: x).forward({"x": bits.copy().view(BFLOAT16)})["out"]
        self.assertEqual(out.dtype, BFLOAT16)
        assert_array_equal(out.view(np.uint16), bits)

    def test_shapes_and_dtypes_survive(self):
        @seeded_examples(40)
        @given(
            array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
            st.sampled_from([*FLOATS, "complex64", "complex128", "int64", "int32", "bool"]),
            st.booleans(),
        )
        def run(shape, dtype, strided):
            x = np.asarray(uniform(*shape) * 3).astype(as_dtype(dtype))
            out = self.kernel(lambda x: x).forward({"x": gapped(x) if strided and shape else x.copy()})["out"]
            self.assertEqual((out.shape, out.dtype, out.tobytes()), (x.shape, x.dtype, x.tobytes()))

        run()

    def test_the_backward_as_a_kernel_gives_zeros_for_an_unused_input(self):
        inputs = {"x": uniform(3), "unused": uniform(2), grad_name("out"): np.ones(3)}
        backward = self.kernel(lambda x, unused: x * x).second_order(("x", "unused"), ("out",))
        found = backward.forward(inputs)
        assert_array_equal(found[grad_name("x")], 2 * uniform(3))
        assert_array_equal(found[grad_name("unused")], np.zeros(2))

    def test_gradient_of_each_floating_input(self):
        x, y, dout = uniform(3, 4), uniform(3, 4, seed=1), uniform(3, 4, seed=2)
        inputs = {"x": x, "y": y, "unused": y.copy(), "index": np.arange(3)}
        found = self.kernel(lambda x, y, unused, index: x * y).backward({"out": dout}, {}, inputs)
        assert_allclose(found["x"], dout * y, rtol=1e-14)
        assert_allclose(found["y"], dout * x, rtol=1e-14)
        self.assertIsNone(found["index"])
        self.assertFalse(np.any(found["unused"]))

    def test_complex_gradient_is_the_conjugate_one(self):
        z, dout = uniform(5) + 1j * uniform(5, seed=1), uniform(5, seed=2) + 1j * uniform(5, seed=3)
        found = self.kernel(lambda z: z * z).backward({"out": dout}, {}, {"z": z})
        assert_allclose(found["z"], dout * np.conj(2 * z), rtol=1e-14)

    def test_second_order(self):
        x, dout, weight = uniform(5), uniform(5, seed=1), uniform(5, seed=2)
        kernel = self.kernel(lambda x: x * x * x).second_order(["x"], ["out"])
        inputs = {"x": x, "out@GRAD": dout}
        assert_allclose(kernel.forward(inputs)["x@GRAD"], 3 * x**2 * dout, rtol=1e-14)
        found = kernel.backward({"x@GRAD": weight}, {}, inputs)
        assert_allclose(found["x"], 6 * x * dout * weight, rtol=1e-14)
        assert_allclose(found["out@GRAD"], 3 * x**2 * weight, rtol=1e-14)

    def test_unchecked_output_with_an_infinite_slope(self):
        named = lambda tensors: {"a": tensors["x"] * 2, "b": tensors["x"] ** 0.5}
        kernel = Bridge(adapter_for(self.framework), named, "cpu", 1).kernel("test")
        found = kernel.backward({"a": np.ones(2), "b": np.zeros(2)}, {}, {"x": np.zeros(2)})
        assert_array_equal(found["x"], [2, 2])

    def test_output_that_is_no_tensor(self):
        with self.assertRaisesRegex(ContractError, f"ndarray for out, but a {self.framework} tensor"):
            self.kernel(lambda x: np.ones(2)).forward({"x": np.ones(2)})


class Mutable(EveryFramework):
    def test_overwritten_input_shows(self):
        x = guarded(np.ones(3), None, "nan")
        self.kernel(lambda x: x.add_(x)).forward({"x": x})
        assert_array_equal(x, [2, 2, 2])

    def test_detached_output_has_no_gradient(self):
        found = self.kernel(lambda x: x.detach() * 2).backward({"out": np.ones(3)}, {}, {"x": np.ones(3)})
        self.assertEqual(found, {"x": None})

    def test_random_numbers_follow_the_seed_alone(self):
        module = __import__(self.framework)
        dropout = lambda x: module.nn.functional.dropout(x, 0.5)
        x = uniform(8, 9)
        self.seed(5)
        expected = module.rand([4]).numpy()
        self.seed(5)
        first = self.kernel(dropout).forward({"x": x})["out"]
        assert_array_equal(module.rand([4]).numpy(), expected)
        assert_array_equal(self.kernel(dropout).forward({"x": gapped(x)})["out"], first)
        found = self.kernel(dropout).backward({"out": gapped(x)}, {}, {"x": gapped(x)})
        assert_array_equal(found["x"], first)
        self.assertFalse(np.array_equal(self.kernel(dropout, seed=2).forward({"x": x})["out"], first))

    def test_under_no_grad(self):
        module = __import__(self.framework)
        with module.no_grad():
            found = self.kernel(lambda x: x * 2).backward({"out": np.ones(1)}, {}, {"x": np.ones(1)})
            self.assertFalse(module.is_grad_enabled())
        assert_array_equal(found["x"], [2])


@needs("torch")
class TestTorch(Mutable, Strict):
    framework = "torch"

    def seed(self, seed):
        import torch

        torch.manual_seed(seed)

    @parameterized.expand(FLOATS)
    def test_strides_are_kept(self, dtype):
        seen = []
        x = gapped(uniform(3, 4).astype(as_dtype(dtype)))
        self.kernel(lambda x: seen.append(x.stride()) or x).forward({"x": x})
        self.assertEqual(seen, [(2, 12)])

    def test_under_inference_mode(self):
        import torch

        with torch.inference_mode():
            found = self.kernel(lambda x: x * x).backward({"out": np.ones(1)}, {}, {"x": np.ones(1)})
        assert_array_equal(found["x"], [2])

    def test_argument_that_torch_takes_as_a_constant(self):
        import torch

        loss = lambda x, weight: torch.nn.functional.nll_loss(x, torch.tensor([1]), weight, reduction="sum")
        inputs = {"x": np.ones((1, 2)), "weight": np.array([2.0, 3.0])}
        found = self.kernel(loss).backward({"out": np.ones(())}, {}, inputs)
        assert_array_equal(found["x"], [[0, -3]])
        self.assertIsNone(found["weight"])


@needs("paddle")
class TestPaddle(Mutable, Strict):
    framework = "paddle"

    def seed(self, seed):
        import paddle

        paddle.seed(seed)

    def test_in_static_mode(self):
        import paddle

        paddle.enable_static()
        self.addCleanup(paddle.disable_static)
        found = self.kernel(paddle.square).backward({"out": np.ones(1)}, {}, {"x": np.ones(1)})
        assert_array_equal(found["x"], [2])
        self.assertFalse(paddle.in_dynamic_mode())


@needs("jax")
class TestJax(EveryFramework, Strict):
    framework = "jax"

    def test_x64_is_on_only_during_the_call(self):
        import jax

        before = jax.config.jax_enable_x64
        self.assertEqual(self.kernel(lambda x: x / 3).forward({"x": np.ones(1)})["out"][0], 1 / 3)
        with self.assertRaises(ZeroDivisionError):
            self.kernel(lambda x: 1 / 0).forward({"x": np.ones(1)})
        self.assertEqual(jax.config.jax_enable_x64, before)
