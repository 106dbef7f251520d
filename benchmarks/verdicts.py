"""How often each checker is wrong about the kernels of tests/zoo, whose verdicts are known.

    python -m benchmarks.verdicts [--seeds 3] [--peers torch jax] [--list]

All checkers get the same trials: those small enough for a Jacobian. optest also gets the rest.
Exits with 1 if optest gets a verdict wrong.
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np

from benchmarks.checkers import PEERS, add_peers_option, as_tuple, print_table
from tests.zoo import SPECIMENS, trials

# PyTorch's default mode holds two Jacobians of this many entries.
LARGEST_JACOBIAN = 2**22
GROUPS = {"float64": ("float64",), "float32": ("float32",), "16 bits": ("float16", "bfloat16")}


def is_small(trial):
    arrays = trial.inputs(0)
    outs = as_tuple(trial.forward(*arrays))
    rows, columns = sum(map(np.size, outs)), sum(map(np.size, arrays))
    return max(rows, 2**8) * max(columns, 2**8) <= LARGEST_JACOBIAN


def peer_verdict(peer, trial, seed):
    try:
        peer(trial.forward, trial.backward, trial.inputs(seed))
    except Exception:
        return "failed"
    return "passed"


def score(name, verdict, chosen, options):
    """A row of the table, and how many verdicts were wrong."""
    row, mistakes = [name], 0
    for dtypes in GROUPS.values():
        seen = Counter()
        for trial in (t for t in chosen if t.dtype in dtypes):
            for seed in range(options.seeds):
                mistaken = (verdict(trial, seed) == "failed") != trial.is_wrong
                seen[trial.is_wrong, mistaken] += 1
                if mistaken and options.list:
                    print(f"{name} is wrong about {trial.name} in {trial.dtype}, seed {seed}")
        row += [f"{seen[wrong, True]} of {seen[wrong, True] + seen[wrong, False]}" for wrong in (True, False)]
        mistakes += seen[True, True] + seen[False, True]
    return row, mistakes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3, help="draws of each kernel's inputs (default: 3)")
    parser.add_argument("--only", default="", metavar="TEXT", help="only kernels with this in their name")
    parser.add_argument("--list", action="store_true", help="name each wrong verdict")
    add_peers_option(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = [trial for trial in trials(SPECIMENS) if options.only in trial.name]
    if not chosen or options.seeds < 1:
        parser.error("there is nothing to run")
    small = list(filter(is_small, chosen))
    large = [trial for trial in chosen if trial not in small]
    ours = [
        score(name, lambda trial, seed: trial.verdict(seed), group, options)
        for name, group in (("optest", small), ("optest, larger kernels", large))
    ]
    theirs = [score(name, partial(peer_verdict, PEERS[name]), small, options) for name in options.peers]
    head = [f"{group}: {kind}" for group in GROUPS for kind in ("missed", "false alarms")]
    print_table([["Checker", *head], *(row for row, _ in (ours[0], *theirs, ours[1]))])
    return int(any(mistakes for _, mistakes in ours))


if __name__ == "__main__":
    sys.exit(main())
