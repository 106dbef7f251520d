"""Dropout, with a generator of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.core.dtypes import FLOATS, Array
from optest.core.op import define_op
from optest.ops._arguments import one_of, require, scalar, whole
from optest.ops._precision import widened, widened_grad

_DOWNGRADE, _UPSCALE = "downgrade_in_infer", "upscale_in_train"


@define_op(
    "dropout", ["X", "Seed?"], ["Out", "Mask"], dtypes=FLOATS, exact=["Seed"], ignored_attrs=["fix_seed"]
)
@widened
def dropout(
    x: Array,
    seed_tensor: Array | None = None,
    *,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    dropout_implementation: str = _DOWNGRADE,
    seed: int = 0,
) -> Any:
    """Zero each element with probability `dropout_prob`. The seed and the shape fix the uint8 `Mask`."""
    factor = _factor(dropout_prob, is_test, dropout_implementation)
    entropy = whole(scalar("Seed", seed_tensor, seed), "seed").astype(np.uint64)
    keep = np.asarray(np.random.default_rng(int(entropy)).random(x.shape) >= dropout_prob) | bool(is_test)
    return np.where(keep, x * factor, 0), keep.astype(np.uint8)


@dropout.backward
@widened_grad
def dropout_grad(
    dout: tuple[Array, Array],
    out: tuple[Array, Array],
    x: Array,
    seed_tensor: Any,
    *,
    dropout_prob: float,
    is_test: bool,
    dropout_implementation: str,
) -> Any:
    return np.where(out[1], dout[0] * _factor(dropout_prob, is_test, dropout_implementation), 0), None


def _factor(probability: float, is_test: bool, implementation: str) -> float:
    """What the kept elements are multiplied by."""
    require(0 <= probability <= 1, f"dropout_prob must be within [0, 1], but is {probability}")
    if one_of(implementation, (_DOWNGRADE, _UPSCALE), "dropout_implementation") == _DOWNGRADE:
        return 1 - probability if is_test else 1
    return 1 if is_test or probability == 1 else 1 / (1 - probability)
