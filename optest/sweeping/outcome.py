"""What came of one case of a sweep."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import shorten
from typing import Literal, TypeAlias

from optest.core.result import Result

# Only the first two are evidence. A case that is "the same" as another is not even reported.
Status: TypeAlias = Literal[
    "passed",
    "failed",
    "refused",
    "raised",  # with no reference, where the float64 forward raised too: the case may be no valid one
    "the same",
    "not made",
    "too large",
    "outside",
    "other meaning",
    "ill-conditioned",
    "overflow",
    "unconfirmed",
    "no broadcast",
    "nothing compared",
    "cut short",  # by max_calls, before it had verified anything or with a mismatch unsettled
]

# In characters.
LONGEST_DETAIL = 140


@dataclass(frozen=True)
class Outcome:
    status: Status
    result: Result | None = None
    detail: str = ""  # such as an exception's text
    checksum: str = ""  # of the inputs
    was_confined: bool = False  # some of the hard values left the domain
    is_marginal: bool = False  # it failed narrowly, so cases like it may pass by chance
    cut: str = ""  # the warning, if it ran out of calls


class Skipped(Exception):
    """Ends a case that cannot be judged."""

    def __init__(self, status: Status, detail: str = "") -> None:
        super().__init__(detail)
        brief = shorten(detail, LONGEST_DETAIL, placeholder=" ...")
        self.outcome = Outcome(status, detail=brief, was_confined=status == "outside")
