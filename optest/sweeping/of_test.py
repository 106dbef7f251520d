"""The sweep of an ``OpTest``: one for each implementation of its op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from optest.backends.adapter import tidied
from optest.checks.modes import has_mode, missing
from optest.checks.omissions import with_omissions
from optest.core.dtypes import is_floating
from optest.core.errors import Names
from optest.core.kernel import Kernel, Sample, slot_of
from optest.core.op import OWN_KERNEL
from optest.core.options import GradOptions, Loosening, OutputOptions, require_order
from optest.core.plan import Plan
from optest.core.precision import PrecisionLike
from optest.core.result import CheckName, Result, extended
from optest.core.runner import Runner
from optest.declare import names
from optest.declare.declaration import Declaration
from optest.declare.updated import with_updated_arguments
from optest.ops import is_builtin
from optest.run import checked, verdict
from optest.sweeping.domain import between_guards
from optest.sweeping.resampling import resampled_space
from optest.sweeping.subject import Draft, Settings, Space, Subject, read_attrs
from optest.sweeping.sweeper import sweep_kernel

__unittest = True


@dataclass(frozen=True)
class DeclaredSweep:
    """The fields after the first are ``check_sweep``'s parameters."""

    declare: Callable[[Mapping[str, Any]], Declaration]  # the test's, with some other attrs
    inputs_to_check: Names | None
    output_names: Names | None
    no_grad_set: Names | None
    settings: Settings
    order: int
    implementations: Names | None
    device: str | None
    precision: PrecisionLike | None
    loosening: Loosening
    in_place: bool | Names | None = None

    def run(self, sizes: object = None, attrs: object = None) -> Result:
        with tidied():
            return self._run(sizes, attrs)

    def _run(self, sizes: object, attrs: object) -> Result:
        require_order(self.order, self.settings.plain_modes)
        listed = read_attrs(attrs)
        declared = self.declare({name: values[0] for name, values in listed.items()})
        whole = self._able(declared)
        results: list[Result] = []
        for kernel in whole.kernels:
            # What is wrong is no measure of the others.
            trusts_own = not any(r.failure and r.implementation == OWN_KERNEL for r in results)
            space, draft = resampled_space(partial(self._draft, kernel.name, trusts_own), sizes, listed)
            # A built-in op raises only where its arguments are wrong.
            is_standard = kernel.name != OWN_KERNEL or is_builtin(declared.op)
            is_own_definition = not (whole.reference or (whole.own and trusts_own and is_standard))
            is_named = self.inputs_to_check is not None or self.no_grad_set or self.settings.is_edges
            varied = self._inputs(declared) if is_named else ()
            subject = Subject(Space() if self.settings.is_edges else space, draft, is_own_definition, varied)
            result = sweep_kernel(subject, self.settings)[0]
            if self.settings.is_edges and result.inputs:
                # Edges drop the ordinary case's weaknesses as its data's, but these are the kernel's.
                result = with_omissions(self._gradient_plan(declared, varied, kernel), result, kernel)
                (updating,) = with_updated_arguments(replace(whole, kernels=(kernel,))).kernels
                result = result if result.failure else extended(result, weaknesses=updating.caveats)
            results.append(result)
        return verdict(replace(whole, check=results[0].check), results)

    def _able(self, declared: Declaration) -> Plan:
        """The output check's plan, less the kernels that cannot run."""
        whole = self._output_plan(declared, has_gradient=True)
        for mode in self.settings.modes or ():
            if not any(has_mode(kernel, mode) for kernel in whole.kernels):
                raise missing(mode, "it has no backward") if mode == "reverse" else missing(mode)
        if self.order == 2 and not any(kernel.second_order for kernel in whole.kernels):
            checked(self._gradient_plan(declared, self._inputs(declared)))  # which says why
        if not any(kernel.may_lack_dtype for kernel in whole.kernels):
            return whole
        plans = [whole]
        if (inputs := self._inputs(declared)) and all(kernel.backward for kernel in whole.kernels):
            plans += [self._gradient_plan(declared, inputs)] if self.settings.plain_modes else []
        not_run = dict(item for plan in plans for item in checked(plan)[0].not_run)
        able = tuple(kernel for kernel in whole.kernels if kernel.name not in not_run)
        return replace(whole, kernels=able, not_run=tuple(not_run.items()))

    def _draft(self, implementation: str, trusts_own: bool, attrs: Mapping[str, Any]) -> Draft:
        declared = self.declare(attrs)
        whole = self._output_plan(declared, has_gradient=True)
        kernel = next(kernel for kernel in whole.kernels if kernel.name == implementation)
        own = whole.own if trusts_own else None

        @cache
        def plans() -> Sequence[Plan]:
            inputs = self._inputs(declared)
            if self.inputs_to_check is None and not _gives_floats(kernel, declared.call.sample):
                inputs = ()
            has_gradient = bool(inputs) and any(has_mode(kernel, mode) for mode in self.settings.plain_modes)
            found = [self._gradient_plan(declared, inputs, kernel)] if has_gradient else []
            # A backward rule runs the op's own forward, so its outputs show nothing new.
            if not (kernel.borrows_forward and has_gradient):
                found.insert(0, self._output_plan(declared, has_gradient=has_gradient))
            found = [replace(plan, kernels=(kernel,), own=plan.own and own, not_run=()) for plan in found]
            return [with_updated_arguments(plan) if plan.check == "output" else plan for plan in found]

        return Draft(declared.call.sample, whole.reference or own or kernel, plans, declared.call.attrs)

    def _inputs(self, declared: Declaration) -> tuple[str, ...]:
        if self.inputs_to_check is not None:
            return names.checked_inputs(declared.call, self.inputs_to_check, self.no_grad_set)
        return names.floating_inputs(declared.call, self.no_grad_set)

    def _output_plan(self, declared: Declaration, *, has_gradient: bool) -> Plan:
        call, skipped, wanted = declared.call, list[str](), tuple[str, ...]()
        if self.output_names is not None:
            wanted = names.output_names(call, self.output_names, "output_names")
            every = (
                name for slot in call.op.outputs for name in call.output_names.get(slot.name, (slot.name,))
            )
            skipped = [name for name in every if not any(name in (w, slot_of(w)) for w in wanted)]
        options = OutputOptions(skipped=frozenset(skipped), equal_nan=True)
        if not has_gradient:  # then the test's own outputs may be all that there is to compare with
            options = replace(declared.output_options(None, None, skipped, True), named=wanted)
        options = replace(options, loosening=self.loosening, needs_formula=not has_gradient)
        plan = self._plan(declared, "output", options)
        if self.order == 2:  # a composite rule is then among the implementations
            second = self._gradient_plan(declared, self._inputs(declared))
            plan = replace(plan, kernels=second.kernels, not_run=second.not_run)
        # With a gradient to check, the op's forward is the definition, and its rule is not.
        return replace(plan, forward_rule=None) if has_gradient else plan

    def _gradient_plan(
        self, declared: Declaration, inputs: tuple[str, ...], kernel: Kernel | None = None
    ) -> Plan:
        options = declared.grad_options(
            inputs,
            self.output_names,
            max_relative_error=self.loosening.max_relative_error,
            atol=self.loosening.atol,
            ties=self.settings.ties,
            modes=self.settings.plain_modes,
        )
        is_second = self.order == 2 and (kernel is None or kernel.second_order)
        check: CheckName = "double gradient" if is_second else "gradient"
        return self._plan(declared, check, options)

    def _plan(self, declared: Declaration, check: CheckName, options: OutputOptions | GradOptions) -> Plan:
        where = self.implementations, self.device, self.precision
        return declared.plan(check, options, *where, self.settings.max_calls, self.in_place)


def _gives_floats(kernel: Kernel, sample: Sample) -> bool:
    """A cast has a backward, but none for a result of integers. An exception is left to the checks."""
    with Runner(between_guards(kernel), sample) as runner:
        outs = runner.attempt(sample.inputs)
    return outs is None or any(is_floating(out.dtype) for out in outs.values())
