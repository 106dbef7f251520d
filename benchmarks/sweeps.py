"""Default sweeps of kernels that are taken to be right: the built-in ops, and PyTorch's layers.

    python -m benchmarks.sweeps ops   [--dtypes float32] [--only TEXT]
    python -m benchmarks.sweeps torch [--dtypes float32] [--only TEXT]

Prints each verdict, the first lines of each failure, and the time over that of the ordinary case's check.
"""

import argparse
import math
import statistics
import time
import warnings
from collections import Counter
from functools import partial

import optest
from optest.core.seeding import seed_for, seeded
from optest.ops import BUILTINS

DTYPES = {"ops": ["float64", "float32", "float16", "bfloat16"], "torch": ["float32", "bfloat16"]}


def built_in_ops(dtype):
    """Each op's first case in the tests' tables, with no reference."""
    from tests.ops import test_layers, test_movement, test_pointwise, test_reductions

    cases = {}
    for module in (test_pointwise, test_reductions, test_movement, test_layers):
        for case in module.TestTable.cases:
            cases.setdefault(case.op, (case, module.TestTable("declare")))
    for name, (case, test) in cases.items():
        if dtype in [each.name for each in BUILTINS[name].dtypes]:
            with seeded(seed_for(name)):
                test.declare(case, dtype)
            test.reference = None
            yield (
                name,
                test.check_sweep,
                test.check_grad if BUILTINS[name].backward_kernel else test.check_output,
            )


def torch_layers(dtype):
    from benchmarks.layers import LAYERS

    for name, (kernel, reference, make, attrs) in LAYERS.items():
        make, ordinary = partial(make, dtype=dtype), {attr: values[0] for attr, values in attrs.items()}
        whole = partial(optest.sweep, kernel, reference, make, attrs=attrs)
        yield name, whole, partial(optest.compare, kernel, reference, make(), ordinary)


def timed(check):
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = check()
            found = result.status, result.cases, "; ".join(result.weaknesses)
        except optest.CheckError as error:
            found = "failed", math.nan, " | ".join(str(error).splitlines()[:2])
    return *found, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", choices=DTYPES)
    parser.add_argument("--dtypes", nargs="+")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    for dtype in options.dtypes or DTYPES[options.kernels]:
        statuses, counts, ratios = Counter(), [], []
        for name, whole, ordinary in (built_in_ops if options.kernels == "ops" else torch_layers)(dtype):
            if options.only in name:
                (status, cases, said, seconds), once = (
                    timed(whole),
                    min(timed(ordinary)[-1] for _ in range(3)),
                )
                print(f"{name} [{dtype}]: {status}, {seconds:.1f} s. {said}", flush=True)
                statuses[status] += 1
                counts += [cases] * (status != "failed")
                ratios.append(seconds / once)
        medians = (statistics.median(values or [math.nan]) for values in (counts, ratios))
        print("{}: {}; median {:.0f} cases, {:.0f} times one check".format(dtype, dict(statuses), *medians))


if __name__ == "__main__":
    main()
