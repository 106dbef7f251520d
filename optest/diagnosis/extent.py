"""How many elements are wrong and where, in words."""

from __future__ import annotations

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.errors import MARGINAL, Errors
from optest.diagnosis.regions import Region


def counted_extent(errors: Errors, region: Region | None, kinks: int = 0, *, enclosed: bool = False) -> str:
    """For a tensor whose elements were all measured; if ``enclosed``, those outside ``region`` as a whole."""
    size, count = errors.wrong.size, errors.count
    if count == size:
        text = {1: "the only element", 2: "both elements"}.get(size, f"all {size:,} elements")
        return text + _not_finite(errors)
    scope = region.mask if region and enclosed else True
    unclear = int((errors.unclear & scope).sum())
    bound = unclear or (errors.least < MARGINAL and errors.right.any())
    text = f"{'at least ' * bool(bound)}{count:,} of {size:,} elements{_not_finite(errors)}"
    if region:
        text += f", {'all ' * (count > 1)}{region.text}"
    elif zeros := int(errors.zero.sum()) * (not errors.right.any()):
        text += f"; {zeros:,} {'are' if zeros > 1 else 'is'} rightly zero"
    if unclear > errors.right.sum() and not enclosed:
        text += f"; in {unclear:,} such an error would be too small to show"
    if unjudged := int((~errors.judged & ~errors.wrong & scope).sum()):
        which = "on kinks or sharp bends" if kinks >= unjudged else "more"
        text += f"; {unjudged:,} {which} could not be judged"
    return text


def sampled_extent(errors: Errors, region: Region | None, sample: Array) -> str:
    """``sample`` marks the elements drawn at random. All outside ``region`` is known to be right."""
    size = errors.wrong.size
    if region and not (region.mask & ~errors.judged & ~errors.wrong).any():
        return counted_extent(errors, region, enclosed=True)
    drawn = sample & errors.judged & (region.mask if region else True)
    seen, wrong, unclear = (int((drawn & mask).sum()) for mask in (drawn, errors.wrong, errors.unclear))
    if wrong:
        bound = bool(unclear) or errors.least < MARGINAL
        percent = f"about {float(f'{100 * wrong / seen:.2g}'):g}%{' or more' * bound} of"
        share = "probably all" if wrong == seen else percent
        basis = f"estimated from a sample of {seen:,}"
    else:
        share = f"at least {errors.count:,} of"
        basis = f"a sample of {seen - unclear:,} others had none"
        if 2 * unclear >= seen:
            basis = "differences cannot judge the others one by one"
    if region is None:
        return f"{share} {size:,} elements ({basis})"
    return f"only {region.text}: {share} its {int(region.mask.sum()):,} elements ({basis})"


def _not_finite(errors: Errors) -> str:
    values = errors.actual[errors.wrong]
    count = int((~np.isfinite(values)).sum())
    kind = "NaN" if not np.isinf(values).any() else "infinite" if not np.isnan(values).any() else "not finite"
    return "" if not count else f" ({kind})" if count == values.size else f" ({count:,} {kind})"
