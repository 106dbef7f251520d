"""How often a fault of three times the claimed resolution passes with no warning.

    python -m benchmarks.resolution [--seeds 0 1 2] [--only TEXT]

Each right kernel of the zoo is checked, and then again with such a fault in its first gradient.
"""

import argparse
import warnings
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np

import optest.run
from optest import WeakCheckWarning
from optest.core.dtypes import as_dtype
from tests.zoo import SPECIMENS, trials
from tests.zoo.planted import planted

MARGIN = 3
# Larger kernels take most of the time, and show nothing else.
MOST_ELEMENTS = 20_000


def faults(trial, seed):
    """The kind of each fault, and whether it passes."""
    inputs = trial.inputs(seed)
    if sum(x.size for x in inputs) > MOST_ELEMENTS or inputs[0].dtype.kind == "c":
        return
    result = trial.check(seed)
    gradients = [tally for tally in result.tallies if tally.tensor == "X0@GRAD"]
    # A zero gradient has no relative error.
    if result.status != "passed" or all(tally.is_zero for tally in gradients):
        return
    element = int(np.random.default_rng(seed).integers(inputs[0].size))
    kinds = ("all elements", result.uniform_resolution, None), ("one element", result.resolution, element)
    for kind, claim, where in kinds:
        for only in (None, as_dtype(trial.dtype))[: 1 + (trial.dtype != "float64")]:
            wrong = replace(trial, backward=planted(trial.backward, MARGIN * claim, where, only))
            yield (kind, "with kinks" if result.kinks else "smooth"), wrong.verdict(seed) == "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", WeakCheckWarning)
    made, passed = Counter(), Counter()
    with mock.patch.object(optest.run, "diagnose", lambda result: result):
        for trial in (t for t in trials(SPECIMENS) if not t.is_wrong and arguments.only in t.name):
            for kind, passes in (fault for seed in arguments.seeds for fault in faults(trial, seed)):
                made[kind] += 1
                passed[kind] += passes
    print("| Fault in | Inputs | Passed with no warning |\n|---|---|---|")
    for kind in sorted(made):
        print(f"| {' | '.join(kind)} | {passed[kind]} of {made[kind]:,} |")


if __name__ == "__main__":
    main()
