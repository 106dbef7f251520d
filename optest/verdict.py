"""Runs a check on each form of an op, and gives one verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from optest.checks.comparison import compare_gradients
from optest.checks.edges import Checks, check_edges
from optest.checks.gradient import check_gradient
from optest.checks.options import GradOptions, OutputOptions
from optest.checks.output import check_output
from optest.checks.second_order import check_second_order
from optest.dtypes import FLOAT64
from optest.forms import Forms, refusal
from optest.kernel import Arrays, Kernel, Subject
from optest.report.diagnosis import diagnose
from optest.report.signals import conclude
from optest.report.text import Origin
from optest.results import Result

__unittest = True
__tracebackhide__ = True


def output_verdict(
    subject: Subject,
    forms: Forms,
    options: OutputOptions,
    origin: Origin,
    expected: Arrays,
    reference: Kernel | None,
) -> Result:
    results = list(output_results(subject, forms, options, expected, reference))
    return conclude_forms("output", results, subject, forms, origin)


def output_results(
    subject: Subject, forms: Forms, options: OutputOptions, expected: Arrays, reference: Kernel | None
) -> Iterator[Result]:
    own, label = forms.own, "the op's own kernel"
    if own and not _takes(own, subject):  # then the others have only each other
        own, label = forms.kernels[0], forms.kernels[0].name
    for kernel in forms.kernels:
        references = [reference] if reference else []
        is_own = own is not None and kernel.name == own.name
        if own and not is_own:
            references.append(replace(own, name=label))
        result = check_output(
            subject, kernel, options, expected, references, has_peers=len(forms.kernels) > 1
        )
        if is_own and result.failure:
            own = None  # a wrong kernel is no measure of the others
        yield result


def gradient_verdict(
    subject: Subject,
    kernels: Sequence[Kernel] | Forms,
    options: GradOptions,
    origin: Origin,
    *,
    order: int = 1,
    reference: Kernel | None = None,
) -> Result:
    forms = _differentiable(subject, kernels if isinstance(kernels, Forms) else Forms(tuple(kernels)), order)
    results = list(gradient_results(subject, forms, options, reference))
    for i, kernel in enumerate(forms.kernels):
        # Differencing a backward says little until the backward itself is right.
        if order == 2 and not results[i].failure:
            results[i] = check_second_order(subject, kernel, options, results[i])
    return conclude_forms("gradient" if order == 1 else "double gradient", results, subject, forms, origin)


def gradient_results(
    subject: Subject, forms: Forms, options: GradOptions, reference: Kernel | None
) -> Iterator[Result]:
    own = forms.own
    for kernel in forms.kernels:
        is_own = own is not None and kernel.name == own.name
        if own and not is_own and _takes(own, subject):
            result = check_gradient(subject, kernel, options, own, binding=True)
        else:
            result = check_gradient(subject, kernel, options, reference)
        if own and is_own and result.failure:
            own = replace(own, backward=None)  # a wrong backward is no measure of the others
        yield result


def edges_verdict(
    subject: Subject, forms: Forms, options: GradOptions, origin: Origin, reference: Kernel | None
) -> Result:
    forms = _differentiable(subject, forms, 1)
    own, results = forms.own, []
    for kernel in forms.kernels:
        definitions = [form for form in (forms.own or kernel, reference) if form]
        checks = _checks_of(Forms((kernel,), own), reference)
        results.append(check_edges(subject, kernel, options, checks, definitions))
        if own and kernel.name == own.name and results[-1].failure:
            own = None  # a wrong kernel is no measure of the others
    return conclude_forms("edges", results, subject, forms, origin)


def _checks_of(form: Forms, reference: Kernel | None) -> Checks:
    return Checks(
        lambda subject, options: next(output_results(subject, form, options, {}, reference)),
        lambda subject, options: next(gradient_results(subject, form, options, reference)),
    )


def comparison_verdict(subject: Subject, forms: Forms, options: GradOptions, origin: Origin) -> Result:
    forms = _differentiable(subject, forms, 1)
    results = [compare_gradients(subject, a, b, options) for a, b in combinations(forms.kernels, 2)]
    if not results:
        name = forms.kernels[0].name
        alone = (f"only one implementation ({name}) can run, so nothing was compared",)
        results = [
            Result("comparison", subject.op, subject.dtype.name, name, options.checked, weaknesses=alone)
        ]
    return conclude_forms("comparison", results, subject, forms, origin)


def _takes(kernel: Kernel, subject: Subject) -> bool:
    return not refusal(kernel.dtypes, subject) or FLOAT64 in (kernel.dtypes or ())


def _differentiable(subject: Subject, forms: Forms, order: int) -> Forms:
    """Set aside the forms that have no gradient of this order. It is an error if none has."""
    able = tuple(k for k in forms.kernels if k.backward and (order == 1 or k.second_order))
    if not able and order == 1:
        raise ValueError(
            f"op {subject.op!r} has no backward, so it has no gradient to check; add one with @op.backward"
        )
    if not able:
        raise ValueError(
            f"no form of op {subject.op!r} can be differentiated twice: "
            "that takes a composite rule or a framework's kernel"
        )
    reason = "it has no backward" if order == 1 else "its backward cannot be differentiated"
    unable = tuple((k.name, reason) for k in forms.kernels if k not in able)
    return replace(forms, kernels=able, not_run=forms.not_run + unable)


def conclude_forms(
    check: str, results: list[Result], subject: Subject, forms: Forms, origin: Origin
) -> Result:
    if forms.weaknesses and not results[0].failure:
        results[0] = replace(results[0], weaknesses=forms.weaknesses + results[0].weaknesses)
    results += [
        Result(check, subject.op, subject.dtype.name, name, not_run=why) for name, why in forms.not_run
    ]
    return conclude([diagnose(result) for result in results], subject.inputs, origin)
