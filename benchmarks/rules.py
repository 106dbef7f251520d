"""optest.compare beside the usual rules, on the emulated fused kernels of benchmarks/shipped_kernels.py.

    python -m benchmarks.rules [--seeds 3] [--only attention] [--list]

Needs torch. Each rule judges the output and every gradient, and none is told that a kernel uses TF32:
  assert_close   torch.testing.assert_close at its defaults, against the rounded float64 reference
  allclose       the same, with rtol and atol of 1e-2 in 16 bits and 1e-4 in float32
  twice          FlashAttention's: at most twice the largest error of the plain reference in the dtype
Calls, forward and backward together, and times are medians. A time is relative to the twice rule's on the
same trial. The kernels are model-labelled, and a fault counts only where benchmarks/labels.py can measure it.
"""

import argparse
import os
import time
import warnings
from collections import namedtuple
from statistics import median

import torch

import optest
from benchmarks.checkers import print_table
from benchmarks.emulation import TF32
from benchmarks.labels import cotangent, measurable_faults, results, truth
from benchmarks.shipped_kernels import FAMILIES

GROUPS = {"16 bits": (torch.float16, torch.bfloat16), "float32": (torch.float32,)}
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 1e-2, torch.float32: 1e-4}

Trial = namedtuple("Trial", "family variant dtype seed is_wrong")
Verdict = namedtuple("Verdict", "outcome calls seconds")


def beside_truth(reference, args, *functions):
    """For each tensor, its true value and what each of ``functions`` gives."""
    dout = cotangent(reference, args)
    return zip(truth(reference, args, dout), *(results(fn, args, dout) for fn in functions), strict=True)


def assert_close(kernel, reference, args):
    for true, got in beside_truth(reference, args, kernel):
        torch.testing.assert_close(got, true.to(got.dtype))


def allclose(kernel, reference, args):
    for true, got in beside_truth(reference, args, kernel):
        assert torch.allclose(got, true.to(got.dtype), TOLERANCES[got.dtype], TOLERANCES[got.dtype])


def twice(kernel, reference, args):
    for true, got, plain in beside_truth(reference, args, kernel, reference):
        assert (got - true).abs().max() <= 2 * (plain - true).abs().max()


RULES = {"optest.compare": optest.compare, "assert_close": assert_close, "allclose": allclose, "twice": twice}


def trials(families, dtypes, seeds):
    for family in families:
        for dtype in dtypes:
            right = [name for name in family.right if name != TF32 or dtype == torch.float32]
            wrong = measurable_faults(family, dtype)
            for name in (*right, *wrong):
                yield from (Trial(family, name, dtype, seed, name in wrong) for seed in range(seeds))


def verdict(rule, trial):
    kernel, args = trial.family.kernel(trial.variant), trial.family.arguments(trial.dtype, trial.seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = time.perf_counter()
        try:
            rule(kernel, trial.family.reference, args)
            outcome = "warns" if any(w.category is optest.WeakCheckWarning for w in caught) else "passes"
        except AssertionError:
            outcome = "fails"
    return Verdict(outcome, kernel.calls.total(), time.perf_counter() - start)


def row_of(rule, judged):
    """``judged`` has each trial with its verdicts, by rule."""
    wrong, right = ([by for trial, by in judged if trial.is_wrong == side] for side in (True, False))

    def count(side, outcome):
        return f"{sum(by[rule].outcome == outcome for by in side)} of {len(side)}"

    counts = count(wrong, "passes"), count(wrong, "warns"), count(right, "fails"), count(right, "warns")
    calls = [f"{median(by[rule].calls for by in side):g}" for side in (right, wrong)]
    times = [
        f"{median(by[rule].seconds / by['twice'].seconds for by in side):.1f}" for side in (right, wrong)
    ]
    return [rule, *counts, " / ".join(calls), " / ".join(times)]


def list_mistakes(judged):
    for (family, variant, dtype, seed, is_wrong), by in judged:
        for rule, (outcome, _, _) in by.items():
            if outcome != ("fails" if is_wrong else "passes"):
                label = "wrong" if is_wrong else "right"
                print(f"{rule} {outcome}: {label} {family.name} ({variant}), {dtype}, seed {seed}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, help="draws of each kernel's inputs (default: 3)")
    parser.add_argument("--only", default="", metavar="TEXT", help="only families with this in their name")
    parser.add_argument("--list", action="store_true", help="name each wrong verdict and each warning")
    options = parser.parse_args()
    families = [family for family in FAMILIES if options.only in family.name]
    if not families or options.seeds < 1:
        parser.error("there is nothing to run")
    os.environ.pop("OPTEST_STRICT", None)  # it would count weak checks as failures
    torch.set_num_threads(1)
    head = ["Dtypes", "Rule", "Wrong: pass silently", "Wrong: pass, warned", "Right: fail", "Right: warned"]
    table = [[*head, "Calls, right / wrong", "Time, right / wrong"]]
    for group, dtypes in GROUPS.items():
        judged = [
            (trial, {name: verdict(rule, trial) for name, rule in RULES.items()})
            for trial in trials(families, dtypes, options.seeds)
        ]
        if options.list:
            list_mistakes(judged)
        table += [[group, *row_of(rule, judged)] for rule in RULES]
    print_table(table)


if __name__ == "__main__":
    main()
