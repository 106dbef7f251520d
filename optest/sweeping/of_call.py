"""The sweep of a plain function."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from inspect import Parameter
from typing import Any

from optest.backends.detect import signature_of
from optest.core.errors import ModeMissing, lacks_gradient, unknown
from optest.core.fatal import describe
from optest.core.op import Op
from optest.core.result import Result, extended
from optest.declare.plain_call import PlainCall
from optest.run import verdict
from optest.sweeping.maker import Maker
from optest.sweeping.resampling import resampled_space
from optest.sweeping.subject import Draft, Settings, Space, Subject, read_attrs
from optest.sweeping.sweeper import sweep_kernel

__unittest = True


def sweep_call(call: PlainCall, make: Any, sizes: object, attrs: object, settings: Settings) -> Result:
    """``call`` has everything but the arguments."""
    listed = read_attrs(attrs)
    _require_attrs(call, listed)
    try:
        result, plan = sweep_kernel(_subject(call, make, sizes, listed), settings)
    except Exception as error:
        if not (call.reference is None and call.modes is None and call.order == 1 and lacks_gradient(error)):
            raise
        try:  # as a JAX while_loop has only a forward mode
            result, plan = sweep_kernel(
                _subject(replace(call, modes=["forward"]), make, sizes, listed), settings
            )
        except ModeMissing:
            raise error from None
        result = extended(result, left_out=[f"reverse mode, which the kernel lacks ({describe(error)})"])
    return verdict(replace(plan, check="sweep"), [result])


def _subject(call: PlainCall, make: Any, sizes: object, attrs: Mapping[str, list[Any]]) -> Subject:
    is_own = call.reference is None
    if callable(make):
        maker = Maker.of(_with_attrs(call, {name: values[0] for name, values in attrs.items()}), make, sizes)
        if maker.ordinary:
            space = Space(maker.ordinary, maker.allowed, attrs, maker.growth())
            return Subject(space, lambda sizes, values: _draft(call, maker.arguments(sizes), values), is_own)
        make = maker.arguments({})
    if not (isinstance(make, tuple | list) or hasattr(make, "shape")):
        raise TypeError(f"make must be a function of the sizes, or a tuple of arguments, not {make!r}")
    return Subject(*resampled_space(partial(_draft, call, make), sizes, attrs), is_own)


def _with_attrs(call: PlainCall, attrs: Mapping[str, Any]) -> PlainCall:
    return replace(call, kwargs={**(call.kwargs or {}), **attrs})


def _draft(call: PlainCall, args: Any, attrs: Mapping[str, Any]) -> Draft:
    call = replace(_with_attrs(call, attrs), args=args)
    if call.modes:  # the plain cases have the first, and the others are cases of their own
        call.require_modes(call.modes)
        call = replace(call, modes=call.modes[:1])
    definition, inputs, held = call.definition()
    defaults = {name: p.default for name, p in _parameters(call.reference or call.fn).items()}
    plans = cache(lambda: [call.plan()])
    return Draft(call.sample(inputs, held), definition, plans, defaults | call.written.leaves, call.scope)


def _parameters(function: Any) -> Mapping[str, Parameter]:
    """Empty if they are not known."""
    signature = signature_of(function.forward if isinstance(function, Op) else function)
    return signature.parameters if signature else {}


def _require_attrs(call: PlainCall, attrs: Mapping[str, Any]) -> None:
    for side, function in (("kernel", call.fn), ("reference", call.reference)):
        parameters = _parameters(function)
        if parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            taken = [*parameters, *(function.ignored_attrs if isinstance(function, Op) else ())]
            for name in (name for name in attrs if name not in taken):
                raise ValueError(unknown("attr", name, taken, f"in attrs, which the {side} does not take"))
    for name in sorted(attrs.keys() & (call.kwargs or {}).keys()):
        raise ValueError(f"{name!r} is both in attrs and in kwargs")
