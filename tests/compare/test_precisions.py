"""``precision=``, float8 and quantised codes."""

import ml_dtypes
import numpy as np
from parameterized import parameterized

from optest import compare, gradcheck
from tests.compare.helpers import WRONG_OUT, Compared, TorchCase, chopped, custom, normal, tensor, widened

FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]
NAMES_TF32 = 'precision="tf32"'


class Torch(TorchCase):
    @classmethod
    def setUpClass(cls):
        global torch
        import torch

        super().setUpClass()


def cut(x, bits=10, nearest=False):
    """float32 operands as a tensor core reads them."""
    word = x.contiguous().view(torch.int32) + nearest * 2 ** (22 - bits)
    return (word & -(2 ** (23 - bits))).view(torch.float32)


def product(a, b):
    return a @ b


def cut_product(factor=1.0, **how):
    dot = lambda a, b: cut(a, **how) @ cut(b, **how) * factor
    return custom(dot, lambda dout, a, b: (dot(dout, b.T), dot(a.T, dout)))


def operands(dtype="float32"):
    return tensor(32, 96, dtype=dtype), tensor(96, 48, dtype=dtype, seed=1)


def gelu(x, tanh=lambda x: x.tanh(), cubic=0.044715):
    return 0.5 * x * (1 + tanh(0.7978845608028654 * (x + cubic * x**3)))


class TestTF32(Torch):
    @parameterized.expand([("chopped", False), ("rounded", True)])
    def test_three_outcomes(self, _, nearest):
        kernel = cut_product(nearest=nearest)
        with self.weak(NAMES_TF32):
            self.assertEqual(compare(kernel, product, operands()).status, "weak")
        self.passes(kernel, product, operands(), precision="tf32")
        self.rejects("TF32", kernel, product, operands(), precision="float32")

    def test_only_in_backward(self):
        kernel = custom(product, lambda dout, a, b: (cut(dout) @ cut(b.T), a.T @ dout))
        with self.weak(NAMES_TF32):
            compare(kernel, product, operands())
        self.rejects("gradient", kernel, product, operands(), precision="float32")

    @parameterized.expand([(None,), ("float32",), ("tf32",)])
    def test_full_float32_passes_cleanly(self, precision):
        in_halves = lambda a, b: a[:, :48] @ b[:48] + a[:, 48:] @ b[48:]
        self.passes(in_halves, product, operands(), precision=precision)

    @parameterized.expand([(None,), ("tf32",)])
    def test_is_no_excuse(self, precision):
        self.rejects(WRONG_OUT, cut_product(1.005), product, operands(), precision=precision)
        self.rejects(WRONG_OUT, cut_product(bits=7), product, operands(), precision=precision)

    def test_small_factor_on_a_product_is_not_tf32(self):
        self.rejects("factor", lambda a, b: a @ b * 1.0001, product, operands())

    def test_wrong_epsilon_is_not_tf32(self):
        norm = lambda eps: lambda x: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        self.rejects(WRONG_OUT, norm(1e-4), norm(1e-6), tensor(32, 64))

    def test_wrong_epsilon_before_a_product_is_not_tf32(self):
        layer = lambda eps: lambda a, b: a * (a.square().mean(-1, keepdim=True) + eps).rsqrt() @ b
        self.rejects(WRONG_OUT, layer(1e-4), layer(1e-6), operands())

    def test_other_gelu_is_not_fast_tanh(self):
        self.rejects(WRONG_OUT, gelu, torch.nn.functional.gelu, tensor(32, 64))
        self.rejects(WRONG_OUT, lambda x: gelu(x, cubic=0.0445), gelu, tensor(32, 64))

    def test_fast_tanh(self):
        coarse = lambda x: cut(x.tanh(), nearest=True)
        tanh = custom(coarse, lambda dout, x: dout * (1 - coarse(x) ** 2))
        kernel, x = lambda x: gelu(x.float(), tanh).to(x.dtype), tensor(32, 64)
        with self.weak(NAMES_TF32):
            compare(kernel, gelu, x)
        self.passes(kernel, gelu, x, precision="tf32")
        self.rejects(WRONG_OUT, kernel, gelu, x, precision="float32")
        for dtype in ("float16", "bfloat16"):
            self.passes(kernel, gelu, tensor(32, 64, dtype=dtype))


class TestNumpyTF32(Compared):
    def test_three_outcomes(self):
        kernel = lambda a, b: chopped(a, 10) @ chopped(b, 10)
        arguments = normal(32, 96, dtype="float32"), normal(96, 48, dtype="float32", seed=1)
        with self.weak(NAMES_TF32):
            compare(kernel, product, arguments)
        self.passes(kernel, product, arguments, precision="tf32")
        self.rejects(WRONG_OUT, kernel, product, arguments, precision="float32")
        self.rejects(WRONG_OUT, lambda a, b: a @ b * 1.0001, product, arguments)


class TestAutocast(Torch):
    def mixed(self, dtype, factor=1.0):
        def kernel(a, b):
            with torch.autocast("cpu", getattr(torch, dtype)):
                return (a @ b).float().tanh() * factor

        return kernel

    @parameterized.expand(["bfloat16", "float16"])
    def test_both_ways(self, dtype):
        (a, b), reference = operands(), lambda a, b: (a @ b).tanh()
        arguments = a, (b / 10).detach().requires_grad_()
        self.passes(self.mixed(dtype), reference, arguments, precision=dtype)
        self.passes(self.mixed(dtype), reference, arguments, precision=getattr(torch, dtype))
        self.rejects(WRONG_OUT, self.mixed(dtype, 1.03), reference, arguments, precision=dtype)
        self.rejects(WRONG_OUT, self.mixed(dtype), reference, arguments, precision="float32")

    @parameterized.expand(["bfloat16", "float16"])
    def test_it_is_seen_without_being_declared(self, dtype):
        reference, arguments = lambda a, b: (a @ b).tanh(), (operands()[0], operands()[1].detach() / 10)
        with self.weak(f'precision="{dtype}"'):
            compare(self.mixed(dtype), reference, arguments)
        with self.weak(f'precision="{dtype}"'):
            gradcheck(self.mixed(dtype), arguments)
        self.rejects(WRONG_OUT, self.mixed(dtype, 1.03), reference, arguments)

    def test_failure_names_the_precision(self):
        kernel = lambda a, b: (a.bfloat16() @ b.bfloat16()).float()
        self.rejects('precision="bfloat16"', kernel, product, operands())
        self.rejects(WRONG_OUT, kernel, product, operands(), precision="float16")

    def test_output_stays_narrow(self):
        kernel = torch.autocast("cpu", torch.bfloat16)(product)
        self.passes(kernel, product, operands(), precision="bfloat16")

    def test_check_runs_under_autocast(self):
        with torch.autocast("cpu", torch.bfloat16):
            self.passes(lambda a, b: (b.T @ a.T).T, product, operands(), precision="bfloat16")
            self.rejects(WRONG_OUT, lambda a, b: a @ b * 1.03, product, operands(), precision="bfloat16")


class TestFloat8(Compared):
    @parameterized.expand(FLOAT8S)
    def test_inputs(self, dtype):
        arguments = normal(32, 96, dtype=dtype), normal(96, 48, dtype=dtype, seed=1)
        reference = lambda a, b: (a.astype("float64") @ b.astype("float64")).astype("bfloat16")
        kernel = lambda f: lambda a, b: (a.astype("float32") @ b.astype("float32") * f).astype("bfloat16")
        self.passes(kernel(1), reference, arguments)
        self.rejects(WRONG_OUT, kernel(1.02), reference, arguments)

    @parameterized.expand(FLOAT8S)
    def test_inputs_and_outputs(self, dtype):
        x = normal(64, 64, dtype=dtype)
        self.assertEqual(self.passes(widened(np.tanh), np.tanh, x).dtype, dtype)
        self.rejects(WRONG_OUT, widened(np.tanh, 1.25), np.tanh, x)

    @parameterized.expand(FLOAT8S)
    def test_as_a_tests_dtype(self, dtype):
        self.dtype, self.inputs, self.reference = dtype, {"X": normal(64, 64)}, np.sin
        sine, slope = lambda x: np.sin(x), lambda dout, out, x: dout * np.cos(x)
        self.use(widened(sine), widened(slope))
        self.assertEqual(self.check_output().dtype, dtype)
        self.check_grad(["X"], "Out")
        self.use(widened(sine), widened(slope, 1.3))
        with self.fails("gradient of X"):
            self.check_grad(["X"], "Out")
        self.use(lambda x: widened(sine, 1.25 if x.dtype == dtype else 1)(x))
        with self.fails("Out"):
            self.check_output()

    @parameterized.expand(FLOAT8S)
    def test_as_a_precision(self, dtype):
        arguments = normal(32, 96, dtype="float32"), normal(96, 48, dtype="float32", seed=1)
        coded = lambda x: x.astype(dtype).astype("float32")
        self.passes(lambda a, b: coded(a) @ coded(b), product, arguments, precision=dtype)
        self.rejects(WRONG_OUT, lambda a, b: coded(a) @ coded(b), product, arguments)
        self.rejects(WRONG_OUT, lambda a, b: coded(a) @ coded(b) * 1.5, product, arguments, precision=dtype)


class TestTorchFloat8(Torch):
    @parameterized.expand(FLOAT8S)
    def test_inputs(self, dtype):
        arguments = [x.detach() for x in operands(dtype)]
        reference = lambda a, b: a.bfloat16() @ b.bfloat16()
        self.passes(lambda a, b: (a.float() @ b.float()).bfloat16(), reference, arguments)
        self.rejects(WRONG_OUT, lambda a, b: (a.float() @ b.float() * 1.02).bfloat16(), reference, arguments)

    @parameterized.expand(FLOAT8S)
    def test_outputs_with_their_scales(self, dtype):
        code, x = getattr(torch, dtype), tensor(64, 128, dtype="bfloat16", grad=False)

        def reference(x):
            scale = x.float().abs().amax(1, keepdim=True) / 448
            return (x.float() / scale).to(code), scale

        def kernel(x, top=448):
            largest = x.float().abs().amax(1, keepdim=True)
            return (x.float() * (top / largest)).to(code), largest / 448

        self.passes(kernel, reference, x, modes=[])
        self.rejects(r"out\[0\]", lambda x: kernel(x, 440), reference, x, modes=[])

    @parameterized.expand(FLOAT8S)
    def test_fake_quantisation(self, dtype):
        coded = lambda x: (x.float() / 0.37).to(getattr(torch, dtype)).to(x.dtype) * 0.37
        x, reference = tensor(64, 128), lambda x: x + (coded(x) - x).detach()
        self.passes(custom(coded, lambda dout, x: dout.clone()), reference, x)
        self.rejects("gradient", custom(coded, lambda dout, x: dout * 1.01), reference, x)
        self.rejects(WRONG_OUT, lambda x: x.clone(), reference, x)


class Codes:
    """Quantising 16-bit values: the kernel's scaled value is rounded, so some codes land next door."""

    def setUp(self):
        self.x = normal(64, 128, dtype="float16")

    def reference(self, x):
        return self.encode(x / 0.037)

    def test_chance(self):
        kernel = lambda x: self.encode(x * np.float16(1 / 0.037))
        self.assertTrue((kernel(self.x) != self.reference(self.x.astype("float64"))).any())
        self.passes(kernel, self.reference, self.x)

    def test_truncation(self):
        self.rejects(WRONG_OUT, lambda x: self.encode(self.truncate(x / 0.037)), self.reference, self.x)

    def test_wrong_scale(self):
        self.rejects(WRONG_OUT, lambda x: self.encode(x / 0.0373), self.reference, self.x)

    def test_one_code_far_from_a_midpoint(self):
        self.x[5, 7] = 8 * 0.037

        def kernel(x):
            codes = self.reference(x)
            codes[5, 7] = self.after_eight
            return codes

        self.rejects(r"out\[5, 7\]", kernel, self.reference, self.x)


class TestInt8(Codes, Compared):
    after_eight, truncate = 9, np.trunc

    def encode(self, x):
        return np.rint(x).clip(-127, 127).astype("int8")


class TestInt8StoredWide(TestInt8):
    def encode(self, x):
        return super().encode(x).astype(x.dtype)


class TestE4M3(Codes, Compared):
    code, after_eight = ml_dtypes.float8_e4m3fn, 9

    def encode(self, x):
        return x.astype(self.code)

    def truncate(self, x):
        return chopped(x, ml_dtypes.finfo(self.code).nmant).astype(x.dtype)


class TestE5M2(TestE4M3):
    code, after_eight = ml_dtypes.float8_e5m2, 10


class TestE4M3StoredWide(TestE4M3):
    def encode(self, x):
        return super().encode(x).astype(x.dtype)
