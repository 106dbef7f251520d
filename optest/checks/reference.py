"""A reference's widest run, which is the truth, and the errors of a reference that cannot serve as one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.core import dtypes
from optest.core.dtypes import Array, DType
from optest.core.errors import ContractError, NoTruth, OtherOutputs, OtherShape
from optest.core.fatal import describe, is_fatal, tolerated
from optest.core.kernel import Arrays, Kernel, Sample, copies, tensor_words
from optest.core.precision import FP32, FP64, Precision, arithmetic_of
from optest.core.runner import Runner
from optest.numerics.layouts import strided
from optest.numerics.packing import Packing
from optest.numerics.sizes import finite, norm, peak_index

# No order of a sum moves a result by this share.
OTHER_RESULT = 0.1


def widest_run(reference: Kernel, beside: Runner, checked: tuple[str, ...] = ()) -> Evaluation:
    """``reference``'s outputs at the test's inputs. If it takes no dtype, its first exception is raised."""
    errors: list[Exception] = []
    refused: dict[Precision, Exception] = {}
    for kernel, inputs in _attempts(Runner(reference, beside.sample, beside), checked):
        runner = Runner(kernel, beside.sample, beside)
        try:
            outs = runner.outputs(inputs)
        except ContractError as error:
            raise TypeError(f"{reference.name}: {error}") from None
        except Exception as error:
            errors.append(error)
            refused[arithmetic_of(beside.sample.without_exact(inputs))] = error
        else:
            for precision, reason in refused.items():
                if precision < arithmetic_of(beside.sample.without_exact(inputs)):
                    runner.refused(precision, reason)
            return Evaluation.of_outputs(runner, inputs, outs, outs)
    raise errors[-1 if reference.recast else 0]


def fill_caches(reference: Kernel, inputs: Arrays) -> None:
    """Call it as it is written, before it is recast: a table that it caches would stay in float64."""
    with tolerated(), np.errstate(all="ignore"):
        reference.forward(copies(inputs))


def _attempts(runner: Runner, checked: tuple[str, ...]) -> Iterator[tuple[Kernel, Arrays]]:
    reference, own = runner.kernel, runner.sample.inputs
    float8 = {name: array for name, array in own.items() if array.dtype in dtypes.FLOAT8S}
    for precision in filter(runner.supports, (FP64, FP32)):
        inputs = runner.widened(own, precision, (*checked, *float8))
        # An op such as a scaled product may insist on float8 operands.
        for given in [inputs, inputs | float8][: 1 + bool(float8)]:
            if precision is FP64 and reference.recast:
                yield reference.recast("wide", _test_dtype(runner.sample)), given
            yield reference, given
    yield reference, own


def _test_dtype(sample: Sample) -> DType:
    data = sample.without_exact(sample.inputs)
    has_data = any(dtypes.is_floating(array.dtype) for array in data.values())
    return arithmetic_of(data if has_data else {"": np.empty(0, sample.dtype)}).dtype


def by_position(run: Evaluation, names: Sequence[str]) -> Evaluation:
    """A registered op's run, with its leading outputs called ``names``. Its others are not compared."""
    kernel, ours = run.runner.kernel, dict(zip(run.outs, names, strict=False))
    theirs = {name: slot for slot, name in ours.items()}

    def renamed(arrays: Arrays, names: dict[str, str]) -> Arrays:
        return {names.get(name, name): array for name, array in arrays.items()}

    def backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        assert kernel.backward
        return kernel.backward(renamed(douts, theirs), renamed(outs, theirs), inputs)

    def forward(inputs: Arrays) -> Arrays:
        return renamed(kernel.forward(inputs), ours)

    variant = replace(kernel, forward=forward, backward=kernel.backward and backward)
    outs = renamed(run.outs, ours)
    return replace(run.on(variant), outs=outs, values={name: outs[name] for name in theirs})


def depends_on_layout(reference: Evaluation) -> bool:
    dense, inputs = reference.outs, reference.point.inputs
    try:
        other = reference.runner.forward({name: strided(array) for name, array in inputs.items()})
        packing = Packing(dense, dense)
        first, second = (finite(packing.pack(outs)) for outs in (dense, other))
    except Exception:
        return False
    return norm(first - second) > OTHER_RESULT * norm(first)


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_fatal(error) or (isinstance(error, TypeError) and isinstance(error.__context__, ContractError)):
            raise
        raise NoTruth(f"the reference raised {describe(error)}") from error


def require_alike(ours: Arrays, theirs: Arrays) -> None:
    if not theirs:
        raise TypeError("the reference returned no tensor")
    if ours.keys() != theirs.keys():
        kind = "number" if len(ours) != len(theirs) else "nesting"
        raise OtherOutputs(
            f"the reference and the kernel differ in the {kind} of their outputs: "
            f"the reference returns {', '.join(theirs)}, and the kernel {', '.join(ours) or 'no tensor'}"
        )
    for name, out in ours.items():
        if out.shape != theirs[name].shape:
            raise OtherShape(
                f"the reference and the kernel differ in the shape of {name}: "
                f"the reference gives {theirs[name].shape}, and the kernel {out.shape}"
            )


def undefined(actual: Arrays, truth: Arrays, inputs: Arrays, *, of_gradients: bool = False) -> Iterator[str]:
    """Where a reference is not finite, the kernel must be the same; otherwise it is a ``ValueError``.

    Gives a weakness for each tensor that is partly NaN, unless the inputs have had such values.
    """
    odd = {n: t for n, t in truth.items() if dtypes.is_floating(t.dtype) and not np.isfinite(t).all()}
    if not odd:
        return
    inherited = not all(np.isfinite(a).all() for a in inputs.values() if dtypes.is_floating(a.dtype))
    is_void = odd.keys() == truth.keys() and all(np.isnan(values).all() for values in odd.values())
    for name, values in odd.items():
        ours, lost, what = actual[name], np.isnan(values), tensor_words(name, of_gradients)
        bad = ~np.isfinite(values) & (ours != values) & ~(lost & np.isnan(ours))
        bad = lost if is_void and not (of_gradients or inherited) else bad
        if bad.any():
            index = peak_index(bad)
            raise NoTruth(
                f"the reference is not finite in {bad.sum():,} of {bad.size:,} elements of {what}: at "
                f"{list(index)} it gives {values[index]}, and the kernel {ours[index]}. "
                "Use inputs in its domain, or a reference that is finite there"
            )
        if lost.any() and not (inherited or lost.all()):
            count = f"{lost.sum():,} of {lost.size:,} elements of {what}"
            yield f"{count} are NaN in both the kernel and the reference, and so were not compared"
