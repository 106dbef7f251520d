"""A function of symmetric or Hermitian matrices, like a Cholesky factor, has a gradient only among those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from optest.checks.adjustment import Adjustment
from optest.checks.flat import Flat, floating_outputs
from optest.core.dtypes import Array, doubled
from optest.core.kernel import Arrays
from optest.core.precision import precision_of
from optest.core.result import Failure
from optest.core.runner import Runner
from optest.numerics.sizes import finite
from optest.numerics.streams import Stream
from optest.numerics.structure import ROUNDINGS, hermitian, is_symmetric

# A gradient has been through solves, and is symmetric only to this share.
GRADIENT_SHARE = 2.0**-12
# A triangle is moved by one of these shares of the largest element, or by a few roundings.
STEPS = (2.0**-8, 2.0**-16, 2.0**-28, 2.0**-40)


def symmetric_inputs(runner: Runner, checked: Sequence[str], failure: Failure) -> Adjustment | None:
    inputs = runner.sample.inputs
    symmetric = [name for name in checked if is_symmetric(inputs[name])]
    if failure.kind in ("output", "contract") or failure.tensor not in symmetric:
        return None
    names = list(_meant(runner, symmetric))
    if failure.tensor not in names:
        return None

    def confined(given: Arrays) -> Arrays:
        """A call at the test's own values gets the very arrays, so that the contract still sees them."""
        steps = {name: doubled(given[name]) - doubled(inputs[name]) for name in names}
        moved = {n: doubled(inputs[n]) + hermitian(finite(step)) for n, step in steps.items() if step.any()}
        return given | {name: array.astype(given[name].dtype) for name, array in moved.items()}

    def projected(gradients: Arrays) -> Arrays:
        return {n: hermitian(doubled(g)).astype(g.dtype) for n, g in gradients.items() if n in names}

    kind = "Hermitian" if inputs[names[0]].dtype.kind == "c" else "symmetric"
    weakness = (
        f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} {kind}, and the gradient was judged "
        f"only along {kind} directions; if that is meant, let the function take the {kind} part first"
    )
    return Adjustment.on_inputs("symmetric directions", confined, projected, weakness)


def _meant(runner: Runner, names: Sequence[str]) -> Iterator[str]:
    """Those that the kernel treats as symmetric. A missing transpose is wrong at a symmetric matrix too."""
    inputs, stream = runner.sample.inputs, Stream(runner.sample.seed).of("symmetry")
    outs = runner.outputs(inputs)
    flat = Flat(runner, inputs, outs, tuple(names), floating_outputs(outs, None, runner))
    gradients = flat.x.unpack(flat.origin.vjp(flat.origin.defined_part(flat.drawn_cotangent(stream))))
    for name in names:
        x = doubled(inputs[name])
        upper = np.triu(stream.signed(x.size).reshape(x.shape), 1) * (np.abs(finite(x)).max() or 1)
        gradient = gradients[name]
        is_alike = gradient.any() and is_symmetric(gradient, GRADIENT_SHARE)
        if is_alike or _reads_a_triangle(flat, name, upper, gradient):
            yield name


def _reads_a_triangle(flat: Flat, name: str, upper: Array, gradient: Array) -> bool:
    """Whether forward refuses triangles that differ, or ignores one though both have a gradient."""
    x, lower = flat.inputs[name], upper.swapaxes(-1, -2)

    def moved_by(step: Array) -> Arrays | None:
        return flat.runner.attempt(flat.inputs | {name: (doubled(x) + step).astype(x.dtype)})

    sizes = (max(step, ROUNDINGS * precision_of(x.dtype).eps) for step in STEPS)
    # Too long a step may cost the matrix its positive eigenvalues, which is no refusal of asymmetry.
    if not (size := next((s for s in sizes if moved_by(s * (upper + lower)) is not None), None)):
        return False
    moved = [moved_by(size * triangle) for triangle in (upper, lower)]
    ignored = [out is not None and np.array_equal(flat.y.pack(out), flat.origin.y) for out in moved]
    is_in_both = all(gradient[triangle != 0].any() for triangle in (upper, lower))
    return all(out is None for out in moved) or (sum(ignored) == 1 and is_in_both)
