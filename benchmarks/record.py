"""Record what optest says about many kernels, to show what a change to the engine changed.

    python -m benchmarks.record write FILE [--sources zoo table opinfo] [--seeds 0 1 2] [--only TEXT]
    python -m benchmarks.record diff BEFORE AFTER [--exact]

A row has a check's verdict, its witness and its number of kernel calls. `diff` exits with 1 if a verdict
differs or a row is missing. With --exact, which suits a move or a rename, it does so if anything differs.
"""

import argparse
import json
import os
import sys
import unittest
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np

from optest import CheckError, gradcheck
from optest.report import journal

COUNTS = ("status", "calls", "kinks", "unverified", "resolution", "allowances")
WITNESS = ("kind", "tensor", "index", "actual", "expected", "allowed", "extent", "cause")
VERDICT = ("status", "kind")


def zoo(seed):
    from tests.zoo import SPECIMENS, trials

    for trial in trials(SPECIMENS):
        yield f"{trial.name} {trial.dtype}", partial(trial.check, seed)


def table(seed):
    from tests.ops import test_layers, test_movement, test_pointwise, test_reductions

    for module in (test_pointwise, test_reductions, test_movement, test_layers):
        for test in unittest.defaultTestLoader.loadTestsFromTestCase(module.TestTable):
            yield test._testMethodName, test.debug


def opinfo(seed):
    import torch

    from benchmarks.opinfo import DTYPES, op_infos, scaled, spread, usable_samples

    torch.set_num_threads(1)
    for name, info in op_infos().items():
        for dtype in DTYPES:
            torch.manual_seed(seed)
            samples = usable_samples(info, getattr(torch, dtype))
            for sample in [] if isinstance(samples, str) else spread(samples, 3)[seed % 3 :][:1]:
                yield f"{name} {dtype}", partial(gradcheck, sample.fn, sample.args)
                yield f"{name} {dtype} scaled", partial(gradcheck, scaled(sample.fn), sample.args)


SOURCES = {"zoo": zoo, "table": table, "opinfo": opinfo}


def row_of(result):
    fields = {name: getattr(result, name, None) for name in COUNTS}
    fields |= {name: getattr(result.failure, name, None) for name in WITNESS}
    # The last digits depend on the order of a sum.
    return {name: f"{v:.6g}" if isinstance(v, float | complex) else v for name, v in fields.items()}


def rows_of(check):
    """One row for each implementation in each check that ``check`` makes."""
    rows = []
    np.random.seed(0)  # for kernels that draw from it
    with journal.listening(lambda entry: rows.append(row_of(entry.result))):
        try:
            check()
        except (CheckError, Warning):
            pass
        except Exception as error:
            rows.append({"status": f"raised {type(error).__name__}"})
    return rows


def write(options):
    warnings.simplefilter("ignore")
    with open(options.file, "w", buffering=1) as file:
        for source in options.sources:
            for seed in options.seeds:
                with mock.patch.dict(os.environ, OPTEST_SEED=str(seed), OPTEST_SLOW_TESTS="1"):
                    for name, check in SOURCES[source](seed):
                        for number, row in enumerate(rows_of(check) if options.only in name else ()):
                            print(json.dumps([f"{source} {name} seed {seed} #{number}", row]), file=file)
    return 0


def read(path):
    with open(path) as file:
        return dict(map(json.loads, file))


def diff(options):
    before, after = read(options.before), read(options.after)
    changed = Counter()
    for key in before | after:
        old, new = before.get(key, {}), after.get(key, {})
        fields = [name for name in old or new if old.get(name) != new.get(name)]
        changed.update(fields)
        if shown := [name for name in fields if options.exact or name in VERDICT]:
            changed["rows"] += 1
            print(f"{key}: " + "; ".join(f"{name} {old.get(name)} -> {new.get(name)}" for name in shown))
    differing = changed.pop("rows", 0)
    calls = [sum(row.get("calls", 0) for row in rows.values()) for rows in (before, after)]
    print(f"{differing} of {len(before)} rows differ. Calls: {calls[0]:,} -> {calls[1]:,}.")
    print("Changed fields:", ", ".join(f"{name} {count}" for name, count in changed.items()) or "none")
    return int(bool(differing) or not before)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    writing, diffing = commands.add_parser("write"), commands.add_parser("diff")
    writing.add_argument("file")
    writing.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    writing.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    writing.add_argument("--only", default="", metavar="TEXT", help="only checks with this in their name")
    writing.set_defaults(run=write)
    diffing.add_argument("before")
    diffing.add_argument("after")
    diffing.add_argument("--exact", action="store_true")
    diffing.set_defaults(run=diff)
    options = parser.parse_args()
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
