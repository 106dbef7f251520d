"""vmap: the batched call against a loop over its members, with the batch on each axis."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from optest.checks.evaluation import Evaluation, Point
from optest.checks.output import Outputs
from optest.checks.reference import by_position, widest_run
from optest.checks.running import run_check
from optest.core.dtypes import Array, DType, is_floating
from optest.core.kernel import Arithmetic, Arrays, Forward, Kernel, Sample
from optest.core.options import Loosening, OutputOptions
from optest.core.result import Result
from optest.core.runner import Runner
from optest.core.transforms import Vmap
from optest.numerics.streams import Stream
from optest.numerics.structure import Structure, another_draw

# With three members, an order that is reversed or shifted shows.
MEMBERS = 3
# Of a long list of arguments, only the first few are also batched one at a time.
MOST_ALONE = 4


def placements(arguments: Arrays) -> list[dict[str, int]]:
    """Where each argument has its batch axis: all alike on each axis, all differently, and each alone."""
    ranks = {name: array.ndim for name, array in arguments.items()}
    found = [{n: min(axis, rank) for n, rank in ranks.items()} for axis in range(max(ranks.values()) + 1)]
    found.append({name: (i + 1) % (rank + 1) for i, (name, rank) in enumerate(ranks.items())})
    found += [{name: axis} for name in list(ranks)[:MOST_ALONE] for axis in (0, ranks[name])]
    return [axes for i, axes in enumerate(found) if axes not in found[:i]]


def members_of(sample: Sample, definition: Kernel, arguments: Sequence[str]) -> list[Arrays]:
    """The test's own inputs, and others like them. An argument stays if its domain is too narrow for that."""
    stream, members = Stream(sample.seed).of("members"), [sample.inputs]
    with Runner(definition, sample) as runner:
        own = widest_run(definition, runner)

        def is_defined(inputs: Arrays) -> bool:
            found = own.at(Point(inputs).like(own.point))
            return found is not None and all(
                (np.isfinite(found[n]) >= np.isfinite(v)).all() for n, v in own.doubled.items()
            )

        for k in range(1, MEMBERS):
            others = {name: _other(sample.inputs[name], k, stream) for name in arguments}
            if not is_defined(member := sample.inputs | others):
                member = sample.inputs
                for name, array in others.items():
                    member = member | {name: array} if is_defined(member | {name: array}) else member
            members.append(member)
    return members


def check_batched(
    sample: Sample,
    kernel: Kernel,
    definition: Kernel,
    members: Sequence[Arrays],
    axes: Mapping[str, int],
    outputs: Sequence[str],
    loosening: Loosening,
) -> Result:
    """``definition`` is what is looped: the reference, or else the kernel itself."""
    batched, name = kernel.under(Vmap(axes)), "loop" + " of the reference" * (definition is not kernel)
    assert batched
    stacked = {
        n: np.ascontiguousarray(np.stack([member[n] for member in members], axis)) for n, axis in axes.items()
    }
    loop = _looped(definition, axes, name)

    def check(runner: Runner, result: Result) -> Result:
        inputs = runner.sample.inputs
        outs, truth = runner.outputs(inputs), widest_run(loop, runner)
        truth = by_position(truth, list(outputs)) if loop.by_position else truth
        run = Evaluation.of_outputs(runner, inputs, outs, (name for name in outputs if name in outs))
        options = OutputOptions(equal_nan=True, loosening=loosening)
        return Outputs(run, options, Stream(sample.seed).of("vmap")).against(truth, result)

    return run_check(
        "reference", replace(sample, inputs=sample.inputs | stacked), replace(batched, layouts={}), check
    )


def _other(array: Array, k: int, stream: Stream) -> Array:
    """Labels and masks are shifted along their first axis, which keeps them in range."""
    moved = another_draw(array, stream.salt())
    is_free = array.ndim and Structure.of(array) == Structure()
    return (
        np.roll(array, k, 0)
        if is_free and (not is_floating(array.dtype) or (moved == array).all())
        else moved
    )


def _looped(kernel: Kernel, axes: Mapping[str, int], name: str) -> Kernel:
    def each(inputs: Arrays) -> Iterator[Arrays]:
        for k in range(MEMBERS):
            yield {
                n: np.array(np.take(a, k, axes[n]) if n in axes else a, order="C") for n, a in inputs.items()
            }

    def run(forward: Forward, inputs: Arrays) -> Arrays:
        outs = [{n: np.array(out) for n, out in forward(member).items()} for member in each(inputs)]
        return {n: np.stack([out[n] for out in outs]) for n in outs[0]}

    def recast(arithmetic: Arithmetic | None, dtype: DType) -> Kernel:
        assert kernel.recast
        return _looped(kernel.recast(arithmetic, dtype), axes, name)

    reseeded = kernel.reseeded
    return replace(
        kernel,
        name=name,
        forward=partial(run, kernel.forward),
        backward=None,
        recast=kernel.recast and recast,
        reseeded=reseeded and (lambda draw: partial(run, reseeded(draw))),
        layouts={},
    )
