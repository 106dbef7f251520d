"""Whether a wrong name is a slip for a valid one."""

from __future__ import annotations

import re
from collections.abc import Sequence

# difflib's ratio for one slip in a name of four letters.
ONE_SLIP = 0.75
# Among more names than this, an abbreviation is chance: "absent" is not the long form of "abs".
FEW_NAMES = 12
# Fewer letters abbreviate almost any word.
SHORTEST_ABBREVIATION = 3


def nearest(name: str, valid: Sequence[str]) -> str | None:
    """The one of ``valid`` that ``name`` misspells, reorders, shortens or lengthens, if any."""
    from difflib import get_close_matches

    name = name.lower()
    folded = {other.lower(): other for other in reversed(valid) if not _numbers_differ(name, other)}
    near = get_close_matches(name, folded, n=1, cutoff=ONE_SLIP)
    near = near or [other for other in folded if sorted(other.split("_")) == sorted(name.split("_"))]
    if not near and (len(valid) <= FEW_NAMES or re.search(r"\d", name)):
        near = [other for other in reversed(folded) if _abbreviates(*sorted((name, other), key=len))]
    return folded[near[0]] if near else None


def _numbers_differ(a: str, b: str) -> bool:
    """float128 is another thing than float16, and no slip for it."""
    digits = [sorted(filter(str.isdigit, name)) for name in (a, b)]
    return all(digits) and digits[0] != digits[1]


def _abbreviates(short: str, long: str) -> bool:
    """As "eps" does "epsilon", and "bf16" does "bfloat16"."""
    parts = re.split(r"(?=\d)", short, maxsplit=1)
    pattern = "[a-z]*".join(map(re.escape, parts))
    return len(short) >= SHORTEST_ABBREVIATION and bool(re.match(pattern, long))
