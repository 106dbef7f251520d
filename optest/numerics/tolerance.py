"""What counts as an error in a gradient's formula."""

from __future__ import annotations

from dataclasses import dataclass

from optest.numerics.function import EPS32, EPS64

# Each applies to an element plus a typical element, so it is about a sixth of what must show:
# 1e-6 in float64, and 5e-6 elsewhere, where kernels use approximations good to float32.
FLOAT64_ERROR, OTHER_ERROR = 1.5e-7, 1.5e-6


@dataclass(frozen=True)
class Tolerance:
    eps: float  # of the test's dtype
    relative: float = 0.0  # the user's, which only loosen
    absolute: float = 0.0

    @property
    def formula(self) -> float:
        return FLOAT64_ERROR if self.eps <= EPS64 else OTHER_ERROR

    @property
    def tail(self) -> float:
        """An approximation may be off by this share of an element, if that is tiny beside a typical one."""
        return 0.01 if self.eps <= EPS64 else 0.15

    @property
    def floor(self) -> float:
        """The least relative bar: far below ``formula``, as a random projection can hide most of an error."""
        return self.formula / 640

    @property
    def target(self) -> float:
        """Probing stops at this resolution."""
        return self.formula / 5

    @property
    def noise_ceiling(self) -> float:
        """The most relative noise that can be rounding: a few bfloat16 roundings."""
        return 2.0**-5 if self.eps > EPS32 else 2.0**-6
