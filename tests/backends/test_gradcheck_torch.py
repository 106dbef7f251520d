import collections
import copy
import dataclasses
import os
import warnings
from unittest import mock

import numpy as np
from parameterized import parameterized

from optest import CheckError, WeakCheckWarning, gradcheck
from tests.backends.helpers import FLOATS, Strict, uniform
from tests.support.markers import needs


def custom(forward, backward):
    """A ``torch.autograd.Function`` of one tensor. ``backward`` takes ``(dout, out, x)``."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = forward(x)
            ctx.save_for_backward(out, x)
            return out

        @staticmethod
        def backward(ctx, dout):
            return backward(dout, *ctx.saved_tensors)

    return Custom.apply


def tensor(*shape, dtype="float64", seed=0, requires_grad=True):
    values = uniform(*shape, seed=seed)
    if dtype.startswith("complex"):
        values = values + 1j * uniform(*shape, seed=seed + 100)
    return torch.tensor(values).to(getattr(torch, dtype)).requires_grad_(requires_grad)


def skewed(factor=1.01):
    """The identity, with a wrong gradient."""
    return custom(torch.clone, lambda dout, out, x: dout * factor)


@needs("torch")
class TorchCase(Strict):
    @classmethod
    def setUpClass(cls):
        global torch
        import torch

    def passes(self, *args, **options):
        result = gradcheck(*args, **options)
        self.assertEqual(result.status, "passed")
        return result

    def fails(self, *args, match="", **options):
        with self.assertRaisesRegex(CheckError, match):
            gradcheck(*args, **options)


class TestVerdicts(TorchCase):
    @parameterized.expand([*FLOATS, "complex128", "complex64"])
    def test_both_ways(self, dtype):
        x = tensor(7, 9, dtype=dtype)
        self.assertEqual(self.passes(custom(torch.sin, lambda d, out, x: d * x.cos().conj()), x).dtype, dtype)
        self.fails(custom(torch.sin, lambda d, out, x: 1.01 * d * x.cos().conj()), x, match="Custom")

    def test_missing_conjugate(self):
        self.fails(custom(torch.sin, lambda d, out, x: d * x.cos()), tensor(9, dtype="complex128"))

    def test_none_means_zero(self):
        with self.assertWarnsRegex(WeakCheckWarning, "do not change with y"):
            self.assertEqual(gradcheck(lambda x, y: x * 2, (tensor(5), tensor(5))).inputs, ("x", "y"))
        self.fails(custom(torch.sin, lambda d, out, x: None), tensor(5))
        self.fails(lambda x: x.detach().sin(), tensor(5))

    def test_output_without_a_gradient_beside_one_with(self):
        pair = lambda x: (x.sin(), x.detach().mean())
        self.assertEqual(self.passes(pair, tensor(5)).outputs, ("out[0]",))
        self.fails(pair, tensor(5), output_names=["out[0]", "out[1]"])

    def test_second_order(self):
        self.passes(custom(torch.sin, lambda d, out, x: d * x.cos()), tensor(9), order=2)
        first_order_only = custom(torch.sin, lambda d, out, x: d * x.detach().cos())
        self.passes(first_order_only, tensor(9))
        self.fails(first_order_only, tensor(9), order=2)

    def test_ties(self):
        x = torch.tensor([1.0, 3.0, 3.0, 2.0], dtype=torch.float64)
        each_gets_all = custom(torch.amax, lambda d, out, x: d * (x == out))
        self.passes(torch.amax, x, ties="strict")
        self.passes(each_gets_all, x)
        self.fails(each_gets_all, x, ties="strict")

    def test_loosened(self):
        with self.assertWarns(WeakCheckWarning):
            gradcheck(skewed(1.001), tensor(9), max_relative_error=0.01)

    def test_exhaustive(self):
        self.assertGreater(self.passes(torch.sin, tensor(40), exhaustive=True).calls, 80)


class TestContract(TorchCase):
    def test_strides_ignored(self):
        as_if_contiguous = lambda t: t.as_strided(t.shape, torch.empty(t.shape).stride())
        reads_x = custom(lambda x: as_if_contiguous(x) * 2, lambda d, out, x: d * 2)
        self.fails(reads_x, tensor(3, 4), match="strid")
        self.passes(reads_x, tensor(3, 4), contiguous=True)
        reads_dout = custom(lambda x: x.view(-1).view(x.shape) * 2, lambda d, out, x: as_if_contiguous(d) * 2)
        self.fails(reads_dout, tensor(3, 4), match="strid")

    def test_strides_refused(self):
        self.passes(lambda x: x.view(-1).sin(), tensor(3, 4))
        self.passes(custom(lambda x: x * 2, lambda d, out, x: d.view(-1).view(x.shape) * 2), tensor(3, 4))

    def test_layout_that_the_function_needs(self):
        self.passes(lambda x: x.t().view(-1).sin(), tensor(3, 4).t())

    @parameterized.expand(
        [
            ("dout", lambda d, out, x: d.mul_(out)),
            ("out", lambda d, out, x: out.mul_(d)),
            ("x", lambda d, out, x: d * x.exp_()),
        ]
    )
    def test_backward_overwrites(self, _, backward):
        self.fails(custom(torch.exp, backward), tensor(5), match="modifie|overwr|changed")

    def test_in_place(self):
        x = tensor(5)
        self.passes(lambda x: x.mul_(2).sin(), x)
        self.passes(lambda x: x.mul_(2).sin(), x, order=2)
        self.fails(lambda x: skewed()(x.mul_(2)), x)
        unrecorded = custom(lambda x: x.mul_(2).clone(), lambda d, out, x: d * 2)
        self.fails(unrecorded, x, match="modifie|overwr|changed")
        self.passes(unrecorded, x, in_place=True)
        np.testing.assert_array_equal(x.detach(), uniform(5))
        self.assertIsNone(x.grad)


class TestArguments(TorchCase):
    def test_which_are_checked(self):
        plain, asking = tensor(5, requires_grad=False), tensor(5, seed=1)
        self.assertEqual(self.passes(lambda a, b: a * b, (plain, asking)).inputs, ("b",))
        self.assertEqual(self.passes(lambda a, b: a * b, (plain, asking.detach())).inputs, ("a", "b"))
        self.assertEqual(self.passes(lambda a, b: a * b, (plain, asking), inputs_to_check="a").inputs, ("a",))

    def test_nested_with_keywords(self):
        Pair = collections.namedtuple("Pair", "low high")
        Options = dataclasses.make_dataclass("Options", ["gain", "mode"], frozen=True)

        def fn(pair, index, dim, *, options):
            joined = torch.cat(pair, dim).index_select(dim, index) * options.gain
            return {"top": joined.cumsum(dim).abs().max(dim), "note": options.mode, "none": None}

        args = Pair(tensor(2, 3), tensor(2, 3, seed=1)), torch.tensor([0, 3, 1]), 0
        result = self.passes(fn, args, {"options": Options(tensor(3, seed=2), "a")})
        self.assertEqual(result.inputs, ("pair[0]", "pair[1]", "options.gain"))
        self.assertEqual(result.outputs, ("out['top'][0]",))

    def test_names_come_from_forward(self):
        self.assertEqual(self.passes(custom(torch.exp, lambda d, out, x: d * out), tensor(3)).inputs, ("x",))

    def test_names_of_a_compiled_operator(self):
        self.assertEqual(self.passes(torch.max, (tensor(3), tensor(3, seed=1))).inputs, ("input", "other"))

    def test_argument_used_only_through_a_closure(self):
        x = tensor(5)
        with self.assertRaisesRegex(ValueError, "ignores the copy of w"):
            gradcheck(lambda w: skewed()(x), x)
        doubled = x * 2
        self.passes(lambda w: w * doubled, x)
        doubled.sum().backward()  # the user's graph is still there

    def test_same_tensor_twice(self):
        x = tensor(5)
        self.assertEqual(self.passes(lambda a, b: a * b if a is b else None, (x, x)).inputs, ("a",))
        self.fails(lambda a, b: a * skewed()(b), (x, x))

    @parameterized.expand(["float32", "bfloat16"])
    def test_closed_over_narrow_tensor(self, dtype):
        x, weight = tensor(6, 5, dtype=dtype), tensor(5, 4, dtype=dtype, seed=1)
        for fn in (lambda x: (x @ weight).tanh(), lambda x: (x.to(weight.dtype) @ weight).tanh()):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", WeakCheckWarning)  # differences in 16 bits are coarse
                gradcheck(fn, x)
            self.fails(lambda x, fn=fn: fn(skewed(2.0)(x)), x)
        self.assertIsNone(weight.grad)

    def test_sparse_gradient_and_output(self):
        index = torch.tensor([0, 2, 2])
        self.passes(lambda w: torch.nn.functional.embedding(index, w, sparse=True), tensor(4, 3))
        self.passes(lambda x: x.to_sparse(), tensor(4, 3))

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "backward= is for NumPy"):
            gradcheck(torch.sin, tensor(3), backward=lambda dout, out, x: dout)
        with self.assertRaisesRegex(TypeError, "x requires a gradient, but is no dense tensor"):
            gradcheck(lambda x: x, tensor(3).to_sparse())
        with self.assertRaisesRegex(TypeError, "no floating output"):
            gradcheck(torch.argmax, tensor(3))


class TestRandom(TorchCase):
    @parameterized.expand(["float64", "float32", "bfloat16"])
    def test_dropout(self, dtype):
        before = torch.get_rng_state()
        self.passes(torch.nn.functional.dropout, tensor(8, 9, dtype=dtype))
        self.fails(lambda x: torch.nn.functional.dropout(skewed()(x)), tensor(8, 9, dtype=dtype))
        self.assertTrue(torch.equal(torch.get_rng_state(), before))

    @parameterized.expand(["float32", "bfloat16"])
    def test_noise_that_depends_on_the_dtype(self, dtype):
        with self.assertWarnsRegex(WeakCheckWarning, "wider dtype"):
            gradcheck(lambda x: x * torch.randn_like(x), tensor(8, 9, dtype=dtype))
        self.fails(lambda x: skewed(2.0)(x) * torch.randn_like(x), tensor(8, 9, dtype=dtype))

    def test_generator_among_the_arguments(self):
        generator = torch.Generator().manual_seed(1)
        before = generator.get_state()
        self.passes(lambda x, g: x * torch.empty_like(x).bernoulli_(generator=g), (tensor(8, 9), generator))
        self.assertTrue(torch.equal(generator.get_state(), before))

    def test_draws_follow_optest_seed(self):
        def draws(seed):
            seen = set()
            with mock.patch.dict(os.environ, OPTEST_SEED=seed):
                gradcheck(lambda x: seen.add(torch.rand(()).item()) or x * 2, tensor(3))
            return seen

        self.assertEqual(len(draws("1")), 1)
        self.assertEqual(draws("1"), draws("1"))
        self.assertNotEqual(draws("1"), draws("2"))


class TestModules(TorchCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(torch.set_rng_state, torch.get_rng_state())
        torch.manual_seed(0)

    @parameterized.expand(["float32", "bfloat16"])
    def test_module_is_checked_and_left_alone(self, dtype):
        nn = torch.nn
        model = nn.Sequential(nn.Linear(5, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()).to(
            getattr(torch, dtype)
        )
        model[1].bias.requires_grad_(False)
        before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
        result = self.passes(model, tensor(8, 5, dtype=dtype, requires_grad=False))
        self.assertEqual(result.inputs, ("input", "0.weight", "1.weight"))
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        self.assertTrue(
            all(a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True))
        )

    def test_wrong_parameter_gradient(self):
        class Gain(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain, self.calls = torch.nn.Parameter(torch.ones(5)), 0

            def forward(self, x):
                self.calls += 1
                return x * skewed()(self.gain)

        model, x = Gain(), tensor(3, 5, dtype="float32")
        self.fails(model, x, match="gain")
        self.fails(model.forward, x, match="gain")
        self.fails(lambda net, x: net(x).sum(), (model, x), match=r"net\.gain")
        self.assertEqual(model.calls, 0)

    def test_tied_weights(self):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 3, bias=False))
        model[1].weight = model[0].weight
        self.assertEqual(self.passes(model, tensor(2, 3, dtype="float32")).inputs, ("input", "0.weight"))
        self.assertIs(model[1].weight, model[0].weight)

    def test_recurrent(self):
        model, x = torch.nn.GRU(3, 2), tensor(4, 3, dtype="float32")
        before = model(x)[0]
        self.assertIn("weight_hh_l0", self.passes(model, x).inputs)
        self.assertTrue(torch.equal(model(x)[0], before))

    def test_checkpointed(self):
        from torch.utils.checkpoint import checkpoint

        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
        self.passes(
            lambda net, x: checkpoint(net, x, use_reentrant=False), (model, tensor(2, 3, dtype="float32"))
        )
