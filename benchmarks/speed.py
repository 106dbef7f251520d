"""What a check costs, beside other checkers on the same kernels. Times are ratios within this run.

python -m benchmarks.speed [--peers classic torch-fast] [--scale 0.1]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.checkers import PEERS, PER_ELEMENT, add_peers_option, print_table, with_optest
from benchmarks.workloads import Meter, peak_bytes

# Checkers that visit every element are timed only up to this many.
MOST_VISITED = 20_000
REPEATS = 5


def timed(checker, workload, repeats=REPEATS):
    """The quickest run's seconds, and its meter."""
    arrays, runs = workload.arrays(), []
    for _ in range(repeats):
        meter, start = Meter(), time.perf_counter()
        checker(meter.around(workload.forward), meter.around(workload.backward), arrays)
        runs.append((time.perf_counter() - start, meter))
    return min(runs, key=lambda run: run[0])


def check_bytes(workload):
    return peak_bytes(partial(with_optest, workload.forward, workload.backward, workload.arrays()))


def peer_cell(name, workload, seconds):
    """The peer's time over optest's. One that rejects a right kernel has stopped early, and is marked."""
    if name in PER_ELEMENT and workload.size > MOST_VISITED:
        return ""
    rejections = []

    def checker(*arguments):
        try:
            PEERS[name](*arguments)
        except (AssertionError, RuntimeError):
            rejections.append(name)

    ratio = timed(checker, workload, 2 if name in PER_ELEMENT else REPEATS)[0] / seconds
    return (f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}") + " (rejects)" * bool(rejections)


def passing_checks(chosen, peers):
    yield ["Kernel", "Calls", "Own time", "Memory", *peers]
    for workload in chosen:
        seconds, meter = timed(with_optest, workload)
        own, memory = seconds / meter.seconds - 1, check_bytes(workload) / (8 * workload.size)
        cells = [peer_cell(name, workload, seconds) for name in peers]
        yield [workload.name, meter.calls, f"{own:.1f}", f"{memory:.0f}", *cells]


def growth(count):
    """How much more the check grows than its kernels do, for ten times the elements."""
    ratios = []
    for workload in (workloads.silu(count), workloads.silu(10 * count)):
        seconds, meter = timed(with_optest, workload, 3)
        (x,) = workload.arrays()
        kernels = peak_bytes(lambda w=workload, x=x: w.backward(x, w.forward(x), x))
        ratios.append((seconds / meter.seconds, check_bytes(workload) / kernels))
    return [large / small for small, large in zip(*ratios, strict=True)]


def import_seconds(statements):
    """Each statement's quickest run in a new process, with bytecode cached as after an install."""
    code = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as cache:
        settings = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        run = lambda line: float(
            subprocess.check_output([sys.executable, "-c", code.format(line)], env=settings)
        )
        return np.min([list(map(run, statements)) for _ in range(REPEATS)], 0)


def other_ratios(count):
    yield ["Ratio", "Value"]
    for what, ratio in zip(("Time", "Memory"), growth(count), strict=True):
        yield [f"{what} from {count:,} to {10 * count:,} elements, over the kernels' growth", f"{ratio:.2f}"]
    statements = ("import optest", "from optest import OpTest", "import ml_dtypes")
    numpy, *others = import_seconds(("import numpy", *statements))
    for statement, seconds in zip(statements, others, strict=True):
        yield [f"`{statement}` over `import numpy`", f"{seconds / numpy:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="of each axis' length (default: 1)")
    add_peers_option(parser)
    options = parser.parse_args()
    scaled = lambda *lengths: [2 * max(round(length * options.scale / 2), 1) for length in lengths]
    (side,) = scaled(1000)
    chosen = [
        workloads.linear(*scaled(64, 96, 80)),
        workloads.softmax(*scaled(100, 128)),
        workloads.linear(*scaled(512, 768, 768)),
        workloads.rms_norm(side, side),
        workloads.softmax(*scaled(32, 32_000)),
        workloads.silu(side * side),
        workloads.square(side * side),
    ]
    for table in (passing_checks(chosen, options.peers), other_ratios(side * side)):
        print_table(list(table))


if __name__ == "__main__":
    main()
