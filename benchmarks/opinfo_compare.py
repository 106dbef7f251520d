"""Run PyTorch's own OpInfo samples through optest.compare at its defaults.

    python -m benchmarks.opinfo_compare [--dtypes float16] [--ops 'linalg.*'] [--samples 3] [--jobs 2]

Needs torch and expecttest. Each op, with or without autograd, is the kernel, against two references:
  itself    the same function, so a failure is a false alarm or a CPU kernel that loses precision
  float64   the function on arguments cast to float64, with its results cast back
An op gets the worst outcome of its samples, but is weak only if none of them passes outright.
"""

import time
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import optest
from benchmarks import opinfo
from benchmarks.checkers import print_table

DTYPES = ["float32", "float16", "bfloat16"]
REFERENCES = ["itself", "float64"]
# What opinfo.verdict calls each outcome, and its name here. An op gets the last that one of its samples has.
OUTCOMES = {"weak": "weak", "passed": "passed", "false alarm": "failed", "crash": "raised"}
# These return memory that nothing has written.
UNDEFINED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided"),
    *("new_empty", "new_empty_strided", "resize_", "resize_as_"),
}


@dataclass
class Row:
    op: str
    dtype: str
    # Each is by reference.
    skipped: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, str] = field(default_factory=dict)
    messages: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0


def tensors_of(tree):
    return [value for value in tree_leaves(tree) if isinstance(value, torch.Tensor)]


def map_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree, is_leaf=lambda value: isinstance(value, torch.Size))


def on_copies(fn, args):
    """``fn(*args)``, which leaves the sample as it was even if the op works in place."""
    return fn(*map_tensors(torch.clone, args))


def through_float64(fn, args, dtype):
    """``fn`` in float64. A result that ``fn`` does not give in ``dtype`` goes back to the dtype it has."""
    natives = [result.dtype for result in tensors_of(on_copies(fn, args))]
    lead = next((i for i, tensor in enumerate(tensors_of(args)) if tensor.dtype == dtype), None)

    def reference(input, args, kwargs):
        given = (input, args, kwargs)
        now = dtype if lead is None else tensors_of(given)[lead].dtype
        targets = (now if native == dtype else native for native in natives)
        results = fn(*map_tensors(lambda x: x.double() if x.is_floating_point() else x, given))
        return map_tensors(lambda result: result.to(next(targets)), results)

    return reference


def runs(fn, args):
    """Whether PyTorch takes this call, and its backward if one is asked for."""
    try:
        opinfo.gradient_size(lambda *given: on_copies(fn, given), args)
    except Exception:
        return False
    return True


def is_all_nan(results):
    """compare refuses such a reference, as it can show nothing."""
    dense = [result for result in tensors_of(results) if result.layout == torch.strided and result.numel()]
    return bool(dense) and all(result.isnan().all() for result in dense)


def usable_samples(info, dtype):
    """The op's samples with their numbers of elements, or else why the op is left out."""
    if info.name in UNDEFINED:
        return "undefined result"
    if not info.supports_dtype(dtype, "cpu"):
        return "no CPU kernel in this dtype"
    has_backward = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = []
    for number, sample in enumerate(info.sample_inputs("cpu", dtype, requires_grad=has_backward)):
        fn, args = opinfo.call_of(info, sample)
        samples.append(opinfo.Sample(number, fn, args, sum(map(torch.numel, tensors_of(args)))))
    if not samples:
        return "no samples"
    largest = max(opinfo.LARGEST, min(sample.size for sample in samples))
    if not (samples := [s for s in samples if s.size <= largest and runs(s.fn, s.args)]):
        return "PyTorch itself raises"
    return [s for s in samples if not is_all_nan(on_copies(s.fn, s.args))] or "the result is all NaN"


def verdicts(samples, against, dtype):
    for number, fn, args, _ in samples:
        reference = fn if against == "itself" else through_float64(fn, args, dtype)
        if runs(reference, args):
            outcome, message = opinfo.verdict(fn, reference, args, check=optest.compare)
            yield outcome, message and f"sample {number}: {message}"


def sweep(name, dtype, count):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    row, start = Row(name, dtype), time.perf_counter()
    samples = usable_samples(opinfo.op_infos()[name], getattr(torch, dtype))
    if isinstance(samples, str):
        row.skipped = dict.fromkeys(REFERENCES, samples)
        return row
    for against in REFERENCES:
        if found := list(verdicts(opinfo.spread(samples, count), against, getattr(torch, dtype))):
            outcome, row.messages[against] = max(found, key=lambda pair: list(OUTCOMES).index(pair[0]))
            row.outcomes[against] = OUTCOMES[outcome]
        else:
            row.skipped[against] = "the reference does not run"
    row.seconds = time.perf_counter() - start
    return row


def report(rows, lines):
    for row in rows:
        for against, outcome in row.outcomes.items():
            if outcome != "passed":
                print(f"{outcome}: {row.op}, {row.dtype}, against {against}")
                print(*(f"    {line[:200]}" for line in row.messages[against].splitlines()[:lines]), sep="\n")
    print()
    columns = ["passed", "weak", "failed", "raised"]
    table = [["dtype", "reference", "ops", *columns]]
    for dtype in dict.fromkeys(row.dtype for row in rows):
        for against in REFERENCES:
            group = [row for row in rows if row.dtype == dtype]
            skipped = Counter(row.skipped[against] for row in group if against in row.skipped)
            seen = Counter(row.outcomes[against] for row in group if against in row.outcomes)
            reasons = ", ".join(f"{n} {reason}" for reason, n in skipped.most_common())
            print(f"{dtype} against {against}, left out: {reasons or 'none'}")
            shares = [opinfo.share(seen[outcome], seen.total()) for outcome in columns]
            table.append([dtype, against, str(seen.total()), *shares])
    print()
    print_table(table)


def main():
    options = opinfo.read_options(__doc__, DTYPES, ["float64"], samples=3)
    report(opinfo.rows_of(sweep, options), options.lines)


if __name__ == "__main__":
    main()
