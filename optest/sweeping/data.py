"""The data of a case. The definition sees it first: a raw kernel may crash on shapes that do not fit."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache

from optest.core.fatal import describe, is_fatal
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.runner import raised_by
from optest.report.text import checksum
from optest.sweeping.case import Case
from optest.sweeping.domain import Domain, between_guards, defined_outputs
from optest.sweeping.outcome import Skipped
from optest.sweeping.ranks import keeps_its_meaning, reranked
from optest.sweeping.subject import Draft, Subject
from optest.sweeping.variations import BY_NAME, varied
from optest.sweeping.ways import checked_inputs

__unittest = True

# Outputs may have this many times the elements that the inputs may.
LARGER_OUTPUTS = 4
# The value cases share one draft, and each of the others is needed once or twice.
KEPT_DRAFTS = 3


class CaseData:
    """The methods raise ``Skipped``."""

    def __init__(self, subject: Subject, max_elements: int) -> None:
        self.subject, self.max_elements = subject, max_elements
        self.draft = lru_cache(KEPT_DRAFTS)(self._draft)
        self._defined = lru_cache(KEPT_DRAFTS)(self._outputs)
        self._seen: dict[tuple[Case, str], Case] = {}

    @cached_property
    def ordinary(self) -> Draft:
        space = self.subject.space
        return self.subject.draft(space.sizes, space.attr_values(space.ordinary))

    def sample(self, case: Case) -> tuple[Sample, bool]:
        """It also tells whether some hard values had to be put back."""
        draft = self.draft(case.plain)
        if not set(case.inputs) <= draft.sample.inputs.keys():  # a size may be a list's length
            raise Skipped("the same")
        try:
            if not self._domain.holds(self._defined(case.plain)):
                raise Skipped("outside")
            if case.values:
                return self._with_values(case, draft)
            return self._at_rank(case, draft) if case.rank else draft.sample, False
        except Exception as error:
            if is_fatal(error) or not raised_by(error).kernel:
                raise
            is_refusal = self.subject.is_own_definition and not case.variation
            raise Skipped("raised" if is_refusal else "outside", describe(error)) from None

    def _at_rank(self, case: Case, draft: Draft) -> Sample:
        sample = _with(draft.sample, reranked(draft.sample, case.rank, case.inputs))
        outs = defined_outputs(self._definition(draft), sample, self._domain.checked, is_new=True)
        if not (self._domain.holds(outs) and keeps_its_meaning(case.rank, self._defined(case.plain), outs)):
            raise Skipped("other meaning")
        return sample

    def _with_values(self, case: Case, draft: Draft) -> tuple[Sample, bool]:
        wanted = varied(BY_NAME[case.values], draft.sample, case.inputs, draft.attrs)
        changes = self._domain.inside(
            self._definition(draft), draft.sample, self._defined(case.plain), wanted
        )
        if changes is None:
            raise Skipped("outside")
        sample, was_confined = _with(draft.sample, changes), changes is not wanted
        key = replace(case, values="", inputs=()), checksum(sample.inputs)
        if key[1] == checksum(draft.sample.inputs) or self._seen.setdefault(key, case) != case:
            raise Skipped("outside" if was_confined else "the same")
        return sample, was_confined

    def _draft(self, case: Case) -> Draft:
        space = self.subject.space
        if case == space.ordinary:
            return self.ordinary
        return self.subject.draft(dict(case.sizes), space.attr_values(case))

    def _definition(self, draft: Draft) -> Kernel:
        return between_guards(draft.definition) if self.subject.is_own_definition else draft.definition

    def _outputs(self, case: Case) -> Arrays:
        draft, space = self.draft(case), self.subject.space
        outs = defined_outputs(self._definition(draft), draft.sample, self._domain.checked, is_new=True)
        is_enlarged = space.is_enlarged(case, space.ordinary)
        if is_enlarged and sum(out.size for out in outs.values()) > LARGER_OUTPUTS * self.max_elements:
            raise Skipped("too large")
        return outs

    @cached_property
    def _domain(self) -> Domain:
        draft, plans = self.ordinary, self.ordinary.plans()
        with draft.scope():
            return Domain.of(
                self._definition(draft), plans[0].kernels[0], draft.sample, checked_inputs(plans)
            )


def _with(sample: Sample, changes: Arrays) -> Sample:
    return replace(sample, inputs=sample.inputs | changes, originals={})
