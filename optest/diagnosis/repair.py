"""Tests a hypothesis about a gradient: the kernel, repaired accordingly, must pass a fresh gradient check."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from optest.checks.gradient import check_gradient
from optest.core.dtypes import Array
from optest.core.kernel import Arrays, Kernel
from optest.core.options import GradOptions
from optest.core.result import Result
from optest.diagnosis.cause import Cause, attempt
from optest.diagnosis.experiment import Arguments, Experiment
from optest.diagnosis.survey import Survey

Repair = Callable[[Arguments], Array]

# A check that would let an error of this size pass confirms nothing.
UNRESOLVED = 0.1
# The share of elements whose differences may be off by chance before a candidate is worth a check.
OUTLIERS = 1e-3


@dataclass(frozen=True)
class Trial:
    """A changed kernel. What is not given stays as it is."""

    repair: Repair | None = None
    # Outputs of its own, made from forward's. Their cotangents are added to those that ``repair`` gets.
    observe: Callable[[Arrays], Arrays] | None = None
    # An orthogonal projection: the input may only move within its range.
    confine: Callable[[Array], Array] | None = None
    inputs: Arrays | None = None
    name: str | None = None  # the input whose gradient ``repair`` gives


def first_repair(survey: Survey, candidates: Iterable[tuple[Cause, Repair]]) -> Cause | None:
    return next((cause for cause, repair in candidates if attempt(repairs, survey, repair)), None)


def repairs(survey: Survey, repair: Repair) -> bool:
    """First against the elements already measured, which is cheap, and then in full."""
    gradient = np.atleast_1d(repair(survey.experiment.arguments))
    return fits(survey, gradient - survey.errors.expected) and passes(survey.experiment, Trial(repair))


def fits(survey: Survey, residual: Array) -> bool:
    return survey.errors.explained(residual, OUTLIERS)


def passes(experiment: Experiment, trial: Trial) -> bool:
    return conclusive(check(experiment, trial))


def conclusive(result: Result) -> bool:
    resolution = np.inf if result.uniform_resolution is None else result.uniform_resolution
    return not result.failure and not result.unverified and resolution <= UNRESOLVED


def check(experiment: Experiment, trial: Trial) -> Result:
    runner, tolerance, name = experiment.flat.runner, experiment.at.tolerance, trial.name or experiment.name
    start = trial.inputs or experiment.arguments.inputs
    repair = trial.repair or experiment.backward

    def confined(inputs: Arrays) -> Arrays:
        if trial.confine is None:
            return inputs
        step = np.where(np.isfinite(start[name]), inputs[name] - start[name], 0)
        return {**inputs, name: np.asarray(start[name] + trial.confine(step), start[name].dtype)}

    def forward(inputs: Arrays) -> Arrays:
        outs = experiment.flat.runner.outputs(confined(inputs))
        return {**outs, **trial.observe(outs)} if trial.observe else outs

    def backward(douts: Arrays, outs: Arrays, inputs: Arrays) -> dict[str, Array | None]:
        own = {key: outs[key] for key in experiment.point.outs}
        gradient = repair(Arguments(douts, own, confined(inputs)))
        gradient = trial.confine(gradient) if trial.confine else gradient
        return {name: np.asarray(gradient, inputs[name].dtype).reshape(inputs[name].shape)}

    # The inputs are already as wide as the kernel takes them, and its contract has been checked.
    kernel = Kernel(runner.kernel.name, forward, backward, dtypes=(), contiguous=True, in_place=True)
    outputs = tuple(trial.observe(experiment.point.outs)) if trial.observe else experiment.flat.y.names
    options = GradOptions(
        (name,), outputs, tolerance.relative or None, tolerance.absolute or None, may_vanish=True
    )
    sample = replace(runner.sample, inputs=start, seed=experiment.stream.salt())
    return check_gradient(sample, kernel, options)
