"""What a sweep's cases add up to: what was judged, what was left out, and what is worth a warning."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

from optest.checks.accounting import NARROWER_OUTPUT, ONLY_AS_ACCURATE, ONLY_THANKS_TO
from optest.core.budget import UNSETTLED
from optest.core.kernel import grad_name
from optest.core.result import Result, extended
from optest.sweeping.case import Case
from optest.sweeping.outcome import Outcome, Status
from optest.sweeping.subject import Settings, Subject

_REASONS: dict[Status, str] = {
    "not made": "for which make raised",
    "too large": "over max_elements",
    "outside": "that the reference does not take, or where it is not finite",
    "other meaning": "where the reference computes something else at that rank",
    "ill-conditioned": "where rounding alone may decide",
    "overflow": "where the kernel overflows, as the reference does in that dtype",
    "unconfirmed": "that failed narrowly, and passed on other data",
    "no broadcast": "where the kernel is wrong for an argument that only the reference broadcasts",
    "nothing compared": "with nothing to compare",
    "cut short": "that ran out of calls",
}
_WARNED: dict[Status, str] = {
    "overflow": "if that is meant, name the variation in skip",
    "no broadcast": 'if that is meant, pass skip=["a full shape"]',
    "not made": "if it takes only some sizes, list those in sizes",
}
# The weaknesses that are the kernel's, and not those of one case's data.
_OF_THE_KERNEL = ONLY_AS_ACCURATE, ONLY_THANKS_TO, NARROWER_OUTPUT


@dataclass(frozen=True)
class Summary:
    subject: Subject
    settings: Settings
    outcomes: Mapping[Case, Outcome]

    def result(self, first: Result) -> Result:
        """``first`` is the ordinary case's."""
        judged = {
            c: o.result for c, o in self.outcomes.items() if o.status in ("passed", "failed") and o.result
        }
        others = [result for case, result in judged.items() if case != self.subject.space.ordinary]
        result = replace(
            first,
            check="edges" if self.settings.is_edges else "sweep",
            compared=tuple(dict.fromkeys(name for case in judged for name in self._varied(case))),
            calls=sum(outcome.result.calls for outcome in self.outcomes.values() if outcome.result),
            kinks=max(each.kinks for each in (first, *others)),
            cases=len(judged),
            left_out=tuple(self._listed(cases, reason) for reason, cases in self.left_out().items()),
        )
        tallies = [tally._replace(gap=None) for each in others for tally in each.tallies if tally.verified]
        best = {tally.tensor: tally for tally in sorted(tallies, key=lambda t: t.verified * t.is_independent)}
        result = extended(
            result, tallies=best.values(), allowances=(a for each in others for a in each.allowances)
        )
        if self._with("ill-conditioned", "unconfirmed", "overflow"):
            result = extended(result, allowances=["ill-conditioned case"])
        # The ordinary data may leave a gradient zero that another case has shown.
        gaps = {tally.gap: tally.verified or not result.verified.get(tally.tensor) for tally in first.tallies}
        kept = [text for text in first.weaknesses if gaps.get(text, True)]
        # How well that data suits the op is for check_grad to say, unless no case has verified a gradient.
        is_verified = all(result.verified.get(grad_name(name)) for name in first.inputs)
        if self.settings.is_edges and first.inputs and is_verified:
            kept = [text for text in kept if text in gaps or any(phrase in text for phrase in _OF_THE_KERNEL)]
        result = replace(result, weaknesses=tuple(kept))
        return extended(result, weaknesses=self._weaknesses(first, judged), refusals=self._refusals())

    def _varied(self, case: Case) -> Iterator[str]:
        ordinary = self.subject.space.ordinary
        yield from ["sizes"] * (case.sizes != ordinary.sizes) + ["attrs"] * (case.attrs != ordinary.attrs)
        yield from filter(None, (case.variation, case.way))

    def _with(self, *statuses: Status) -> list[Case]:
        return [case for status in statuses for case, o in self.outcomes.items() if o.status == status]

    def _listed(self, cases: list[Case], reason: str) -> str:
        detail, words = self.outcomes[cases[0]].detail, self.subject.space.words(cases[0])
        count = f"{len(cases)} cases {reason}, such as" if len(cases) > 1 else f"1 case {reason}:"
        return f"{count} {words}" + f" ({detail})" * bool(detail)

    def left_out(self) -> dict[str, list[Case]]:
        """By reason, the cases that were neither judged nor refused."""
        tried = self._with("passed", "failed", "refused")
        # Which inputs share a leading axis is a guess, and only one has to be right.
        ranks = {"a column shape", *(case.rank for case in tried if case.rank == "a leading axis")}
        definition = "the float64 forward" if self.subject.is_own_definition else "the reference"
        return {
            reason.replace("the reference", definition): cases
            for status, reason in _REASONS.items()
            if (cases := [case for case in self._with(status) if case.rank not in ranks])
        }

    def _refusals(self) -> list[str]:
        """One line for each kind of variation that the kernel refused."""
        groups: dict[object, list[Case]] = {}
        for case in self._with("refused", "raised"):
            groups.setdefault(
                "empty" if case.is_empty else (case.rank, bool(case.values), case.way), []
            ).append(case)
        return [self._listed(cases, "that the kernel refused") for cases in groups.values()]

    def _weaknesses(self, first: Result, judged: Mapping[Case, Result]) -> Iterator[str]:
        ordinary = self.subject.space.ordinary
        others = [result for case, result in judged.items() if case != ordinary and not case.is_empty]
        yield from (cuts := list(self._cuts()))
        if self.outcomes[ordinary].status == "cut short":
            yield "no other case was tried"
            return
        if not (others or cuts):
            yield "no variation was judged: each leaves the op's domain, or has nothing to be compared with"
        elif not (first.weaknesses or cuts or any(result.verified or result.failure for result in others)):
            yield "the variations were compared only with the kernel's own wider run: give a `reference`"
        yield from self._refused()
        yield from self._never_judged()
        for status, advice in _WARNED.items():
            if cases := [case for case in self._with(status) if status != "not made" or not case.is_empty]:
                yield f"it left out {self._listed(cases, _REASONS[status])}; {advice}"
        for phrase in (text for text in _OF_THE_KERNEL if not any(text in own for own in first.weaknesses)):
            # At hard values, an error like TF32's may be that of another formula.
            passed = (
                case for case in self._with("passed") if not (case.values and phrase == ONLY_AS_ACCURATE)
            )
            said = ((case, text) for case in passed for text in judged[case].weaknesses if phrase in text)
            yield from (f"with {self.subject.space.words(case)}, {text}" for case, text in islice(said, 1))

    def _cuts(self) -> Iterator[str]:
        """One example of the cases that ran out of calls, and one of those that saw a mismatch."""
        cut = [case for case, outcome in self.outcomes.items() if outcome.cut]
        unsettled = [case for case in cut if self.outcomes[case].cut.startswith(UNSETTLED)]
        for cases in filter(None, (unsettled, [case for case in cut if case not in unsettled])):
            words = self.subject.space.words(cases[0]) or "the test's own inputs"
            more = f" and in {len(cases) - 1} more case{'s' * (len(cases) > 2)}" * (len(cases) > 1)
            yield f"with {words}{more}, {self.outcomes[cases[0]].cut}"

    def _refused(self) -> Iterator[str]:
        refused = self._with("refused", "raised")
        tried = [*refused, *self._with("passed", "failed")]
        sized = [
            [c for c in cases if c == c.plain and "sizes" in self._varied(c)] for cases in (refused, tried)
        ]
        advice = "if that is meant, list the sizes that it takes in sizes, or name the variation in skip"
        for what, (some, of) in (("cases", (refused, tried)), ("cases of other sizes", sized)):
            if 2 * len(some) > len(of):
                yield f"the kernel refused most {what}, {len(some)} of {len(of)}; {advice}"
                return
        # An exception is a fair answer to a call that no test declares.
        if due := [case for case in self._with("refused") if not case.rank and case.way != "two backwards"]:
            definition = "its float64 forward" if self.subject.is_own_definition else "the reference"
            yield f"the kernel refused {len(due)} of {len(tried)} cases that {definition} takes; {advice}"

    def _never_judged(self) -> Iterator[str]:
        """Values that the test lists were meant to be checked."""
        space, judged = self.subject.space, self._with("passed", "failed")
        listed = [(name, str(size), (name, size)) for name, sizes in space.allowed.items() for size in sizes]
        attrs = [
            (n, space.attr_text(n, i), (n, i))
            for n, values in space.attrs.items()
            for i in range(len(values))
        ]
        for field, items in (("sizes", listed), ("attrs", attrs)):
            for name, text, pair in items:
                is_skipped = self.settings.skips(
                    field, "empty" if pair == (name, 0) and field == "sizes" else ""
                )
                if is_skipped or any(pair in getattr(case, field) for case in judged):
                    continue
                tried = (outcome for case, outcome in self.outcomes.items() if pair in getattr(case, field))
                reason = next(
                    (outcome.detail or outcome.status for outcome in tried), "it is beyond max_cases"
                )
                yield f"no case with {name}={text} was judged ({reason})"
