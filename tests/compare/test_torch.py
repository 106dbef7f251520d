"""``compare`` on PyTorch's functions and modules."""

import copy
import functools
import os
from unittest import mock
from warnings import catch_warnings, simplefilter

from parameterized import parameterized

from optest import WeakCheckWarning, compare, get_op, gradcheck
from tests.compare.helpers import (
    SHIPPED,
    WRONG_OUT,
    TorchCase,
    custom,
    fused_rms_norm,
    norm_arguments,
    rms_norm,
    tensor,
)

OVERWRITES = "modifie|overwr|changed"


class Torch(TorchCase):
    @classmethod
    def setUpClass(cls):
        global torch, nn, F
        import torch
        from torch import nn
        from torch.nn import functional as F

        super().setUpClass()


def sine(x):
    return x.sin()


def step(rate):
    def update(x, average):
        average.lerp_(x.detach().mean(0), rate)
        return x.sin()

    return update


class TestFunctions(Torch):
    @parameterized.expand([("int", 5, 7), ("complex", 5j, 7j)])
    def test_python_numbers_are_outputs(self, _, right, wrong):
        x, returning = tensor(4, 5), lambda number: lambda x: (x.sin(), number)
        self.passes(returning(right), returning(right), x)
        self.rejects(r"out\[1\] is wrong", returning(right), returning(wrong), x)

    @parameterized.expand(SHIPPED)
    def test_both_ways(self, dtype):
        arguments = norm_arguments(dtype)
        result = self.passes(fused_rms_norm(), rms_norm, arguments)
        self.assertEqual(list(result.errors), ["out", "x@GRAD", "w@GRAD"])
        self.rejects(WRONG_OUT, fused_rms_norm(out=1.01), rms_norm, arguments)
        self.rejects("gradient of x", fused_rms_norm(dx=1.01), rms_norm, arguments)
        self.rejects("gradient of w", fused_rms_norm(dw=1.04), rms_norm, arguments)

    def test_a_second_run_of_the_reference_only_near_a_limit(self):
        def runs(kernel):
            seen = []
            self.passes(kernel, lambda x: seen.append(x.dtype) or sine(x), tensor(64, 64, dtype="bfloat16"))
            return len(seen)

        def noisy(x):
            wide = x.detach().float()
            return (x.float().sin() + 2.0**-8 * (1e4 * wide).sin()).to(x.dtype)

        self.assertEqual(runs(sine), 6)
        self.assertEqual(runs(noisy), 8)

    def test_about_four_calls_in_its_own_dtype(self):
        seen = []
        watched = lambda kernel: lambda x, w: seen.append((x.dtype, w.dtype)) or kernel(x, w)
        self.assertLessEqual(self.passes(watched(fused_rms_norm()), rms_norm, norm_arguments()).calls, 6)
        self.assertLessEqual(len(seen), 5)
        self.rejects("gradient of x", watched(fused_rms_norm(dx=1.01)), rms_norm, norm_arguments())
        self.assertEqual(set(seen), {(torch.bfloat16, torch.bfloat16)})

    def test_op_as_reference(self):
        op, attrs = get_op("rms_norm"), {"epsilon": 1e-6}
        self.passes(lambda x, w, epsilon: fused_rms_norm()(x, w), op, norm_arguments(), attrs)
        wrong = lambda x, w, epsilon: fused_rms_norm(dx=1.02)(x, w)
        self.rejects("gradient of x", wrong, op, norm_arguments(), attrs)

    def test_several_outputs(self):
        x, reference = tensor(16, 24), lambda x: (x.sin(), x.cos(), x.argmax(1))
        self.passes(lambda x: (x.sin(), (-x).cos(), (-x).argmin(1)), reference, x)
        self.rejects(r"out\[2\]", lambda x: (x.sin(), x.cos(), x.argmin(1)), reference, x)
        second_is_wrong = lambda x: (x.sin(), x.cos() * 1.001, x.argmax(1))
        self.rejects(r"out\[1\]", second_is_wrong, reference, x)
        self.assertEqual(
            self.passes(second_is_wrong, reference, x, output_names="out[0]").outputs, ("out[0]",)
        )
        ignores_a_cotangent = custom(lambda x: (x.sin(), x.cos()), lambda first, second, x: first * x.cos())
        self.rejects("gradient", ignores_a_cotangent, lambda x: reference(x)[:2], x)

    def test_which_gradients_are_compared(self):
        (x, w), wrong = norm_arguments(), fused_rms_norm(dw=2)
        self.assertEqual(self.passes(wrong, rms_norm, (x, w), inputs_to_check=["x"]).inputs, ("x",))
        self.assertEqual(self.passes(wrong, rms_norm, (x, w.detach())).inputs, ("x",))
        self.assertEqual(list(self.passes(wrong, rms_norm, (x, w), modes=[]).errors), ["out"])
        self.rejects(WRONG_OUT, fused_rms_norm(out=1.01), rms_norm, (x, w), modes=[])
        self.rejects("gradient of w", wrong, rms_norm, (x, w), modes=["reverse"])

    def test_no_argument_requires_a_gradient(self):
        x, w = norm_arguments(grad=False)
        self.assertEqual(self.passes(fused_rms_norm(), rms_norm, (x, w)).inputs, ("x", "w"))
        self.rejects("gradient of w", fused_rms_norm(dw=2), rms_norm, (x, w))
        self.assertEqual(self.passes(lambda x, w: rms_norm(x, w.detach()), rms_norm, (x, w)).inputs, ("x",))

    @parameterized.expand(["detached", "through_numpy", "no_backward"])
    def test_kernel_with_no_gradient(self, way):
        class ForwardOnly(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sin())

        kernel = {
            "detached": lambda x: x.detach().sin(),
            "through_numpy": lambda x: torch.tensor(x.numpy()).sin(),
            "no_backward": ForwardOnly.apply,
        }[way]
        x = tensor(9, 7, grad=False)
        self.assertEqual(self.passes(kernel, sine, x).inputs, ())
        self.rejects(WRONG_OUT, lambda x: kernel(x) * 1.001, sine, x)
        with self.assertRaisesRegex((TypeError, ValueError), "gradient|backward"):
            compare(kernel, sine, x, modes=["reverse"])

    def test_undefined_output_that_has_no_derivative(self):
        pair = lambda x: (torch.igamma(-x.abs(), torch.ones(7)), x.sin())
        with self.weak(r"no element of out\[0\] is finite"):
            self.assertEqual(compare(pair, pair, tensor(9, 7, grad=False)).inputs, ("x",))

    def test_missing_gradient_that_is_required(self):
        self.rejects("gradient", lambda x, w: rms_norm(x, w.detach()), rms_norm, norm_arguments())
        self.rejects("gradient", lambda x: x.detach().sin(), sine, tensor(9, 7))

    @parameterized.expand(["float32", "bfloat16"])
    def test_second_order(self, dtype):
        x, frozen = tensor(16, 24, dtype=dtype), custom(sine, lambda dout, x: dout * x.detach().cos())
        self.passes(custom(sine, lambda dout, x: dout * x.cos()), sine, x, order=2)
        self.passes(frozen, sine, x)
        self.rejects("gradient", frozen, sine, x, order=2)

    def test_mixed_precision(self):
        arguments = tensor(32, 64, dtype="bfloat16"), tensor(64, seed=1)
        reference = lambda x, w: rms_norm(x.float(), w).to(x.dtype)
        self.passes(fused_rms_norm(), reference, arguments)
        self.rejects("gradient of w", fused_rms_norm(dw=1.04), reference, arguments)
        self.rejects("gradient of x", fused_rms_norm(dx=1.01), reference, arguments)

    def test_straight_through_estimator(self):
        x, rounded = tensor(16, 24), lambda x: (x * 4).round() / 4
        reference = lambda x: (x * (x.abs() < 1)) + (rounded(x) - x * (x.abs() < 1)).detach()
        self.passes(custom(rounded, lambda dout, x: dout * (x.abs() < 1)), reference, x)
        self.rejects("gradient", custom(rounded, lambda dout, x: dout.clone()), reference, x)
        self.rejects("gradient", rounded, reference, x)


class TestReferencesThatCast(Torch):
    def reference(self, way):
        eps, eye = torch.tensor([1e-6]), torch.eye(64)
        mean_square = lambda x: x.square().sum(-1, keepdim=True, dtype=torch.float32) / 64
        return {
            "plain": rms_norm,
            "float": lambda x, w: rms_norm(x.float(), w.float()).to(x.dtype),
            "type_as": lambda x, w: rms_norm(x.to(torch.float32), w.type(torch.float32)).type_as(x),
            "keyword": lambda x, w: (x * (mean_square(x) + 1e-6).rsqrt() * w).to(dtype=x.dtype),
            "closure": lambda x, w: (x * (x.square().mean(-1, True) + eps).rsqrt() * w).to(x.dtype),
            "matrix": lambda x, w: rms_norm(x.float() @ eye, w).to(x.dtype),
        }[way]

    @parameterized.expand(
        (way, dtype)
        for way in ["plain", "float", "type_as", "keyword", "closure", "matrix"]
        for dtype in SHIPPED
    )
    def test_same_verdicts(self, way, dtype):
        reference, arguments = self.reference(way), norm_arguments(dtype)
        off = 1 + {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
        self.passes(fused_rms_norm(), reference, arguments)
        self.passes(rms_norm, reference, arguments)
        self.rejects(WRONG_OUT, fused_rms_norm(out=off), reference, arguments)
        self.rejects("gradient of x", fused_rms_norm(dx=off), reference, arguments)

    @parameterized.expand(SHIPPED)
    def test_casts_in_a_backward_of_its_own(self, dtype):
        class Product(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w):
                ctx.save_for_backward(x.float(), w.float())
                return (x.float() @ w.float()).to(x.dtype)

            @staticmethod
            def backward(ctx, dout):
                x, w = ctx.saved_tensors
                return (dout.float() @ w.T).to(dout.dtype), (x.T @ dout.float()).to(dout.dtype)

        arguments = tensor(24, 32, dtype=dtype), tensor(32, 16, dtype=dtype, seed=1)
        self.passes(torch.matmul, Product.apply, arguments)
        wrong = custom(torch.matmul, lambda dout, x, w: (dout @ w.T * 1.01, x.T @ dout))
        self.rejects("gradient of", wrong, Product.apply, arguments)

    def test_casts_in_a_checkpoint(self):
        from torch.utils.checkpoint import checkpoint

        upcasting = lambda x, w: rms_norm(x.float(), w.float()).to(x.dtype)
        reference = lambda x, w: checkpoint(upcasting, x, w, use_reentrant=False)
        self.passes(fused_rms_norm(), reference, norm_arguments())
        self.rejects("gradient of x", fused_rms_norm(dx=1.01), reference, norm_arguments())

    def test_cached_table_keeps_its_dtype(self):
        table = functools.cache(lambda: torch.arange(7).float().cos())
        self.passes(lambda x: x * torch.arange(7.0).cos(), lambda x: x * table(), tensor(9, 7))
        self.assertEqual(table().dtype, torch.float32)


class TestMasks(Torch):
    @parameterized.expand(SHIPPED)
    def test_lowest_value_as_a_fill(self, dtype):
        x, mask = tensor(32, 64, dtype=dtype), torch.ones(32, 64, dtype=torch.bool).triu(-8)
        scores = lambda gain: lambda x: (x.sin() * gain).masked_fill(mask, torch.finfo(x.dtype).min)
        self.passes(scores(1), scores(1), x)
        self.rejects(WRONG_OUT, scores(1.01), scores(1), x)


class TestContract(Torch):
    def test_strides_of_a_step_that_autograd_does_not_see(self):
        arguments = tensor(9, 7, grad=False), tensor(7, seed=1)
        kernel, reference = lambda x, w: x.as_strided(x.shape, (7, 1)).sin() * w, lambda x, w: x.sin() * w
        self.rejects("strided", kernel, reference, arguments)
        self.passes(kernel, reference, arguments, contiguous=True)
        self.passes(kernel, lambda x, w: kernel(x.double(), w.double()), arguments)

    def test_only_the_kernel_works_in_place(self):
        with self.weak(r"the kernel overwrites x, and the reference does not.*in_place=\['x'\]"):
            compare(lambda x: x.relu_(), torch.relu, tensor(9, 7))
        for allowed in (True, ["x"]):
            self.passes(lambda x: x.relu_(), torch.relu, tensor(9, 7), in_place=allowed)

    def test_strides(self):
        x, flat = tensor(9, 7), lambda x: x.as_strided(x.shape, (7, 1))
        forward_ignores = custom(lambda x: flat(x).sin(), lambda dout, x: dout * x.cos())
        backward_ignores = custom(sine, lambda dout, x: flat(dout) * x.cos())
        for kernel in (forward_ignores, backward_ignores):
            self.rejects("stride|contiguous", kernel, sine, x)
            self.passes(kernel, sine, x, contiguous=True)

    def test_overwritten_argument(self):
        x, kernel = tensor(9, 7), custom(lambda x: x.data.mul_(2).clone(), lambda dout, x: dout * 2)
        self.rejects(OVERWRITES, kernel, lambda x: x * 2, x)
        self.passes(kernel, lambda x: x * 2, x, in_place=True)
        self.assertTrue(torch.equal(x, tensor(9, 7)))

    def test_overwritten_cotangent(self):
        x, apply = tensor(9, 7), custom(sine, lambda dout, x: dout.mul_(x.cos()))
        kernel = lambda x: apply(x)
        self.rejects("dout", kernel, sine, x)
        self.rejects("dout", kernel, sine, x, in_place=["x"])
        self.passes(kernel, sine, x, in_place=["dout"])
        self.passes(kernel, sine, x, in_place=True)

    def test_argument_that_both_update(self):
        arguments = tensor(9, 7), tensor(7, seed=1, grad=False)
        self.passes(step(0.1), step(0.1), arguments)
        self.rejects("average", step(0.11), step(0.1), arguments)
        self.rejects("average", step(0.1), lambda x, average: x.sin(), arguments)
        self.assertTrue(torch.equal(arguments[1], tensor(7, seed=1)))

    def test_kernel_forgets_an_update(self):
        arguments = tensor(9, 7), tensor(7, seed=1, grad=False)
        forgetful = lambda x, average: x.sin()
        with self.weak("the reference overwrites average, and the kernel does not"):
            compare(forgetful, step(0.1), arguments)
        self.rejects("average", forgetful, step(0.1), arguments, in_place=["average"])


class TestModules(Torch):
    def norm(self, kernel, name="weight"):
        class Norm(nn.Module):
            def forward(self, x):
                return kernel(x, getattr(self, name))

        module = Norm()
        module.register_parameter(name, nn.Parameter(norm_arguments()[1]))
        return module

    def test_paired_by_name(self):
        x, reference = norm_arguments()[0], self.norm(rms_norm)
        self.assertEqual(self.passes(self.norm(fused_rms_norm()), reference, x).inputs, ("x", "weight"))
        self.rejects("gradient of weight", self.norm(fused_rms_norm(dw=1.05)), reference, x)
        with self.assertRaisesRegex(ValueError, "gamma|weight"):
            compare(self.norm(fused_rms_norm(), "gamma"), reference, x)

    def test_reference_gets_the_kernels_parameters(self):
        reference = nn.RMSNorm(64, eps=1e-6)
        self.passes(self.norm(fused_rms_norm()), reference, norm_arguments()[0])
        self.assertTrue(torch.equal(reference.weight, torch.ones(64)))

    def test_module_against_a_function(self):
        x = tensor(16, 24, dtype="bfloat16")
        self.passes(nn.SiLU(), lambda x: x * x.sigmoid(), x)
        self.passes(lambda x: x * x.sigmoid(), nn.SiLU(), x)
        self.rejects(WRONG_OUT, nn.GELU(), lambda x: x * x.sigmoid(), x)

    def test_module_with_parameters_against_a_function(self):
        x, module = norm_arguments()[0], self.norm(fused_rms_norm())
        self.passes(module, lambda x: rms_norm(x, module.weight), x)
        wrong = self.norm(fused_rms_norm(dx=1.02))
        self.rejects("gradient of x", wrong, lambda x: rms_norm(x, wrong.weight), x)

    def test_buffers_that_both_update(self):
        x = tensor(16, 6)
        self.passes(nn.BatchNorm1d(6), nn.BatchNorm1d(6), x)
        self.rejects("running_", nn.BatchNorm1d(6, momentum=0.11), nn.BatchNorm1d(6), x)

    def test_buffer_that_only_the_kernel_updates(self):
        class Forgetful(nn.BatchNorm1d):
            def forward(self, x):
                out = super().forward(x)
                self.running_var.zero_()
                return out

        with self.weak("the kernel overwrites running_var, and the reference does not"):
            compare(Forgetful(6).eval(), nn.BatchNorm1d(6).eval(), tensor(16, 6), modes=[])

    def test_buffers_that_differ(self):
        class Scaled(nn.Module):
            def __init__(self, base):
                super().__init__()
                self.register_buffer("table", base ** -torch.linspace(0, 1, 7))

            def forward(self, x):
                return x * self.table

        x = tensor(9, 7, dtype="bfloat16")
        self.passes(Scaled(100).bfloat16(), Scaled(100), x)
        with self.weak("the reference has other values in table, and ran on the kernel's"):
            compare(Scaled(100).bfloat16(), Scaled(1000), x)

    def test_all_is_left_as_it_was(self):
        torch.manual_seed(0)
        x, model = tensor(16, 6), nn.Sequential(nn.Linear(6, 5, False), nn.BatchNorm1d(5), nn.Dropout(0.25))
        reference, before, state = copy.deepcopy(model), copy.deepcopy(model), torch.get_rng_state()
        self.passes(model, reference, x)
        reference[1].eps = 0.1
        self.rejects(WRONG_OUT, model, reference, x)
        for module in (model, reference):
            torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
            self.assertTrue(all(p.grad is None for p in module.parameters()))
        self.assertTrue(x.grad is None and torch.equal(x, tensor(16, 6)))
        self.assertTrue(torch.equal(torch.get_rng_state(), state))


class TestRandomNumbers(Torch):
    @parameterized.expand(SHIPPED)
    def test_same_numbers(self, dtype):
        x, reference = tensor(16, 24, dtype=dtype), lambda x: F.dropout(x.sin(), 0.25)
        self.passes(lambda x: F.dropout(x.float().sin(), 0.25).to(x.dtype), reference, x)
        self.rejects(WRONG_OUT, lambda x: F.dropout(x.sin(), 0.25) * 0.75, reference, x)

    @parameterized.expand(SHIPPED)
    def test_mask_drawn_in_the_arguments_dtype(self, dtype):
        dropout = lambda x: x * (torch.rand_like(x) > 0.25) / 0.75
        self.passes(dropout, dropout, tensor(16, 24, dtype=dtype))
        self.rejects(WRONG_OUT, lambda x: dropout(x) * 0.75, dropout, tensor(16, 24, dtype=dtype))

    def test_other_numbers(self):
        kernel = lambda x: x * (torch.rand(24, 16).T > 0.25) / 0.75
        with self.assertRaisesRegex(ValueError, "random"):
            compare(kernel, lambda x: F.dropout(x, 0.25), tensor(16, 24))

    @parameterized.expand([(1,), (3,), (8,)])
    def test_few_elements_whose_draws_agree_by_chance(self, size):
        dropout = lambda x: x * (torch.rand_like(x) > 0.5) * 2
        later = lambda x: x * (torch.rand(size + 1)[1:] > 0.5) * 2
        noisy, x, outcomes = lambda x: x + dropout(x), torch.linspace(0.4, 0.6, size), set()
        for seed in range(12):
            with self.subTest(seed), mock.patch.dict(os.environ, OPTEST_SEED=str(seed)), catch_warnings():
                simplefilter("ignore", WeakCheckWarning)
                gradcheck(torch.bernoulli, x)
                try:
                    outcomes.add(compare(later, dropout, x).status)
                except ValueError as error:
                    self.assertIn("random numbers", str(error))
                    outcomes.add("other numbers")
                self.rejects(WRONG_OUT, lambda x: noisy(x) * 1.05, noisy, x)
        self.assertIn("other numbers", outcomes)

    def test_generator_is_rewound(self):
        generator = torch.Generator().manual_seed(1)
        state, noisy = generator.get_state(), lambda x, g: x * torch.rand(x.shape, generator=g)
        self.passes(noisy, noisy, (tensor(9, 7), generator))
        self.rejects(WRONG_OUT, lambda x, g: noisy(x, g) * 1.01, noisy, (tensor(9, 7), generator))
        self.assertTrue(torch.equal(generator.get_state(), state))


class TestConventions(TorchCase):
    def test_ties_must_add_up_to_the_references_sum(self):

        largest, x = lambda x: x.amax(-1), tensor(40, 4).detach()
        x[0, 1:3] = 5
        all_get_it = custom(largest, lambda dout, x: dout[:, None] * (x == x.amax(-1, keepdim=True)))
        self.passes(lambda x: x.max(-1).values, largest, x)
        self.rejects("do not add up", all_get_it, largest, x)
        self.passes(all_get_it, largest, x, ties="any")

    def test_the_reference_says_how_a_symmetric_matrix_shares_its_gradient(self):
        import torch

        a, factor = torch.tensor([[4.0, 1], [1, 3]]), torch.linalg.cholesky
        self.passes(factor, lambda a: factor((a + a.T) / 2), a)
        self.rejects("take the symmetric part first", factor, lambda a: factor(a.tril() + a.tril(-1).T), a)

    def test_the_gradient_of_an_empty_batch_is_zero(self):
        import torch

        stale = custom(torch.mul, lambda dout, x, w: (dout * w, torch.ones_like(w)))
        self.rejects("not zero, though the outputs are empty", stale, torch.mul, (tensor(0, 3), tensor(3)))

    def test_an_element_that_is_never_written_fails_whatever_the_memory_held(self):
        import torch

        def backward(dout, x):
            # New memory holds what a right kernel would write, unless it is dirtied.
            dx = torch.empty_like(x) if torch.are_deterministic_algorithms_enabled() else torch.zeros_like(x)
            dx[:2] = dout
            return dx

        head = lambda x: x[:2].clone()
        self.rejects("uninitialised memory", custom(head, backward), head, tensor(4, 3))
        self.assertFalse(torch.are_deterministic_algorithms_enabled())
