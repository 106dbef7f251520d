"""The sweep of a plain function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import log, prod
from typing import Any

import numpy as np

from optest.backends.detect import signature_of
from optest.core.errors import lacks_gradient, unknown
from optest.core.fatal import describe, is_fatal
from optest.core.op import Op
from optest.core.plan import Plan
from optest.core.result import Result
from optest.core.seeding import seed_for
from optest.declare.generators import seeded_test
from optest.declare.plain_call import PlainCall
from optest.report.text import checksum
from optest.run import verdict
from optest.sweeping.case import Sizes
from optest.sweeping.outcome import Skipped
from optest.sweeping.resampling import resampled_space
from optest.sweeping.subject import (
    Draft,
    Settings,
    Space,
    Subject,
    read_attrs,
    read_sizes,
)
from optest.sweeping.sweeper import sweep_kernel

__unittest = True

# In elements, the least that one array of a list counts as.
ARRAY_COST = 2**11


def sweep_call(call: PlainCall, make: Any, sizes: object, attrs: object, settings: Settings) -> Result:
    """``call`` has everything but the arguments."""
    listed = read_attrs(attrs)
    _require_attrs(call, listed)
    if settings.modes:  # the other modes are cases of their own
        plain = [mode for mode in settings.modes if mode == "reverse"] or settings.modes[:1]
        call = replace(call, modes=plain)
    try:
        return _swept(call, make, sizes, listed, settings)
    except Exception as error:
        if not (call.reference is None and settings.modes is None and lacks_gradient(error)):
            raise
        try:  # as a JAX while_loop has only a forward mode
            return _swept(replace(call, modes=["forward"], order=1), make, sizes, listed, settings)
        except ValueError:
            raise error from None


def _swept(
    call: PlainCall, make: Any, sizes: object, attrs: Mapping[str, list[Any]], settings: Settings
) -> Result:
    draft: Callable[[Sizes, Mapping[str, Any]], Draft]
    if callable(make) and (maker := _Maker.of(call, make, sizes, attrs)).space.sizes:
        space, draft = maker.space, maker.draft
    else:
        args = maker.made({}) if callable(make) else make
        if not (isinstance(args, tuple | list) or hasattr(args, "shape")):
            raise TypeError(f"make must be a function of the sizes, or a tuple of arguments, not {make!r}")
        space, draft = resampled_space(partial(_draft, call, args), sizes, attrs)
    result, plan = sweep_kernel(Subject(space, draft, is_own_definition=call.reference is None), settings)
    return verdict(replace(plan, check="sweep"), [result])


def _draft(call: PlainCall, args: Any, attrs: Mapping[str, Any]) -> Draft:
    call = replace(call, args=args, kwargs={**(call.kwargs or {}), **attrs})
    definition, inputs, held = call.definition()

    @cache
    def plans() -> Sequence[Plan]:
        return [call.plan()]

    return Draft(
        call.sample(inputs, held),
        definition,
        plans,
        {**_defaults(call.reference or call.fn), **call.written.leaves},
        call.scope,
    )


@dataclass(frozen=True)
class _Maker:
    call: PlainCall
    make: Callable[..., Any]
    space: Space

    @classmethod
    def of(
        cls, call: PlainCall, make: Callable[..., Any], sizes: object, attrs: Mapping[str, list[Any]]
    ) -> _Maker:
        signature = signature_of(make)
        parameters = dict(signature.parameters) if signature else {}
        named = {
            name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        ordinary, allowed = read_sizes(
            sizes, {name: p.default for name, p in named.items() if type(p.default) is int}
        )
        if signature and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in ordinary.keys() - named.keys():
                raise ValueError(unknown("size", name, named, "in sizes, which make does not take"))
        for name in (name for name, p in named.items() if p.default is p.empty and name not in ordinary):
            raise TypeError(f"make has no default for {name!r}: give it one, or its ordinary value in sizes")
        maker = cls(call, make, Space(ordinary, allowed, attrs))
        return replace(maker, space=replace(maker.space, elements=maker._growth()))

    def made(self, sizes: Sizes) -> Any:
        try:
            with seeded_test(seed_for("make", self.call.name)):
                args = self.make(**sizes)
        except Exception as error:
            if is_fatal(error):
                raise
            if sizes != self.space.sizes:
                raise Skipped("not made", describe(error)) from error
            given = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise ValueError(f"make({given}) raised {describe(error)}") from error
        if args is None:
            raise TypeError("make returned None, but the kernel's arguments are due")
        return args

    def draft(self, sizes: Sizes, attrs: Mapping[str, Any]) -> Draft:
        return _draft(self.call, self.made(sizes), attrs)

    def _growth(self) -> Callable[[Sizes], float]:
        """Takes each array to grow as a power of each size, so that a case too large is never made."""
        ordinary = self.space.sizes
        counts, before = self._looks(ordinary)
        powers: dict[str, dict[str, float]] = {}
        for name, size in ordinary.items():
            others = [
                n
                for n in self.space.allowed.get(name, (2 * size, size + 1, size // 2, size + 2))
                if n != size
            ]
            looks, errors = {}, []
            for other in others:
                try:
                    looks[other] = self._looks({**ordinary, name: other})
                except Skipped as error:
                    errors.append(error)
                else:
                    if looks[other][1] != before:
                        break
            if others and not looks:
                advice = f"if only one value will do, say sizes={{{name!r}: [{size}]}}"
                raise ValueError(
                    f"make raised {errors[0]} for each other value of {name}; {advice}"
                ) from errors[0].__cause__
            if others and all(after == before for _, after in looks.values()):
                advice = f"use it, or if it is no size, say sizes={{{name!r}: [{size}]}}"
                raise ValueError(
                    f"make ignores the size {name!r}: its arguments are the same for other values; {advice}"
                )
            other, (after, _) = looks.popitem() if looks else (size, (counts, before))
            is_measurable = size and other not in (0, size)
            # A size that is a list's length adds arrays, each of which costs more than its elements.
            lengths = len(after) / max(len(counts), 1)
            if lengths != 1:
                counts = {array: max(count, ARRAY_COST) for array, count in counts.items()}
            powers[name] = {
                array: log(lengths if lengths != 1 else after[array] / count) / log(other / size)
                for array, count in counts.items()
                if is_measurable and count and after and (lengths != 1 or after.get(array))
            }

        def elements(sizes: Sizes) -> float:
            return sum(
                count
                * prod((max(sizes[n], 1) / max(ordinary[n], 1)) ** powers[n].get(array, 0) for n in sizes)
                for array, count in counts.items()
            )

        return elements

    def _looks(self, sizes: Sizes) -> tuple[dict[str, int], str]:
        """Each array's elements, and a text that changes with anything in the arguments."""
        call = replace(
            self.call,
            args=self.made(sizes),
            kwargs={**(self.call.kwargs or {}), **self.space.attr_values(self.space.ordinary)},
        )
        _, inputs, _ = call.definition()
        plain = [
            value
            for value in call.written.leaves.values()
            if isinstance(value, int | float | str | np.number)
        ]
        shapes = [(name, array.shape) for name, array in inputs.items()]
        return {name: array.size for name, array in inputs.items()}, repr((shapes, plain, checksum(inputs)))


def _defaults(function: Any) -> dict[str, object]:
    signature = None if isinstance(function, Op) else signature_of(function)
    return {name: p.default for name, p in signature.parameters.items()} if signature else {}


def _require_attrs(call: PlainCall, attrs: Mapping[str, Any]) -> None:
    for side, function in (("kernel", call.fn), ("reference", call.reference)):
        if isinstance(function, Op):
            taken = (
                None
                if function.parameters.any_attr
                else [*function.parameters.attrs, *function.ignored_attrs]
            )
        else:
            signature = None if function is None else signature_of(function)
            kinds = {name: p.kind for name, p in signature.parameters.items()} if signature else None
            taken = list(kinds) if kinds and inspect.Parameter.VAR_KEYWORD not in kinds.values() else None
        for name in (name for name in attrs if taken is not None and name not in taken):
            raise ValueError(unknown("attr", name, taken or (), f"in attrs, which the {side} does not take"))
    for name in attrs.keys() & (call.kwargs or {}).keys():
        raise ValueError(f"{name!r} is both in attrs and in kwargs")
