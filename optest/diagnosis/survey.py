"""Which elements of a gradient are wrong: all of them measured, or a sample and a search."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from optest.core.dtypes import Array
from optest.diagnosis.cause import attempt
from optest.diagnosis.enclosing import SubsetTest, enclose, left_out
from optest.diagnosis.errors import Errors
from optest.diagnosis.experiment import Experiment
from optest.diagnosis.extent import counted_extent, sampled_extent
from optest.diagnosis.lanes import find_lanes
from optest.diagnosis.measuring import Measurement
from optest.diagnosis.regions import MOST_OF_IT, Region, find_region, guides_for, single
from optest.numerics.linearization import LARGE

# Columns in a sample: a share is then known to about 10%. Large tensors afford fewer.
SAMPLE, FIRST_SAMPLE = 32, 12
# A large tensor is measured whole at once only if that takes no more calls than this.
FEW_CALLS = 16
# Measuring gets 1/PARTS of the calls, or half with its retries at other steps. The hypotheses get the rest.
PARTS = 3
# With fewer of the sample inside the region, more are drawn from it.
FEW_INSIDE = 8


@dataclass(frozen=True)
class Survey:
    experiment: Experiment
    measurement: Measurement
    witness: int | None  # a flat position
    errors: Errors
    region: Region | None
    sample: Array | None = None  # None if every element was measured

    @property
    def extent(self) -> str:
        if self.sample is None:
            return counted_extent(self.errors, self.region, int(self.measurement.kink.sum()))
        text = sampled_extent(self.errors, self.region, self.sample)
        if self.region and left_out(self.measurement).any():
            text += "; elsewhere, elements on kinks could not be judged"
        return text

    @property
    def pointwise(self) -> bool:
        alike = all(shape == self.experiment.x.shape for shape in self.experiment.flat.y.shapes)
        return alike and self.measurement.lanes.elements.shape[1] == 1

    @property
    def partial(self) -> bool:
        """Whether some elements are known to be right."""
        return bool(self.errors.right.any()) or (self.sample is not None and self.region is not None)


def take_survey(experiment: Experiment, witness: int | None) -> Survey:
    lanes = find_lanes(experiment)
    measurement, columns = Measurement(experiment, lanes), np.arange(lanes.elements.shape[1])
    others = columns[columns != measurement.start(witness or 0)]
    budget = experiment.flat.runner.budget
    share = (budget.limit - budget.spent) // PARTS
    inputs = experiment.arguments.inputs
    # Where backward is not linear in dout, dout decides which elements are wrong.
    own = {experiment.name: inputs[experiment.name], **inputs}
    groups = (own, experiment.point.outs) if experiment.linear else ({},)
    guides = [guides_for(experiment.x.shape, arrays) for arrays in groups]

    def survey() -> Survey:
        errors = measurement.errors(witness)
        region = next(filter(None, (find_region(experiment.name, errors, group) for group in guides)), None)
        return Survey(experiment, measurement, witness, errors, region)

    # A large tensor may have one wrong element, which two calls can show.
    cheap = others.size * measurement.calls <= (share if experiment.x.size < LARGE else FEW_CALLS)
    if not cheap and witness is not None and (alone := _alone(survey())):
        return alone
    if others.size * measurement.calls <= share:
        measurement.add(others.tolist(), share * PARTS // 2)
        return survey()

    sample = np.zeros(experiment.x.shape, bool)

    def draw(among: Array, calls: int) -> Survey:
        drawn = experiment.stream.choose(among, min(SAMPLE, calls // measurement.calls))
        measurement.add(drawn.tolist(), calls)
        sample.reshape(-1)[lanes.elements[:, drawn]] = True
        return replace(survey(), sample=sample)

    found = draw(others, min(share, FIRST_SAMPLE * measurement.calls))
    if found.errors.right.any():  # a mix of right and wrong needs a closer look than all wrong does
        unseen = others[~sample.reshape(-1)[lanes.elements[0, others]]]
        found = draw(unseen, share - FIRST_SAMPLE * measurement.calls)
    errors = found.errors
    if not errors.count or not errors.right.any():
        return replace(found, region=None)
    region = attempt(enclose, SubsetTest(measurement), errors, found.region)
    if region is None or (region.mask.mean() > MOST_OF_IT and region is not found.region):
        return replace(found, region=None)
    if (region.mask & sample).sum() < FEW_INSIDE:
        unseen = (region.mask & ~errors.judged).reshape(-1)[lanes.elements].any(0)
        found = attempt(draw, columns[unseen], share // PARTS) or found
    return replace(found, region=region)


def _alone(survey: Survey) -> Survey | None:
    wrong = survey.errors.wrong
    if survey.errors.count > 1 or not SubsetTest(survey.measurement).clean(~wrong, survey.errors):
        return None
    return replace(survey, region=single(survey.experiment.name, wrong), sample=np.zeros_like(wrong))
