"""Which of JAX's modes a call is made in: the user's own, unless its arrays need 64 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import jax
import jax.experimental
import numpy as np
from jax._src import dtypes as jax_dtypes

from optest.backends.adapter import Notes
from optest.core.dtypes import COMPLEX128, FLOAT64, Array, doubled, is_floating
from optest.core.fatal import tolerated
from optest.core.kernel import Arrays, Forward
from optest.core.precision import FP32, narrowest
from optest.numerics.sizes import finite

__unittest = True

_EXPLICIT, _CONVERT = "jax_explicit_x64_dtypes", "canonicalize_value"
# A wide run may have drawn other random numbers if its relative distance from the user's run is above both
# _ROUNDINGS eps of the dtype and _APART.
_ROUNDINGS, _APART = 4, 100 * FP32.eps
# It has, if it comes this many times nearer in the mode that keeps the user's numbers.
_NEARER = 4

_enable_x64 = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64


@contextmanager
def x64() -> Iterator[None]:
    """JAX remembers what a NumPy array was converted to by its identity, whichever mode that was in.

    So in this mode it is shown views: otherwise calls in the other mode get the wrong dtype, and crash.
    """
    convert = getattr(jax_dtypes, _CONVERT, None)
    with ExitStack() as stack:
        if convert and not jax.config.jax_enable_x64:
            stack.callback(setattr, jax_dtypes, _CONVERT, convert)
            setattr(jax_dtypes, _CONVERT, lambda x: convert(x.view() if type(x) is np.ndarray else x))
        stack.enter_context(_enable_x64(True))
        yield


def in_mode(run: Callable[[], Arrays], inputs: Arrays, notes: Notes, forward: Forward, own: Arrays) -> Arrays:
    """``own`` are the user's arrays, and ``forward`` is called on them to choose a mode for wide calls."""
    if jax.config.jax_enable_x64 or not needs_x64(inputs):
        return run()
    if notes.mode is None:
        notes.mode = x64
        with tolerated(), np.errstate(all="ignore"):
            if own and hasattr(jax.config, _EXPLICIT) and not needs_x64(own):
                _choose(notes, forward, own)
    with notes.mode():
        return run()


def needs_x64(arrays: Arrays) -> bool:
    """Beside narrow floats, 64-bit integers are NumPy's default and no choice, so long as they fit."""
    has_floats = any(is_floating(array.dtype) for array in arrays.values())
    return any(
        array.dtype in (FLOAT64, COMPLEX128) or (_is_long(array) and not (has_floats and _fits(array)))
        for array in arrays.values()
    )


def _choose(notes: Notes, forward: Forward, own: Arrays) -> None:
    """x64 changes the dtype that random numbers are drawn in, and so the numbers.

    A wide call then has 64-bit arrays in the user's mode, which leaves the function's constants narrow.
    """
    wide = {name: doubled(array) if is_floating(array.dtype) else array for name, array in own.items()}
    users = forward(own)
    with x64():
        distance = _distance(users, forward(wide))
    if distance <= max(_APART, _ROUNDINGS * narrowest(own, users).eps):
        return
    with _explicit():
        if _NEARER * _distance(users, forward(wide)) < distance:
            notes.mode = _explicit


@contextmanager
def _explicit() -> Iterator[None]:
    before = getattr(jax.config, _EXPLICIT)
    jax.config.update(_EXPLICIT, "allow")
    try:
        yield
    finally:
        jax.config.update(_EXPLICIT, before)


def _distance(ours: Arrays, theirs: Arrays) -> float:
    """The largest difference, as a share of its output's largest element."""

    def peak(values: Array) -> float:
        return float(np.abs(finite(np.asarray(values))).max(initial=0))

    pairs = [(doubled(out), doubled(theirs[name])) for name, out in ours.items()]
    return max((peak(a - b) / (max(peak(a), peak(b)) or 1) for a, b in pairs), default=0)


def _is_long(array: Array) -> bool:
    return array.dtype.kind in "iu" and array.itemsize == 8


def _fits(array: Array) -> bool:
    return bool((array.astype(f"{array.dtype.kind}4") == array).all())
