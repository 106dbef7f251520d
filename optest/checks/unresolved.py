"""Where differences are too coarse for a plain pass: the weakness that says what error could hide."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from optest.core.precision import HALF_NOISE
from optest.core.result import WEAK_RESOLUTION, Tally
from optest.numerics.linearization import Linearization
from optest.numerics.noise import OWN_ROUNDINGS

# A pass is weak if all elements could be off by the first share, or the second share of them wholly wrong.
UNIFORM, WHOLLY_WRONG = 0.05, 0.01

_ADVICE = "`compare`, or a `reference` in the test, resolves more"


def unresolved(
    at: Linearization, names: Sequence[str], tallies: Sequence[Tally], noise: Mapping[int, float]
) -> str | None:
    """``noise`` has forward's relative noise for each input that it was measured for."""
    coarse = [k for k, tally in enumerate(tallies) if _is_coarse(at, tally, noise.get(k, 0.0))]
    if not coarse:
        return None
    uniform, element = (max(getattr(tallies[k], name) for k in coarse) for name in ("uniform", "element"))
    level = max(noise.get(k, 0.0) for k in coarse)
    hidden = "any error"
    if uniform < 1:
        alone = f"of {_percent(element)}" if element < 1 else "of any size"
        hidden = f"an error of {_percent(uniform)} in all elements, or {alone} in a few,"
    reason = f", as forward is only good to {level:.0e}" * (level > HALF_NOISE)
    inputs = ", ".join(names[k] for k in coarse)
    return f"differences cannot resolve the gradient of {inputs}{reason}: {hidden} could pass; {_ADVICE}"


def _is_coarse(at: Linearization, tally: Tally, noise: float) -> bool:
    if not tally.verified or tally.is_zero:
        return False
    if noise > HALF_NOISE:
        # In a wider test that may be a cast which nobody meant.
        is_unexpected = at.tolerance.precision.width != "half" and noise > OWN_ROUNDINGS * at.function.precision.eps
        if is_unexpected or tally.element > WEAK_RESOLUTION:
            return True
    # Errors in many elements add up as a random walk does.
    return tally.uniform > UNIFORM or (noise > 0 and max(WHOLLY_WRONG * tally.size, 1) < tally.element**2 < float("inf"))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
