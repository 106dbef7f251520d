"""How many elements are wrong and where, in words."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optest.dtypes import Array
from optest.report.diagnosis.errors import Errors
from optest.report.diagnosis.regions import Region


def counted_extent(errors: Errors, region: Region | None, kinks: int = 0) -> str:
    """For a tensor whose elements were all measured."""
    size, count = errors.wrong.size, errors.count
    if count == size:
        text = {1: "the only element", 2: "both elements"}.get(size, f"all {size:,} elements")
        return text + _not_finite(errors)
    text = f"{count:,} of {size:,} elements{_not_finite(errors)}"
    if region:
        text += f", {'all ' * (count > 1)}{region.text}"
    elif not errors.right.any() and (errors.judged & ~errors.wrong).any():
        text += ": all but those whose true value is zero or too small to show it"
    unjudged = size - int((errors.judged | errors.wrong).sum())
    if unjudged:
        text += f"; {unjudged:,} {'on kinks' if kinks >= unjudged else 'more'} could not be judged"
    return text


def sampled_extent(errors: Errors, region: Region | None, sample: Array) -> str:
    """``sample`` marks the elements drawn at random. All outside ``region`` is known to be right."""
    size = errors.wrong.size
    room = int(region.mask.sum()) if region else size
    if region and not (region.mask & ~errors.judged & ~errors.wrong).any():
        return counted_extent(replace(errors, judged=np.ones_like(errors.wrong)), region)
    drawn = sample & errors.judged & (region.mask if region else True)
    seen, wrong = int(drawn.sum()), int((drawn & errors.wrong).sum())
    sampled = f"estimated from a sample of {seen:,}"
    if not wrong:
        share = f"at least {errors.count:,} of"
        sampled = f"a sample of {seen:,} others had none"
    else:
        share = "probably all" if wrong == seen else f"about {float(f'{100 * wrong / seen:.2g}'):g}% of"
    if region is None:
        return f"{share} {size:,} elements ({sampled})"
    return f"only {region.text}: {share} its {room:,} elements ({sampled})"


def _not_finite(errors: Errors) -> str:
    values = errors.actual[errors.wrong]
    count = int((~np.isfinite(values)).sum())
    kind = "NaN" if not np.isinf(values).any() else "infinite" if not np.isnan(values).any() else "not finite"
    return "" if not count else f" ({kind})" if count == values.size else f" ({count:,} {kind})"
