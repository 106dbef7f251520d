"""The judge of ``compare`` behind ``OpTest`` and ``gradcheck``."""

import numpy as np
from parameterized import parameterized

from optest import get_op, gradcheck
from tests.compare.helpers import SHIPPED, TorchCase, chopped, custom, normal, running_sum, tensor, widened
from tests.support.cases import Case
from tests.support.markers import needs

CHECKS = ["check_output", "check_grad", "compare_grad"]


def run(test, check, inputs, **options):
    return getattr(test, check)(*(() if check == "check_output" else (inputs, "Out")), **options)


def sine(x):
    return np.sin(x)


def sine_grad(dout, out, x):
    return dout * np.cos(x)


def truncated(function):
    """A kernel that chops its result, in bfloat16 only."""

    def kernel(*arrays):
        found = function(*(array.astype("float64") for array in arrays))
        return (chopped(found, 7) if arrays[-1].dtype == "bfloat16" else found).astype(arrays[-1].dtype)

    return kernel


class EveryFramework:
    """A subclass gives the module ``xp``, ``array`` and ``stop``."""

    def declare(self, out=1.0, dx=1.0):
        self.use(widened(sine, out), widened(sine_grad, dx))

    @parameterized.expand(SHIPPED)
    def test_tensors_as_inputs(self, dtype):
        self.inputs, self.reference = {"X": self.array(normal(16, 24), dtype)}, sine
        self.declare()
        self.assertEqual((self.check_output().dtype, self.check_grad(["X"], "Out").dtype), (dtype, dtype))
        self.declare(out=1.03)
        with self.fails("Out"):
            self.check_output()

    @parameterized.expand(SHIPPED)
    def test_dtype(self, dtype):
        self.inputs, self.dtype = {"X": normal(16, 24)}, getattr(self.xp, dtype)
        self.declare()
        self.assertEqual(self.check_grad(["X"], "Out").dtype, dtype)

    @parameterized.expand([("tensors", "float32"), ("tensors", "bfloat16"), ("arrays", "float32")])
    def test_function_as_reference(self, given, dtype):
        x = normal(32, 48, dtype=dtype) if given == "arrays" else self.array(normal(32, 48), dtype)
        self.inputs, self.reference = {"X": x}, self.reference_sine()
        self.declare()
        self.check_output()
        self.check_grad(["X"], "Out")
        self.declare(out=1.02)
        with self.fails("Out"):
            self.check_output()
        self.declare(dx=1.02)
        with self.fails("gradient of X"):
            self.check_grad(["X"], "Out")

    def test_straight_through_estimator(self):
        self.inputs = {"X": self.array(normal(16, 24) * 4, "float32")}
        self.reference = lambda x: x + self.stop(self.xp.round(x) - x)
        self.use(lambda x: np.rint(x), lambda dout, out, x: dout.copy())
        self.check_output()
        self.check_grad(["X"], "Out")
        for gain in (0, 1.01):
            self.use(lambda x: np.rint(x), widened(lambda dout, out, x: dout, gain))
            with self.fails("gradient of X"):
                self.check_grad(["X"], "Out")


@needs("torch")
class TestTorch(EveryFramework, Case):
    def setUp(self):
        global torch
        import torch

        self.xp = torch

    def array(self, values, dtype):
        return torch.tensor(values).to(getattr(torch, dtype)).requires_grad_()

    def stop(self, x):
        return x.detach()

    def reference_sine(self):
        return lambda x: torch.sin(x.float()).to(x.dtype)


@needs("jax")
class TestJax(EveryFramework, Case):
    def setUp(self):
        global jax
        import jax

        self.xp = jax.numpy

    def array(self, values, dtype):
        return jax.numpy.asarray(values, dtype)

    def stop(self, x):
        return jax.lax.stop_gradient(x)

    def reference_sine(self):
        return jax.numpy.sin


@needs("paddle")
class TestPaddle(EveryFramework, Case):
    def setUp(self):
        global paddle
        import paddle

        self.xp = paddle

    def array(self, values, dtype):
        return paddle.to_tensor(values).astype(dtype)

    def stop(self, x):
        return x.detach()

    def reference_sine(self):
        return lambda x: paddle.sin(x.astype("float32")).astype(x.dtype)


class TestSmallFaults(Case):
    def setUp(self):
        self.dtype, self.inputs, self.reference = "bfloat16", {"X": normal(64, 128)}, sine

    def test_op_as_reference(self):
        self.reference = get_op("sin")
        self.use(widened(sine), widened(sine_grad))
        self.check_output()
        self.check_grad(["X"], "Out")
        self.use(widened(lambda x: np.cos(x)), widened(lambda dout, out, x: -dout * np.sin(x)))
        with self.fails("Out"):
            self.check_output()
        with self.fails():
            self.check_grad(["X"], "Out")

    def test_errors(self):
        self.use(widened(sine), widened(sine_grad))
        for result, name in [(self.check_output(), "Out"), (self.check_grad(["X"], "Out"), "X@GRAD")]:
            kernel, reference, resolution = result.errors[name]
            self.assertTrue(2**-11 < kernel < 2**-8 and reference > 0 and resolution < 2**-6, result)
            self.assertIn(name, str(result))

    def test_truncation(self):
        self.use(lambda x: truncated(sine)(x), truncated(sine_grad))
        with self.fails("truncat|towards? zero"):
            self.check_output()
        with self.fails("truncat|towards? zero"):
            self.check_grad(["X"], "Out")

    @parameterized.expand(CHECKS)
    def test_implementation_that_truncates(self, check):
        del self.reference
        op = self.use(widened(sine), widened(sine_grad))
        mine = op.implementation("mine", dtypes=["bfloat16"])(widened(sine))
        mine.backward(widened(sine_grad))
        run(self, check, ["X"])
        op.implementation("mine", dtypes=["bfloat16"], replace=True)(
            lambda x: (truncated if check == "check_output" else widened)(sine)(x)
        ).backward(truncated(sine_grad))
        with self.fails("mine"):
            run(self, check, ["X"])

    @parameterized.expand(["float16", "bfloat16"])
    def test_accumulator(self, dtype):
        self.dtype, self.inputs = dtype, {"X": normal(512, 64), "B": normal(64)}
        summing = lambda wide: lambda dout, out, x, b: (dout.copy(), running_sum(dout.T, wide or x.dtype))
        op = self.use(lambda x, b: x + b, summing("float64"), ["X", "B"])
        mine = op.implementation("mine", dtypes=[dtype])(lambda x, b: x + b)
        del self.reference
        mine.backward(summing("float32"))
        self.compare_grad()
        mine.backward(summing(None))
        with self.fails("(?s)mine.*gradient of B"):
            self.compare_grad()
        with self.fails("(?s)mine.*accumulat"):
            self.check_grad(["B"], "Out")


class TestPythonApi(TorchCase):
    python_api_framework = "torch"

    @parameterized.expand(CHECKS)
    def test_truncation(self, check):
        chop = lambda x, like: x.new_tensor(chopped(x.numpy(), 7)).to(like.dtype)
        slope = lambda dout, x: dout.float() * x.float().cos()
        self.op_type, self.dtype, self.inputs = "sin", "bfloat16", {"X": normal(64, 128)}
        self.python_api = lambda x: x.sin()
        run(self, check, ["X"])
        narrow = custom(lambda x: chop(x.float().sin(), x), lambda dout, x: chop(slope(dout, x), x))
        self.python_api = lambda x: narrow(x) if x.element_size() == 2 else x.sin()
        with self.fails("python_api"):
            run(self, check, ["X"])

    def test_accumulator(self):
        self.op_type, self.dtype, self.inputs = "reduce_sum", "float16", {"X": normal(512, 64)}
        self.python_api = lambda x: x.sum(0)
        self.check_output()
        self.python_api = lambda x: sum(x)
        with self.fails("(?s)python_api.*accumulat"):
            self.check_output()


class TestPrecision(TorchCase):
    def declare(self, cuts_dout=True, **options):
        def cut(x):
            return x + (x.new_tensor(chopped(x.detach().numpy(), 10)) - x).detach()

        def dot(a, b):
            return cut(a) @ cut(b) if a.element_size() == 4 else a @ b

        apply = custom(dot, lambda dout, a, b: (dot(dout, b.T), dot(a.T, dout)))
        product = lambda x, y: apply(x, y) if cuts_dout else dot(x, y)

        self.dtype, self.inputs = "float32", {"X": normal(16, 48), "Y": normal(48, 24, seed=1)}
        op = self.use(lambda x, y: x @ y, lambda dout, out, x, y: (dout @ y.T, x.T @ dout), ["X", "Y"])
        op.implementation("cores", framework="torch", **options)(product)

    def check(self, name, **options):
        return run(self, name, ["X", "Y"], **options)

    @parameterized.expand([*CHECKS, "check_edges"])
    def test_on_a_check(self, name):
        self.declare()
        with self.weak('precision="tf32"'):
            self.check(name)
        self.assertEqual(self.check(name, precision="tf32").status, "passed")
        with self.fails("cores"):
            self.check(name, precision="float32")
        with self.assertRaisesRegex(ValueError, "unknown precision"):
            self.check(name, precision="tf23")

    def test_backward_reads_the_cut_operands(self):
        self.declare(cuts_dout=False)
        self.check("check_grad", precision="tf32")
        with self.fails("cores"):
            self.check("check_grad", precision="float32")

    def test_on_check_double_grad(self):
        self.declare()
        self.check("check_double_grad", precision="tf32")
        with self.fails("cores"):
            self.check("check_double_grad", precision="float32")

    @parameterized.expand(CHECKS)
    def test_on_an_implementation(self, name):
        self.declare(precision="tf32")
        self.assertEqual(self.check(name).status, "passed")
        self.declare(precision="float32")
        with self.fails("cores"):
            self.check(name)


class TestGradcheck(Case):
    @parameterized.expand(SHIPPED)
    def test_forward_is_wrong_only_when_narrow(self, dtype):
        x, backward = normal(32, 48, dtype=dtype), widened(sine_grad)
        self.assertEqual(list(gradcheck(widened(sine), x, backward=backward).errors), ["out", "x@GRAD"])
        with self.fails(r"\bout is"):
            gradcheck(lambda x: widened(sine, 1.02 if x.dtype == dtype else 1)(x), x, backward=backward)


class TestTorchGradcheck(TorchCase):
    def test_forward_accumulates_in_its_dtype(self):
        x = tensor(512, 32, dtype="bfloat16")
        gradcheck(lambda x: x.sum(0), x)
        with self.fails("(?s)out is.*accumulat"):
            gradcheck(custom(sum, lambda dout, x: dout.expand_as(x).clone()), x)
