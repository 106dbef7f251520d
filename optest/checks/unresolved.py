"""Where differences are too coarse for a plain pass: the weakness that says what error could hide."""

from __future__ import annotations

from collections.abc import Sequence

from optest.core.errors import listed
from optest.core.precision import HALF_NOISE
from optest.core.result import WEAK_RESOLUTION, Tally
from optest.numerics.coverage import Coverage, Rounded
from optest.numerics.linearization import Linearization
from optest.numerics.noise import OWN_ROUNDINGS

# Under noise, a pass is weak if all elements could be off by the first share, or by the second with random
# signs. That is as much as one element in a hundred that is wholly wrong.
UNIFORM, SCATTERED = 0.05, 0.1

_ADVICE = "`compare` with a reference resolves more"


class Coarse(str):
    """The weakness of a pass that has still shown the gradient to be roughly right."""


def unresolved(
    at: Linearization, covered: Coverage, names: Sequence[str], tallies: Sequence[Tally]
) -> str | None:
    compared = (k for k, tally in enumerate(tallies) if tally.verified and not tally.is_zero)
    coarse = [k for k in compared if tallies[k].uniform > WEAK_RESOLUTION or _is_coarse(at, covered, k)]
    if not coarse:
        return None
    uniform, element = max(tallies[k].uniform for k in coarse), max(tallies[k].element for k in coarse)
    hidden = "any error"
    if uniform < 1:
        alone = f"of {_percent(element)}" if element < 1 else "a wholly wrong value"
        hidden = f"an error of {_percent(uniform)} in all elements, or {alone} in a few,"
    level = max(covered.rounded.get(k, Rounded(0, 0)).level for k in coarse)
    reason = f", since forward is only good to {level:.0e}" * (level > HALF_NOISE)
    inputs = listed([names[k] for k in coarse])
    text = f"differences cannot resolve the gradient of {inputs}{reason}: {hidden} could pass; {_ADVICE}"
    return text if uniform > WEAK_RESOLUTION else Coarse(text)


def _is_coarse(at: Linearization, covered: Coverage, k: int) -> bool:
    if not (rounded := covered.rounded.get(k)):
        return False
    if rounded.level > HALF_NOISE:
        # In a wider test, such noise may come from a cast that nobody meant.
        is_wider = at.tolerance.precision.width != "half"
        if is_wider and rounded.level > OWN_ROUNDINGS * at.function.precision.eps:
            return True
        if covered.element_resolution[k] > WEAK_RESOLUTION:
            return True
    return covered.resolution[k] > UNIFORM or rounded.scattered > SCATTERED


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
