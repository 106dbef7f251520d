"""Precision: backward in the test's dtype against a wider backward, which is verified or trusted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from optest.checks.evaluation import Evaluation
from optest.checks.flat import Flat
from optest.checks.judgement import Basis, Judgement
from optest.core.dtypes import Array
from optest.core.precision import precision_of
from optest.core.result import Result
from optest.numerics.linearization import Tolerance
from optest.numerics.sizes import all_finite, finite, norm
from optest.numerics.streams import Stream
from optest.numerics.terms import Term, mixed_slack

# A one-signed cotangent lies between 0.5 and 0.6, so that a 16-bit sum stalls after a few hundred terms.
ONE_SIGNED, ONE_SIGNED_SPREAD = 0.4, 0.2
# It is scaled down, by at most this factor, until the true gradient is below this share of the largest value.
MOST_SCALING, HEADROOM = 2**8, 2 / 3
# One output's cotangent is scaled up if its gradient is this many times smaller, by at most the second.
UNBALANCED, MOST_BALANCE = 4, 2**6


@dataclass(frozen=True)
class PrecisionCheck:
    """``narrow``'s gradients against ``wide``'s. The methods raise ``Failed``."""

    narrow: Flat
    wide: Flat
    tolerance: Tolerance
    stream: Stream
    basis: Basis
    source: str  # what the truth is, for messages
    peer: Flat | None = None  # another kernel, whose gradients are the truth in place of ``wide``'s

    def defined_part(self, cotangent: Array) -> Array:
        return self.narrow.origin.defined_part(self.wide.origin.defined_part(cotangent))

    def check(self, cotangent: Array, actual: Array, truth: Array, result: Result) -> Result:
        """Compare the gradients for ``cotangent``, and then for a second one that shows other faults."""
        result = self.compare(cotangent, actual, truth, result, needs_resolution=True)
        y, balance = self.narrow.y, self._balance(cotangent, truth)
        # A reference that runs in the dtype measures a sum's rounding well enough under any cotangent.
        if self.basis == "reference" and self.wide.runner.kernel.autograd:
            if balance.max() < UNBALANCED:
                return result
            drawn = cotangent
        else:
            drawn = ONE_SIGNED + ONE_SIGNED_SPREAD * self.stream.positive(y.size)
        cotangent = self.defined_part(
            y.rounded(drawn * np.repeat(balance, [p.stop - p.start for p in y.parts]))
        )
        truth = (self.peer or self.wide).origin.vjp(cotangent)
        room = HEADROOM * min(precision_of(dtype).largest for dtype in self.narrow.x.dtypes)
        if room < (peak := float(np.abs(finite(truth)).max())) < room * MOST_SCALING:
            # Rounded again, since in float8 it may have become subnormal.
            cotangent = y.rounded(cotangent * 2.0 ** -np.ceil(np.log2(peak / room)))
            truth = (self.peer or self.wide).origin.vjp(cotangent)
        second = self.compare(cotangent, self.narrow.origin.vjp(cotangent), truth, result)
        # Such a cotangent may cancel a gradient, as it does a softmax's, so the first one's figures stand.
        is_coarser = "coarser arithmetic" in second.allowances
        weaknesses = (second if is_coarser else result).weaknesses
        return replace(second, errors=result.errors, tallies=result.tallies, weaknesses=weaknesses)

    def compare(
        self,
        cotangent: Array,
        actual: Array,
        truth: Array,
        result: Result,
        slack: Sequence[Term] = (),
        *,
        needs_resolution: bool = False,
    ) -> Result:
        narrow, wide, allowances = self.narrow, self.wide, self.tolerance.allowances
        # Zero times an infinite output is NaN, and nobody's fault.
        lost = not (all_finite(narrow.origin.y) or all_finite(actual[np.isfinite(truth)]))
        subject = Evaluation.of_gradient(narrow, cotangent, actual)
        if lost and allowances.use("undefined output"):
            truth = np.where(np.isfinite(actual), truth, np.nan)

        @cache
        def wide_run() -> Evaluation:
            if wide is narrow:
                return subject
            is_truth = self.basis in ("own", "reference")
            return Evaluation.of_gradient(wide, cotangent, truth if is_truth else wide.origin.vjp(cotangent))

        expected, loosened = narrow.x.views(truth), (self.tolerance.relative, self.tolerance.absolute)
        terms = [*slack, mixed_slack(None, expected, *loosened)] if any(loosened) else slack
        return Judgement(
            subject,
            expected,
            wide_run,
            self.basis,
            self.source,
            self.stream,
            allowances,
            terms,
            needs_resolution=needs_resolution,
        ).check(result)

    def _balance(self, cotangent: Array, truth: Array) -> Array:
        """For each output, a power of two that makes its part of the gradient as large as the others'.

        A small auxiliary loss would otherwise hide in the rounding of the main output's gradient.
        """
        x, y, shares = self.narrow.x, self.narrow.y, []
        for part in y.parts if len(y.parts) > 1 else ():
            alone = np.zeros_like(cotangent)
            alone[part] = cotangent[part]
            gradient = finite(self.wide.origin.vjp(alone)) if alone.any() else np.zeros(x.size)
            sizes = ((norm(gradient[p]), norm(finite(truth[p]))) for p in x.parts)
            shares.append(min((own / whole for own, whole in sizes if own and whole), default=1.0))
        ratios = max(shares, default=1) / np.array(shares or [1.0])
        factors: Array = 2.0 ** np.floor(np.log2(np.minimum(ratios, MOST_BALANCE)))
        return factors
