"""Run PyTorch's own OpInfo samples through optest.gradcheck at its defaults.

    python -m benchmarks.opinfo [--dtypes float32] [--ops 'linalg.*'] [--samples 5] [--jobs 2] [--json FILE]

Needs torch and expecttest. PyTorch's gradients are taken to be right, so a failure counts as a false alarm,
unless torch.autograd.gradcheck rejects the same sample in float64: that one is listed as confirmed.
Each op then runs again with its gradient scaled by 1.01, which must fail unless the gradient is zero.
"""

import argparse
import fnmatch
import json
import multiprocessing
import os
import sys
import time
import warnings
from collections import Counter, namedtuple
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import optest

DTYPES = ["float64", "float32", "bfloat16"]
SCALE = 1.01
# Samples of more elements are left out: those of grid_sampler_3d take longer than all other ops together.
LARGEST = 100_000
# From best to worst. An op gets the worst of its samples' outcomes.
OUTCOMES = ["passed", "weak", "confirmed", "false alarm", "crash"]


Sample = namedtuple("Sample", "number fn args size")  # size: that of the gradient's largest element


@dataclass
class Row:
    op: str
    dtype: str
    skipped: str | None = None
    outcome: str = "passed"
    message: str = ""
    samples: int = 0
    weak_samples: int = 0
    # Whether the scaled gradient failed on a sample where the right one passed. None if the gradient is zero.
    caught: bool | None = None
    seconds: float = 0.0


def with_scaled_gradient(x):
    """The identity, with a gradient that is 1% too large."""
    y = x.clone()
    y.register_hook(lambda gradient: None if gradient is None else gradient * SCALE)
    return y


@cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def wants_gradient(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def call_of(info, sample):
    """The function and arguments that PyTorch's own gradient tests use for a sample."""

    def fn(input, args, kwargs):
        return sample.output_process_fn_grad(info.gradcheck_wrapper(info.op, input, *args, **kwargs))

    fn.__name__ = info.full_name
    return fn, (sample.input, sample.args, sample.kwargs)


def scaled(fn):
    def wrong(input, args, kwargs):
        copies = {}

        def scale(value):
            return (
                copies.setdefault(id(value), with_scaled_gradient(value)) if wants_gradient(value) else value
            )

        # Containers without a tensor, such as torch.Size, stay as they are.
        whole = lambda value: isinstance(value, torch.Size)
        return fn(*tree_map(scale, (input, args, kwargs), is_leaf=whole))

    wrong.__name__ = fn.__name__
    return wrong


def gradient_size(fn, args):
    """The largest element of the gradient, by PyTorch alone. None if no output has a gradient."""
    own = lambda value: value.detach().clone().requires_grad_() if wants_gradient(value) else value
    args = tree_map(own, args, is_leaf=lambda value: isinstance(value, torch.Size))
    inputs = [value for value in tree_leaves(args) if wants_gradient(value)]
    outputs = [value for value in tree_leaves(fn(*args)) if wants_gradient(value)]
    if not outputs:
        return None
    outputs = [output.to_dense() for output in outputs]
    cotangents = [torch.randn_like(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    sizes = [g.to_dense().abs().nan_to_num().max().item() for g in gradients if g is not None and g.numel()]
    return max(sizes, default=0.0)


def verdict(*arguments, check=optest.gradcheck):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check(*arguments)
        except optest.CheckError as error:
            return "false alarm", str(error)
        except Exception as error:
            return "crash", f"{type(error).__name__}: {error}"
    weak = [str(w.message) for w in caught if issubclass(w.category, optest.WeakCheckWarning)]
    return ("weak", weak[0]) if weak else ("passed", "")


def pytorch_rejects(fn, args):
    """Whether PyTorch's own per-element check fails on this sample, widened to float64."""
    leaves, layout = tree_flatten(args, is_leaf=lambda value: isinstance(value, torch.Size))
    floating = lambda value: isinstance(value, torch.Tensor) and value.is_floating_point()
    leaves = [v.detach().double().requires_grad_(v.requires_grad) if floating(v) else v for v in leaves]

    def of_tensors(*tensors):
        given = iter(tensors)
        outputs = fn(*tree_unflatten([next(given) if wants_gradient(v) else v for v in leaves], layout))
        return tuple(filter(floating, tree_leaves(outputs)))

    try:
        return not torch.autograd.gradcheck(
            of_tensors,
            tuple(filter(wants_gradient, leaves)),
            check_undefined_grad=False,
            raise_exception=False,
        )
    except Exception:
        return False


def spread(samples, count):
    """``count`` samples, evenly spaced among those whose gradient is not zero, and then among the rest."""
    chosen = []
    for group in ([s for s in samples if s.size], [s for s in samples if not s.size]):
        room = min(count - len(chosen), len(group)) if count else len(group)
        chosen += [group[len(group) * (i + 1) // room - 1] for i in range(room)]
    return chosen


def usable_samples(info, dtype):
    """The op's samples with their gradients' sizes, or else why the op is left out."""
    if not info.supports_autograd:
        return "not differentiable"
    if dtype not in info.supported_backward_dtypes("cpu") or not info.supports_dtype(dtype, "cpu"):
        return "no CPU backward in this dtype"
    samples, reason = [], "no samples"
    for number, sample in enumerate(info.sample_inputs("cpu", dtype, requires_grad=True)):
        fn, args = call_of(info, sample)
        asking = [value for value in tree_leaves(args) if wants_gradient(value)]
        if any(value.layout != torch.strided for value in asking):
            reason = "sparse inputs"
            continue
        if sum(value.numel() for value in asking) > LARGEST:
            reason = "too large"
            continue
        try:
            size = gradient_size(fn, args) if asking else None
        except Exception:
            reason = "PyTorch itself raises"
            continue
        if size is None:
            reason = "no output has a gradient"
        else:
            samples.append(Sample(number, fn, args, size))
    return samples or reason


def sweep(name, dtype, count):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    row, start = Row(name, dtype), time.perf_counter()
    samples = usable_samples(op_infos()[name], getattr(torch, dtype))
    if isinstance(samples, str):
        row.skipped = samples
        return row
    for number, fn, args, size in spread(samples, count):
        outcome, message = verdict(fn, args)
        if outcome == "false alarm" and pytorch_rejects(fn, args):
            outcome = "confirmed"
        row.samples += 1
        row.weak_samples += outcome == "weak"
        if OUTCOMES.index(outcome) > OUTCOMES.index(row.outcome):
            row.outcome, row.message = outcome, f"sample {number}: {message}"
        if size and not row.caught:
            row.caught = outcome in ("passed", "weak") and verdict(scaled(fn), args)[0] == "false alarm"
    # An op's empty samples are weak by right, so only one with no passed sample counts as weak.
    if row.outcome == "weak" and row.weak_samples < row.samples:
        row.outcome, row.message = "passed", ""
    row.seconds = time.perf_counter() - start
    return row


def share(part, whole):
    return f"{part} ({part / max(whole, 1):.1%})"


def report(rows, lines):
    for row in rows:
        if row.outcome != "passed":
            print(f"{row.outcome}: {row.op}, {row.dtype}")
            print(*(f"    {line[:200]}" for line in row.message.splitlines()[:lines]), sep="\n")
    table = [("dtype", "ops", "samples", "false alarms", "crashes", "confirmed", "weak", f"x{SCALE} caught")]
    for dtype in dict.fromkeys(row.dtype for row in rows):
        ran = [row for row in rows if row.dtype == dtype and not row.skipped]
        skipped = Counter(row.skipped for row in rows if row.dtype == dtype and row.skipped)
        print(
            f"\n{dtype} skipped:", ", ".join(f"{n} {reason}" for reason, n in skipped.most_common()) or "none"
        )
        print(f"{dtype} x{SCALE} not caught:", ", ".join(r.op for r in ran if r.caught is False) or "none")
        outcomes, caught = (
            Counter(row.outcome for row in ran),
            [r.caught for r in ran if r.caught is not None],
        )
        shares = [
            share(outcomes[outcome], len(ran)) for outcome in ("false alarm", "crash", "confirmed", "weak")
        ]
        rate = f"{share(sum(caught), len(caught))} of {len(caught)}"
        table.append((dtype, len(ran), sum(row.samples for row in ran), *shares, rate))
    print()
    for cells in table:
        print("".join(f"{cell!s:<15}" for cell in cells).rstrip())


def read_options(description, dtypes, other_dtypes, samples):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dtypes", nargs="+", default=dtypes, choices=[*dtypes, *other_dtypes])
    parser.add_argument("--ops", nargs="+", default=["*"], metavar="PATTERN", help="names, with * and ?")
    parser.add_argument(
        "--samples", type=int, default=samples, help=f"for each op; 0 runs all (default: {samples})"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes (default: 1)")
    parser.add_argument("--lines", type=int, default=3, help="of each message (default: 3)")
    parser.add_argument("--json", metavar="FILE", help="write every op's row")
    options = parser.parse_args()
    options.names = [name for name in op_infos() if any(fnmatch.fnmatchcase(name, p) for p in options.ops)]
    if not options.names:
        parser.error(f"no op matches {' '.join(options.ops)}")
    return options


def rows_of(sweep, options):
    """What ``sweep(name, dtype, count)`` gives for each chosen op and dtype."""
    os.environ.pop("OPTEST_STRICT", None)  # it would count weak checks as failures
    tasks = [(name, dtype, options.samples) for dtype in options.dtypes for name in options.names]
    rows = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for row in (pool.map if options.jobs > 1 else map)(sweep, *zip(*tasks, strict=True)):
            rows.append(row)
            if sys.stderr.isatty():
                print(f"\r{len(rows)} of {len(tasks)}", end="\n" * (len(rows) == len(tasks)), file=sys.stderr)
    if options.json:
        with open(options.json, "w") as file:
            json.dump([asdict(row) for row in rows], file, indent=1)
    return rows


def main():
    options = read_options(__doc__, DTYPES, ["float16", "complex128", "complex64"], samples=5)
    report(rows_of(sweep, options), options.lines)


if __name__ == "__main__":
    main()
