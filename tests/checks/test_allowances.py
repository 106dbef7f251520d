"""Every allowance has a right kernel that needs it, and that still fails once its result is doubled."""

import unittest
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np
from parameterized import parameterized

import optest.run
from optest import CheckError, OpTest, WeakCheckWarning, compare, register_op, sweep
from optest.core.allowances import Allowance, Allowances
from tests.support.markers import needs
from tests.zoo import SPECIMENS, trials
from tests.zoo.assumptions import LAYERS, eigenvalues_grad, positive_definite, row_mask, softmax_with
from tests.zoo.bends import first, log_sum_exp
from tests.zoo.kinks import coarse, network, network_grad
from tests.zoo.noisy import single, usual
from tests.zoo.specimen import Trial, between, gaussians, probabilities, row_sum, times

# Some allowances are needed only for some draws of the inputs.
DRAWS = 24
ZOO = {(trial.name, trial.dtype): trial for trial in trials(SPECIMENS)}


@dataclass(frozen=True)
class Gradient:
    trial: Trial
    options: dict = field(default_factory=dict)

    def check(self, seed, factor=1):
        t = self.trial
        backward = t.backward if factor == 1 else lambda *a: nonzero(times(t.backward, factor)(*a))
        return Trial(t.name, t.dtype, False, t.make, t.forward, backward).check(seed, **self.options)


class TiedWindows:
    def check(self, seed, factor=1):
        import torch

        first = lambda x: factor * torch.nn.functional.max_pool2d(x, 3, 2)
        shared = lambda x: x.unfold(-2, 3, 2).unfold(-2, 3, 2).amax((-2, -1))
        return compare(first, shared, torch.ones(2, 4, 3, 8 + seed))


class SharpAttention:
    def check(self, seed, factor=1):
        import torch

        def fused(q, k, v):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.5)
            return out.detach() + factor * (out - out.detach())

        plain = lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v
        args = list(torch.tensor(np.random.default_rng(seed).normal(size=(3, 64, 8, 2, 64))).bfloat16())
        return compare(fused, plain, args)


class SweptAttention:
    def check(self, seed, factor=1):
        import torch

        fused = lambda q, k, v: factor * torch.nn.functional.scaled_dot_product_attention(q, k, v)
        plain = lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v
        args = list(torch.tensor(np.random.default_rng(seed).normal(size=(3, 1, 1, 9, 4))).float())
        return sweep(fused, plain, args, modes=["reverse"], skip=["sizes", "rank", "order"])


@dataclass(frozen=True)
class Output:
    make: object
    forward: object
    expected: object  # of the inputs as they were before the cast
    dtype: str
    given: bool = False  # as `outputs`, and not as a `reference`

    def check(self, seed, factor=1):
        (x,) = self.make(np.random.default_rng(seed))
        forward = lambda x: (factor * self.forward(x)).astype(x.dtype)
        test = type(f"output_{seed}", (OpTest,), {})()
        test.op_type, test.inputs = register_op("allowed", ["X"], replace=True)(forward), {"X": x}
        test.dtype = self.dtype
        if self.given:
            test.outputs = {"Out": self.expected(x)}
        else:
            test.reference = self.expected
        return test.check_output()


@dataclass(frozen=True)
class Declared:
    api: object  # given the factor
    inputs: dict
    outputs: dict

    def check(self, seed, factor=1):
        test = OpTest()
        test.op_type, test.python_api = "declared", self.api(factor)
        test.inputs, test.outputs = self.inputs, self.outputs
        return test.check_output()


@dataclass(frozen=True)
class InTorch:
    """The outputs of a kernel and of its reference, which can then run in the dtype."""

    shapes: list
    kernel: object
    reference: object
    dtypes: list

    def check(self, seed, factor=1):
        import torch

        generator = torch.Generator().manual_seed(seed)
        pairs = zip(self.shapes, self.dtypes, strict=True)
        args = [torch.randn(shape, generator=generator).to(getattr(torch, dtype)) for shape, dtype in pairs]
        return compare(lambda *args: factor * self.kernel(*args), self.reference, args, modes=[])


def rms_norm(x):
    import torch

    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def ten_bits(x):
    return ((x.view(np.int32) + 2**12) & -(2**13)).view(np.float32) if x.dtype == np.float32 else x


def nonzero(gradients):
    """So that a zero gradient is wrong too."""
    return gradients if isinstance(gradients, tuple) or gradients.any() else np.ones_like(gradients)


def zoo(name, dtype):
    return Gradient(ZOO[name, dtype])


def kernel(make, forward, backward, dtype="float64", **options):
    return Gradient(Trial("kernel", dtype, False, make, forward, backward), options)


def with_last(value, size=20):
    return lambda rng: [np.r_[rng.uniform(0.2, 2, size), value]]


def padded_network(rows):
    make = lambda rng: [
        rng.normal(size=(rows, 4)) * (np.arange(rows) < 2)[:, None],
        *gaussians((4, 16), 16)(rng),
    ]
    return kernel(make, network, network_grad)


def median_grad(g, y, x):
    return g[:, None] * (np.arange(41) == np.argsort(x, 1, kind="stable")[:, 20, None])


def noisy_gain(x):
    """From the global generator, and with other numbers in each dtype."""
    noise = np.random.default_rng(np.random.randint(2**31)).standard_normal(x.shape, x.dtype)
    return 1 + np.maximum(noise, 0) / 16


cached = LAYERS["output"]()
FAINT = np.r_[np.ones(39), 1e-5].astype(np.float32)
KNOTS, BENDS = 1 + 2e-10 * np.arange(12), np.r_[1, np.tile([-3, 3], 6)[:11]]
MASK = -1e5 * (np.arange(3) == 2)[:, None].astype(np.float32)
masked_softmax = kernel(
    gaussians((3, 8)),
    single(lambda x: probabilities(x + MASK)),
    single(lambda g, y, x: y * (g - row_sum(g * y))),
    "float32",
)
log_of_negative = (with_last(-1), np.log, lambda g, y, x: g / np.exp(y))

CASES = [
    ("forward rounding", zoo("single_tanh_plain", "float32")),
    ("stored statistic", zoo("stored_statistic_plain", "bfloat16")),
    ("coarse outputs", masked_softmax),
    ("forward approximation", zoo("table_exp_exact", "float32")),
    (
        "unchanged output",
        kernel(
            gaussians(40),
            single(lambda x: np.float32(1000) * (FAINT < 1) + x * FAINT),
            single(lambda g, y, x: g * FAINT),
            "float32",
            exhaustive=True,
        ),
    ),
    ("staircase", zoo("three_decimals_zero", "float64")),
    (
        "other function",
        kernel(
            gaussians(50), lambda x: np.sin(x) if x.itemsize == 8 else 2 * x, lambda g, y, x: 2 * g, "float32"
        ),
    ),
    ("backward approximation", zoo("approximate_erf_in_backward", "float32")),
    (
        "backward rounding",
        kernel(between(3, 6, 60), np.exp, single(lambda g, y, x: g * np.exp(x) * np.float32(1 + 2e-6))),
    ),
    (
        "backward scatter",
        kernel(
            between(1, 2, 100),
            lambda x: np.sin(1000 * x),
            single(lambda g, y, x: 1000 * g * np.cos(1000 * x)),
        ),
    ),
    ("cancellation", zoo("single_backward_only_cancelling", "float64")),
    ("subgradient", kernel(coarse(900), lambda x: np.maximum(x, 0), lambda g, y, x: g * (x > 0))),
    ("shared tie", zoo("all_tied_shared", "float64")),
    (
        "swapped tie",
        kernel(lambda rng: [rng.integers(0, 3, (300, 41)) / 2], lambda x: np.sort(x)[:, 20], median_grad),
    ),
    ("mixed sides", padded_network(60)),
    ("secant range", padded_network(3)),
    ("meeting kinks", padded_network(3)),
    (
        "close kinks",
        kernel(
            with_last(1 + 1e-10),
            lambda x: np.maximum(x[:, None] - KNOTS, 0) @ BENDS,
            lambda g, y, x: g * ((x[:, None] > KNOTS) @ BENDS),
        ),
    ),
    ("singularity", zoo("root_at_zero_is_steep_infinite", "float64")),
    (
        "domain edge",
        kernel(with_last(0), lambda x: np.sqrt(x) ** 4, lambda g, y, x: 2 * g * x**1.5 / np.sqrt(x)),
    ),
    (
        "rounded constant",
        Output(gaussians((50, 80)), lambda x: x * x.dtype.type(1.0035), lambda x: x * 1.0035, "bfloat16"),
    ),
    (
        "summation order",
        Output(gaussians((2**17, 8)), lambda x: x.cumsum(0)[-1], lambda x: x.T.copy().sum(1), "float32"),
    ),
    (
        "conditioning",
        Output(between(1, 2, 50), lambda x: np.sin(30 * x), lambda x: np.sin(30 * x), "bfloat16"),
    ),
    (
        "rounded intermediates",
        Output(between(1e-3, 2e-3, 200), lambda x: np.exp(x) - 1, np.expm1, "float32", given=True),
    ),
    ("short sum", Output(gaussians((100, 40)), lambda x: x.sum(0), lambda x: x.sum(0), "bfloat16")),
    (
        "coarser arithmetic",
        Output(gaussians((40, 40)), lambda x: ten_bits(x) @ ten_bits(x), lambda x: x @ x, "float32"),
    ),
    (
        "given values",
        Output(between(0, 0.1, 50), np.exp, lambda x: np.float32(np.exp(x + 8e-6)), "float32", given=True),
    ),
    (
        "saved output",
        kernel(
            between(0.005, 0.02, 100), usual(lambda x: x**3), usual(lambda g, y, x: 3 * g * y / x), "float16"
        ),
    ),
    (
        "saturation",
        kernel(
            lambda rng: [rng.normal(size=(12, 8)) + 16 * first],
            lambda x: log_sum_exp(x) - x[:, :1],
            lambda g, y, x: g * (probabilities(x) - first),
            "float32",
        ),
    ),
    ("own constants", zoo("own_table_plain", "float32")),
    (
        "crossed kink",
        kernel(
            between(0.1, 0.6, 2000),
            lambda x: np.maximum(3 * x, 1),
            lambda g, y, x: 3 * g * (3 * x > 1),
            "bfloat16",
        ),
    ),
    (
        "crossed kink",  # an input that x + 1 absorbs
        kernel(
            lambda rng: [rng.normal(size=400) * np.where(np.arange(400) % 50, 1, 1e-8)],
            lambda x: np.maximum(x + 1, 1),
            lambda g, y, x: g * (x + 1 > 1),
            "float32",
        ),
    ),
    (
        "crossed jump",
        Output(between(0.5, 2, 2000), lambda x: np.rint(7.3 * x), lambda x: np.rint(7.3 * x), "float16"),
    ),
    (
        "overflow",
        kernel(between(1e-3, 2e-3, 50), usual(np.reciprocal), usual(lambda g, y, x: -g / x / x), "float16"),
    ),
    ("overflow", Output(between(8, 14, 50), np.exp, np.exp, "float16")),
    ("input cast", Output(lambda rng: [np.full(50, 2.999)], np.floor, np.floor, "bfloat16", given=True)),
    (
        "16-bit expected values",
        Output(
            between(0, 1, (8, 2000)),
            usual(lambda x: x.sum(1)),
            lambda x: x.astype(np.float16).cumsum(1)[:, -1],
            "float16",
            given=True,
        ),
    ),
    (
        "tied indices",
        Declared(
            lambda factor: lambda x: (factor * np.max(x, 1), np.argmax(x, 1)),
            {"X": np.array([[1.0, 3, 3]])},
            {"Out": [3.0], "Indices": [2]},
        ),
    ),
    (
        "float32 attr",
        Declared(
            lambda factor: lambda x, gain=0.3: factor * float(np.float32(gain)) * x,
            {"X": np.array([1.0, 2])},
            {"Out": [0.3, 0.6]},
        ),
    ),
    ("cached forward", kernel(gaussians(20), cached.forward, cached.backward)),
    (
        "symmetric directions",
        kernel(lambda rng: [positive_definite(4)], np.linalg.eigvalsh, eigenvalues_grad),
    ),
    ("absorbed outputs", kernel(gaussians((6, 8)), *softmax_with(row_mask(-1e30)))),
    (
        "unmasked rows",
        kernel(
            lambda rng: [rng.normal(size=(6, 8)), row_mask(-1e30)],
            lambda x, mask: probabilities(x + mask)[:, 0].sum(),
            lambda g, y, x, mask: (g * (p := probabilities(x + mask))[:, :1] * (first - p),) * 2,
        ),
    ),
    (
        "other numbers",
        kernel(gaussians(50), lambda x: x * noisy_gain(x), lambda g, y, x: g * noisy_gain(x), "float32"),
    ),
    (
        "other backward",
        kernel(gaussians(50), np.sin, lambda g, y, x: g * np.cos(x.view(np.float32)[:50]), "float32"),
    ),
    ("undefined output", kernel(*log_of_negative)),
    ("undefined output", kernel(*log_of_negative, "float32")),
    (
        "user tolerance",
        kernel(gaussians(20), np.sin, lambda g, y, x: 1.001 * g * np.cos(x), max_relative_error=0.01),
    ),
]
TORCH_CASES = [
    ("sum of a tie", TiedWindows()),
    ("heavy tail", SharpAttention()),
    ("ill-conditioned case", SweptAttention()),
    (
        "rounded statistic",
        InTorch([(1, 4096)], lambda x: x * (x.square().mean() + 1e-6).rsqrt(), rms_norm, ["bfloat16"]),
    ),
    (
        "fast functions",
        InTorch(
            [(200, 200)] * 2,
            lambda x, y: x * y * x.new_tensor(1.41),
            lambda x, y: x * y * 1.41,
            ["bfloat16"] * 2,
        ),
    ),
    (
        "mixed precision",
        InTorch(
            [(50, 50), (50,)],
            lambda x, w: (x * w.to(x.dtype)).float(),
            lambda x, w: x * w,
            ["bfloat16", "float32"],
        ),
    ),
]


def outcome(case, seed, factor=1):
    """0 for a pass, 1 for a weak one and 2 for a failure; and the allowances named."""
    with (
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
        mock.patch.object(optest.run, "diagnose", lambda r: r),
    ):
        warnings.simplefilter("ignore", WeakCheckWarning)
        try:
            result = case.check(seed, factor)
        except CheckError:
            return 2, ()
    return int(result.status == "weak"), result.allowances


class TestAllowances(unittest.TestCase):
    @parameterized.expand(CASES)
    def test_a_right_kernel_needs_it(self, name, case):
        self.assert_needed(name, case)

    @parameterized.expand(TORCH_CASES)
    @needs("torch")
    def test_a_right_torch_kernel_needs_it(self, name, case):
        self.assert_needed(name, case)

    def assert_needed(self, name, case):
        for seed in range(DRAWS):
            verdict, named = outcome(case, seed)
            with mock.patch.object(Allowances, "withheld", {name}):
                if name in named and outcome(case, seed)[0] > verdict:
                    break
        else:
            self.fail(f"no draw fares worse without {name!r}")
        self.assertEqual(outcome(case, seed, factor=2)[0], 2, "it excuses a wrong kernel")

    def test_each_has_a_case_and_is_documented(self):
        self.assertEqual({name for name, _ in CASES + TORCH_CASES}, set(get_args(Allowance)))
        page = (Path(__file__).parents[2] / "docs" / "method.md").read_text("utf-8")
        self.assertEqual([name for name in get_args(Allowance) if f"| `{name}` |" not in page], [])

    @parameterized.expand(["float64", "float32", "float16", "bfloat16"])
    def test_a_plain_kernel_needs_none(self, dtype):
        case = kernel(gaussians((8, 9)), usual(np.tanh), usual(lambda g, y, x: g * (1 - y * y)), dtype)
        self.assertEqual(outcome(case, 0), (0, ()))

    def test_those_of_a_run_that_was_discarded_are_not_named(self):
        # Each width computes another function. The float32 run needs a subgradient, and then fails.
        forward = lambda x: {8: np.sin(x), 4: np.maximum(x, 0), 2: 2 * x}[x.itemsize]
        backward = lambda g, y, x: g * (x > 0) if x.itemsize == 4 else 2 * g
        case = kernel(coarse(200), forward, backward, "float16")
        self.assertEqual(outcome(case, 0), (1, ("other function",)))
