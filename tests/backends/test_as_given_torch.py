"""A PyTorch function gets the user's tensors as they are, between guards."""

import io
import warnings
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import compare, gradcheck
from optest.backends.adapter import adapter_for
from tests.backends.test_gradcheck_torch import custom, skewed, tensor
from tests.support.cases import Case
from tests.support.markers import needs

LAYOUTS = {
    "channels_last": lambda x: x.to(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
    "expanded": lambda x: x[:1].expand(x.shape),
    "sliced": lambda x: x[..., ::2],
    "offset": lambda x: x[1:],
    "unfolded": lambda x: x.unfold(3, 3, 1),
}


def geometry(x):
    return x.stride(), x.storage_offset()


def square_unless(is_wrong):
    return custom(torch.square, lambda dout, out, x: (3 if is_wrong(x) else 2) * x * dout)


def beyond(x, count):
    """The element ``count`` places after the last, as a kernel with a pointer reaches it."""
    import ctypes

    address = x.data_ptr() + (x.numel() - 1 + count if count > 0 else count) * x.itemsize
    return torch.frombuffer((ctypes.c_char * x.itemsize).from_address(address), dtype=x.dtype)


@needs("torch")
class TorchCase(Case):
    @classmethod
    def setUpClass(cls):
        global torch
        import torch

        from tests.backends import test_gradcheck_torch

        test_gradcheck_torch.torch = torch

    def doors(self, fn, x, reference=None):
        def declared():
            op = self.use(lambda x: x * x, lambda dout, out, x: 2 * x * dout)
            op.implementation(framework="torch")(lambda x: fn(x))
            self.inputs = {"X": x}
            return self.check_grad("X", "Out")

        return lambda: gradcheck(fn, x), lambda: compare(fn, reference or torch.square, x), declared

    def all_pass(self, *arguments):
        self.assertEqual([door().status for door in self.doors(*arguments)], ["passed"] * 3)

    def all_fail(self, pattern, *arguments):
        for door in self.doors(*arguments):
            with self.fails(pattern):
                door()


class TestLayouts(TorchCase):
    @parameterized.expand([(name, dtype) for name in LAYOUTS for dtype in ("float64", "bfloat16")])
    def test_both_ways(self, name, dtype):
        x, seen = LAYOUTS[name](tensor(2, 3, 4, 6, dtype=dtype).detach()).requires_grad_(), []
        right = square_unless(lambda a: False)
        gradcheck(lambda a: seen.append(geometry(a)) or right(a), x)
        self.assertEqual(seen[0], geometry(x))
        self.all_pass(right, x)
        self.all_fail("gradient of", square_unless(lambda a: geometry(a) == geometry(x)), x)

    def test_a_parameter_keeps_its_layout(self):
        layer, seen = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), []
        layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight.stride()))
        self.assertEqual(gradcheck(layer, tensor(2, 3, 4, 4, dtype="float32")).status, "passed")
        self.assertEqual(seen[0], layer.weight.stride())

    def test_conjugate_bit(self):
        z = tensor(4, 5, dtype="complex128").detach().conj()
        backward = lambda factor: lambda dout, out, x: (factor if x.is_conj() else 2) * x.conj() * dout
        self.assertEqual(gradcheck(custom(torch.square, backward(2)), z).status, "passed")
        with self.fails():
            gradcheck(custom(torch.square, backward(3)), z)

    def test_a_refused_layout_warns(self):
        fn, x = lambda a: a.view(-1).square().view(a.shape), tensor(4, 5).detach().T
        for door in self.doors(fn, x):
            with self.weak("forward refused the memory layout of .* as given"):
                door()
        self.assertEqual(gradcheck(fn, x, contiguous=True).status, "passed")

    def test_a_kernel_that_takes_only_its_layout(self):
        right = square_unless(lambda a: False)
        self.all_pass(lambda a: right(a.T.view(-1)).view(a.T.shape).T, tensor(4, 5).detach().T)

    def test_dropout_in_a_layout(self):
        x, dropout = LAYOUTS["channels_last"](tensor(2, 3, 4, 6)), torch.nn.functional.dropout
        self.assertEqual(gradcheck(lambda a: dropout(skewed(1)(a)), x).status, "passed")
        self.assertEqual(compare(lambda a: dropout(skewed(1)(a)), dropout, x).status, "passed")

    def test_an_unchecked_input_still_requires_a_gradient(self):
        seen = []
        fn = lambda x, w: seen.append(w.requires_grad) or x * w
        gradcheck(fn, (tensor(4), tensor(4, seed=1)), inputs_to_check="x")
        self.assertTrue(all(seen))


class TestGuards(TorchCase):
    @parameterized.expand([(1, "past the end of"), (-1, "before the start of")])
    def test_write(self, count, where):
        def forward(x):
            beyond(x, count).zero_()
            return x * x

        fn = custom(forward, lambda dout, out, x: 2 * x * dout)
        self.all_fail(f"forward writes out of bounds, {where} its argument", fn, tensor(4, 5))

    def test_write_in_backward(self):
        def backward(dout, out, x):
            beyond(dout, 1).zero_()
            return 2 * x * dout

        self.all_fail(
            "backward writes out of bounds, .* argument dout", custom(torch.square, backward), tensor(9)
        )

    def test_read(self):
        forward = lambda x: x * x + 0 * beyond(x, 1) if x.is_contiguous() else x * x
        fn = custom(forward, lambda dout, out, x: 2 * x * dout)
        self.all_fail("forward reads out of bounds of [xX]", fn, tensor(4, 5, dtype="bfloat16"))

    def test_memory_that_is_copied_as_to_a_device(self):
        """Its gaps and guards go there, and come back."""
        gaps = []

        def forward(x):
            gaps.append(x.as_strided((2,), (1,))[1].item())
            return x * x

        backward, x = lambda dout, out, x: 2 * x * dout, tensor(12).detach()[::2]
        with mock.patch.object(type(adapter_for("torch")), "shares_memory", lambda self, device: False):
            self.assertEqual(gradcheck(custom(forward, backward), x).status, "passed")
            self.assertTrue(np.isnan(gaps[0]))
            with self.fails("past the end of"):
                gradcheck(custom(lambda x: beyond(x, 1).zero_() + x * x, backward), tensor(6))


class TestClasses(TorchCase):
    def overriding(self, fn):
        class Overriding(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass():
                    return fn(*args) if func is torch.square else func(*args, **(kwargs or {}))

        return tensor(4, 5).detach().as_subclass(Overriding).requires_grad_()

    def test_torch_function(self):
        square = lambda x: torch.square(x)
        self.all_pass(square, self.overriding(square_unless(lambda x: False)), lambda x: x * x)
        self.all_fail("gradient of", square, self.overriding(square_unless(lambda x: True)), lambda x: x * x)

    def test_plain_subclass(self):
        kind, seen = type("Tagged", (torch.Tensor,), {}), set()
        x = tensor(4, 5, dtype="float32").as_subclass(kind)
        self.all_pass(lambda a: seen.add(type(a)) or a * a, x)
        self.assertEqual(seen, {kind})

    def test_wrapper_subclass(self):
        from torch.testing._internal.two_tensor import TwoTensor
        from torch.utils._pytree import tree_map_only

        class Wrapper(torch.Tensor):
            factor = 1

            def __new__(cls, inner):
                made = torch.Tensor._make_wrapper_subclass(
                    cls, inner.shape, inner.stride(), dtype=inner.dtype
                )
                made.inner = inner
                return made

            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                out = func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))
                return tree_map_only(
                    torch.Tensor, lambda t: cls(t * cls.factor if "cos" in str(func) else t), out
                )

        x = Wrapper(tensor(4, 5).detach()).requires_grad_()
        self.assertEqual(gradcheck(torch.sin, x).status, "passed")
        Wrapper.factor = 2
        with self.fails():
            gradcheck(torch.sin, x)
        with self.assertRaisesRegex(TypeError, "no dense tensor"):
            gradcheck(torch.sin, TwoTensor(x.inner, x.inner + 1).requires_grad_())

    def test_attributes(self):
        x = tensor(4, 5)
        x.is_wrong, x.log = False, torch.zeros(1)

        def fn(a):
            a.log += 1
            return square_unless(lambda _: a.is_wrong)(a)

        self.all_pass(fn, x, lambda a: a * a)
        x.is_wrong = True
        self.all_fail("gradient of", fn, x, lambda a: a * a)
        self.assertEqual(x.log.item(), 0)

    def test_slots(self):
        class Scaled(torch.Tensor):
            __slots__ = ("scale", "unset")

        x = tensor(4, 5).detach().as_subclass(Scaled)
        x.scale = 2.0
        self.assertEqual(gradcheck(lambda a: a * a.scale, x).status, "passed")

    def test_what_a_modules_attributes_hold_is_put_back(self):
        class Logging(torch.nn.Linear):
            def forward(self, x):
                self.steps += 1
                self.log["inputs"].append(x)
                self.log[x.dtype] = self.kinds.add(x.dtype)
                return super().forward(x)

        layer = Logging(5, 3)
        layer.steps, layer.log, layer.kinds = torch.zeros(()), {"inputs": []}, set()
        gradcheck(layer, torch.randn(4, 5))
        compare(torch.nn.Linear(5, 3), layer, torch.randn(4, 5))
        self.assertEqual((layer.steps.item(), layer.log, layer.kinds), (0, {"inputs": []}, set()))

    def test_a_numpy_argument_is_a_copy(self):
        counts = np.zeros(3)
        gradcheck(lambda x, n: (n.fill(1), x.sin())[1], (tensor(4, 5), counts))
        self.assertFalse(counts.any())

    def test_a_lazy_module_is_refused_and_left_intact(self):
        layer, x = torch.nn.LazyLinear(3), torch.randn(4, 5)
        with self.assertRaisesRegex(ValueError, "call it once"):
            gradcheck(layer, x)
        layer(x)
        self.assertEqual(gradcheck(layer, x).status, "passed")

    def test_tensors_that_are_refused_as_given_warn(self):
        with self.weak("refused the tensors as given .*leaf Variable"):
            gradcheck(lambda w: w.mul_(2), torch.nn.Parameter(tensor(4)))
        with self.weak("refused the tensors as given .*requires grad"):
            gradcheck(lambda x, w: x * w.numpy()[0], (tensor(4), tensor(2)), inputs_to_check="x")

    def test_parameters_stay_parameters(self):
        class Scaled(torch.nn.Linear):
            def forward(self, x):
                assert isinstance(self.weight, torch.nn.Parameter)
                return x @ skewed(self.weight.factor)(self.weight).T

        layer, x = Scaled(5, 3, bias=False), tensor(4, 5, dtype="float32")
        layer.weight.factor = 1
        self.assertEqual(gradcheck(layer, x).status, "passed")
        layer.weight.factor = 1.01
        with self.fails("gradient of weight"):
            gradcheck(layer, x)

    @parameterized.expand(["trace", "script", "load"])
    def test_torchscript(self, how):
        def compiled(module):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                made = torch.jit.script(module) if how == "script" else torch.jit.trace(module, x)
                return torch.jit.load(io.BytesIO(made.save_to_buffer())) if how == "load" else made

        class Layer(torch.nn.Module):
            def __init__(self, factor):
                super().__init__()
                self.factor, self.w = factor, torch.nn.Parameter(torch.linspace(1, 2, 5))

            def forward(self, x):
                return x * (self.factor * self.w + (1 - self.factor) * self.w.detach())

        x = tensor(8, 5, dtype="float32")
        plain = torch.nn.Sequential(Layer(1.0), torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3, affine=False))
        net = compiled(plain)
        before = {name: (t, t.clone()) for name, t in net.state_dict(keep_vars=True).items()}
        self.assertEqual(gradcheck(net, x, inputs_to_check=["0.w", "1.weight"]).status, "passed")
        self.assertEqual(compare(net, plain, x, inputs_to_check=["0.w", "1.weight"]).status, "passed")
        for name, now in net.state_dict(keep_vars=True).items():
            self.assertTrue(now is before[name][0] and now.equal(before[name][1]) and now.grad is None, name)
        with self.fails("gradient of w"):
            gradcheck(compiled(Layer(1.01)), x)


class TestCompile(TorchCase):
    def setUp(self):
        torch._dynamo.reset()
        self.addCleanup(torch._dynamo.reset)
        limit = torch._dynamo.config.patch(recompile_limit=2)
        limit.__enter__()
        self.addCleanup(limit.__exit__, None, None, None)

    def compiled(self, factor, **options):
        """A compiler that scales the gradient."""
        backend = lambda graph, _: lambda *args: [skewed(factor)(out) for out in graph(*args)]
        return torch.compile(lambda x: x.sin() * x, backend=backend, **options)

    def runs_compiled(self, fn, x):
        return "Custom" in fn(x).grad_fn.name()

    @parameterized.expand([(False,), (True,)])
    def test_checks_do_not_use_up_the_limit(self, fullgraph):
        fn = self.compiled(1, fullgraph=fullgraph)
        for dtype in ("float32", "bfloat16"):
            self.assertEqual(gradcheck(fn, tensor(4, 5, dtype=dtype)).status, "passed")
        self.assertEqual(compare(fn, lambda x: x.sin() * x, tensor(4, 5)).status, "passed")
        self.assertEqual(torch._dynamo.config.recompile_limit, 2)
        self.assertTrue(self.runs_compiled(fn, tensor(3, dtype="float16")))

    def test_a_limit_that_was_used_up_before(self):
        fn = self.compiled(2)
        with mock.patch("logging.Logger.warning"):
            states = [self.runs_compiled(fn, tensor(4, dtype=d)) for d in ("float16", "float32", "float64")]
        self.assertEqual(states, [True, True, False])
        with self.fails():
            gradcheck(fn, tensor(4, 5))

    def test_a_suppressed_error_warns(self):
        def backend(graph, _):
            raise NotImplementedError("no such op")

        suppressed, quiet = (
            torch._dynamo.config.patch(suppress_errors=True),
            mock.patch("logging.Logger.warning"),
        )
        with suppressed, quiet, self.weak("torch.compile failed, so eager code was checked"):
            gradcheck(torch.compile(lambda x: x.sin(), backend=backend), tensor(4, 5))

    def test_module(self):
        layer, x = torch.nn.Linear(5, 3), tensor(4, 5, dtype="float32")
        net = torch.compile(layer, backend="aot_eager")
        self.assertEqual(gradcheck(net, x).status, "passed")
        net(x).sum().backward()
        self.assertIsNotNone(layer.weight.grad)


class TestFatalErrors(TorchCase):
    @parameterized.expand([("first_call", 1), ("strided_call", 2), ("backward", 3)])
    def test_kernel(self, _, call):
        calls = []

        def fn(x):
            calls.append(1)
            if len(calls) == call:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            return skewed(1)(x * x)

        for door in self.doors(fn, tensor(4, 5).detach().T):
            calls.clear()
            with self.assertRaisesRegex(RuntimeError, "illegal memory access"):
                door()
            self.assertEqual(len(calls), call)

    def test_reference(self):
        calls = []

        def reference(x):
            calls.append(1)
            raise MemoryError

        for x in (tensor(4, 5), tensor(4, 5).detach().T):
            calls.clear()
            with self.assertRaises(MemoryError):
                compare(torch.sin, reference, x)
            self.assertEqual(len(calls), 1)
