"""A test's ``python_api``: a framework's public function as one more implementation of the op."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from optest.backends.adapter import Named, Tensors, adapter_for
from optest.backends.bridge import Bridge
from optest.backends.detect import framework_of, is_native, signature_of
from optest.backends.implementations import as_given, lacks_device
from optest.backends.modules import trained_parameters
from optest.compat.api_op import ApiOp
from optest.compat.arguments import Binding, MismatchError
from optest.compat.binding import Binder
from optest.compat.float32_attrs import without_attr_rounding
from optest.compat.paddle_ops import Order, order_of
from optest.compat.returns import Returns
from optest.compat.sequences import set_lods
from optest.compat.spellings import implied_by_name
from optest.core.call import Call
from optest.core.errors import unknown
from optest.core.fatal import tolerated
from optest.core.kernel import Kernel
from optest.core.op import FRAMEWORKS, REQUIRED, Framework, Function
from optest.core.spelling import nearest
from optest.ops import is_builtin

__unittest = True

# What a compiled function with no signature is taken to accept: the inputs, and no attr.
_INPUTS_ONLY = inspect.Signature([inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)])
_RAN_THOUGH_OFF = "the test turns python_api off, perhaps since it is not quite the op"


@dataclass(frozen=True)
class PythonApi:
    """What a test declares of its function."""

    function: Function
    stated_framework: Framework | None
    out_sig: Sequence[str] | None
    attrs: Mapping[str, Any]  # those that the test sets, hints included
    lods: Mapping[str, Any]
    is_off: bool

    def unavailable(self, device: str) -> str | None:
        return None if device == "cpu" else lacks_device(self._framework, device)

    def kernel(self, call: Call, name: str, device: str) -> Kernel:
        """The function, called eagerly with the inputs and attrs of ``call``. It may omit some outputs."""
        api, framework, order = self.function, self._framework, self._order(call)
        returns = Returns.of(call, self.out_sig, order)
        compared = returns.names if self.out_sig else returns.names[:1]
        binding = _binding(call, api, framework, self.attrs, order, compared)
        in_place = _name(api).endswith("_") or call.overwritable(call.op.in_place)
        caveats, remarks = tuple(_left_out(call, binding, order)), tuple(_own_defaults(call, binding))
        remarks += (_RAN_THOUGH_OFF,) * self.is_off

        def function_with(changes: dict[str, float]) -> Named:
            bound = replace(binding, values=binding.values | changes)

            def function(tensors: Tensors) -> Tensors:
                set_lods(tensors, self.lods)
                return returns.named(bound.apply(api, call.arguments(tensors)), tensors)

            return function

        def kernel_of(function: Named) -> Kernel:
            if framework == "numpy":
                kernel = as_given(call, Kernel(name, function, None, in_place=in_place))
            else:
                bridge = replace(Bridge.of_call(call, framework, function, device), private=returns.state)
                parameters = trained_parameters(api, bridge.adapter)
                kernel = bridge.kernel(name, in_place=in_place, hidden_parameters=parameters)
            return replace(kernel, may_lack_dtype=True, caveats=caveats, remarks=remarks)

        corrected = partial(
            without_attr_rounding, call.sample, binding.with_defaults, function_with, kernel_of
        )
        return replace(kernel_of(function_with({})), corrected=corrected)

    @cached_property
    def _framework(self) -> Framework:
        return framework_for(self.function, self.stated_framework)

    def _order(self, call: Call) -> Order | None:
        op = call.op
        is_paddles = op.is_paddles if isinstance(op, ApiOp) else is_builtin(op)
        if self._framework != "paddle" or not is_paddles:
            return None
        present = [slot.name for slot, names in zip(op.inputs, call.layout, strict=True) if names]
        return order_of(op.name, present, {n: v for n, v in call.attrs.items() if n in self.attrs})


def framework_for(api: Any, declared: Framework | None) -> Framework:
    if declared is not None and declared not in FRAMEWORKS:
        raise ValueError(unknown("python_api_framework", declared, FRAMEWORKS))
    framework = declared or framework_of(api)
    if framework is None:
        raise ValueError(
            f"cannot tell which framework python_api {_name(api)} is for; "
            f"set python_api_framework to one of {', '.join(map(repr, FRAMEWORKS))}"
        )
    return framework


def _binding(
    call: Call,
    api: Any,
    framework: Framework,
    given: Mapping[str, Any],
    order: Order | None,
    outputs: Sequence[str],
) -> Binding:
    """The call of the overload that takes most attrs, among those that lose none that matters."""
    target = api.func if isinstance(api, partial) else api
    own = is_native(target)
    implied = implied_by_name(getattr(target, "__name__", ""))
    matters = partial(_matters, call, outputs=outputs)
    bindings, reasons = [], []
    for signature in _signatures(api, framework):
        try:
            bindings.append(Binder(call, signature, framework, own, given, order).bind(matters))
        except MismatchError as error:
            reasons.append(str(error))
    for binding in sorted(bindings, key=lambda binding: len(binding.unmapped)):
        unmapped = {n: v for n, v in binding.unmapped.items() if n not in implied or implied[n] != v}
        lost = [name for name, value in unmapped.items() if matters(name, value)]
        if not lost:
            return binding
        reason = f"has no parameter for the attr {lost[0]}={unmapped[lost[0]]!r}"
        if call.op.has_kernel:
            reason += ", which changes the result"
        elif meant := nearest(lost[0], [p.name for p in binding.parameters]):
            reason += f" (did you mean {meant!r}?)"
        reasons.insert(0, reason)
    raise ValueError(
        f"python_api {_name(api)} {reasons[0]}; wrap it in a function that takes the inputs of op "
        f"{call.op.name!r} and its attrs by name ({', '.join(call.attrs) or 'it has none'})"
    )


def _signatures(api: Any, framework: Framework) -> list[inspect.Signature]:
    signature = signature_of(api) or _INPUTS_ONLY
    if framework != "numpy" and all(
        p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()
    ):
        target, preset = (api.func, api.keywords) if isinstance(api, partial) else (api, {})
        overloads = adapter_for(framework).signatures(target) if is_native(target) else []
        if overloads := [_preset(s, preset) for s in overloads if preset.keys() <= s.parameters.keys()]:
            return overloads
    return [signature]


def _preset(signature: inspect.Signature, keywords: dict[str, Any]) -> inspect.Signature:
    """The signature that ``functools.partial`` leaves."""
    parameters = [
        p.replace(default=keywords.get(name, p.default)) for name, p in signature.parameters.items()
    ]
    return inspect.Signature(parameters, __validate_parameters__=False)


def _matters(call: Call, attr: str, value: Any, outputs: Sequence[str]) -> bool:
    """Ask the op's own kernel whether the attr changes any of ``outputs``."""
    if isinstance(call.op, ApiOp):  # with no kernel to ask, only Paddle knows that the name is no slip
        return not call.op.is_paddles
    default = call.op.parameters.attrs.get(attr, REQUIRED)
    if default is REQUIRED:
        return True
    if _is_default(call, attr, value):
        return False

    def run(attrs: dict[str, Any]) -> Tensors:
        inputs = {name: array.copy() for name, array in call.sample.inputs.items()}
        with np.errstate(all="ignore"):
            named = call.named_outputs(call.op.forward(*call.arguments(inputs), **attrs))
        members = [name for output in outputs for name in call.members(output, named)]
        return {name: (np.shape(named[name]), np.asarray(named[name]).tobytes()) for name in members}

    declared = run(call.attrs)
    with tolerated():
        return declared != run(call.attrs | {attr: default})
    return True  # the inputs do not even fit without the attr


def _left_out(call: Call, binding: Binding, order: Order | None) -> Iterator[str]:
    """Where no NumPy kernel can tell whether they matter: the attrs that only Paddle's kernel takes."""
    taken = order.attrs if order and not call.op.has_kernel else ()
    for name, value in binding.unmapped.items():
        # infer_flags only helps a static graph to infer shapes.
        if name in taken and name != "infer_flags" and not _is_default(call, name, value):
            yield f"python_api has no parameter for the attr {name}={value!r}, and ran without it"


def _own_defaults(call: Call, binding: Binding) -> Iterator[str]:
    for parameter, attr in binding.kept.items():
        if not _is_default(call, attr, value := binding.with_defaults[parameter]):
            yield (
                f"python_api keeps its default {parameter}={value!r}, where the op's is "
                f"{attr}={call.attrs[attr]!r}; set the attr to pass it"
            )


def _is_default(call: Call, attr: str, value: Any) -> bool:
    default = call.op.parameters.attrs[attr]
    if isinstance(value, float) and not call.op.has_kernel:  # Paddle's defaults are rounded
        return default in (value, float(np.float32(value)))
    return np.array_equal(np.array(value, dtype=object), np.array(default, dtype=object))


def _name(api: Any) -> str:
    return str(getattr(api, "__name__", None) or api)
