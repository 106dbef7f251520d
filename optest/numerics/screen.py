"""The quick part of the formula check: a few probes of all inputs at once. Most checks end here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from optest.dtypes import Array
from optest.numerics.probe import Probe, compare, single_step, weighted
from optest.numerics.sampling import sample, typical
from optest.numerics.site import Site
from optest.numerics.stencil import CENTRAL, changes, is_curved

# Near the cube root of float64's eps, where rounding and curvature make equal bars.
STEP = 2.0**-17
# While probes are blunt the step changes by these factors: up for long sums, down for quick bends.
RESCALINGS = (2.0**6, 2.0**3)
# How far the points beside a kink are.
BESIDE = 2.0**-15
# One element off by 1% must show even if it has a third of the usual share of the signal.
ELEMENT_TARGET = 3e-3
# Where a few elements carry that signal, one more probe is made unless this shows in a median element.
SMALL_TARGET = 5e-4
# Cotangents are about 0.7 times these: never 1, and one is large enough to expose clipping.
GAINS = (3.0, 40.0)


@dataclass
class Screen:
    """What the probes so far have shown."""

    site: Site
    sharp: Array = field(init=False)
    resolution: list[float] = field(init=False)
    per_element: list[float] = field(init=False)
    suspect: Probe | None = None
    suspect_site: Site | None = None
    mostly_sharp: bool = False
    hides_small: bool = False  # whether the latest probe could miss 1% in one of the smaller elements
    curved: Callable[[], bool] = bool  # whether curvature limits the latest probe

    def __post_init__(self) -> None:
        self.sharp = np.zeros(self.site.point.y.size, bool)
        self.resolution = [np.inf] * len(self.site.function.inputs)
        self.per_element = list(self.resolution)

    def blunt(self) -> list[int]:
        """The inputs in which an error could still hide."""
        target = self.site.tolerance.target
        pairs = enumerate(zip(self.resolution, self.per_element, strict=True))
        return [k for k, (whole, single) in pairs if whole > target or single > ELEMENT_TARGET]

    @property
    def fits(self) -> bool:
        """Whether backward agreed with most outputs, at steps too small to cross a rounding."""
        return self.mostly_sharp and not self.suspect

    @property
    def clean(self) -> bool:
        return self.suspect is None and bool(self.sharp.all()) and not self.blunt()

    def probe(self, site: Site, direction: Array, factors: Array, gain: float, aligned: bool = False) -> None:
        function = site.function
        table = changes(function, site.point, direction, CENTRAL)
        self.curved = partial(is_curved, sample(table).copy(), CENTRAL)
        change, bar, sharp = single_step(
            function, site.point, table, site.tolerance.floor, typical(direction)
        )
        self.sharp |= sharp
        probe = weighted(function, site.point, direction, change, bar, factors, gain)
        self._take(probe)
        terms = (sample(probe.gradient[part]) * sample(direction[part]) for part in function.inputs)
        self.hides_small = aligned and any(0 < SMALL_TARGET * typical(some) < probe.limit for some in terms)
        if aligned and self.suspect is None:
            self._take(compare(direction, change, bar, site.w, site.gradient, coherent=1.0))
        self.suspect_site = site if self.suspect else None
        self.mostly_sharp = 2 * int(np.count_nonzero(self.sharp)) > self.sharp.size

    def _take(self, probe: Probe) -> None:
        if not probe.suspicion <= 1:
            self.suspect = probe
            return
        for k, part in enumerate(self.site.function.inputs):
            resolution = probe.resolution(part)
            self.resolution[k] = min(self.resolution[k], resolution)
            if not probe.aligned:
                self.per_element[k] = min(self.per_element[k], resolution * (part.stop - part.start) ** 0.5)


def screen(site: Site, first_step: float | None = None) -> Screen:
    """Probe at the test's own point."""
    found, count = Screen(site), site.point.y.size
    # Against the ordinary cotangent's signs, so that every output meets both.
    found.probe(site, site.relative(STEP), site.w, -GAINS[0])
    if first_step is not None and not found.suspect:
        # The user's step may be past a bend, so it can vouch for the gradient but not accuse it.
        trial = Screen(site)
        trial.probe(site, site.uniform(first_step / max(site.scales)), site.w, GAINS[0])
        if not trial.suspect:
            found.resolution = list(map(min, found.resolution, trial.resolution))
    step = STEP
    for factor in (*RESCALINGS, 1.0):
        if found.suspect:
            break
        # Following the gradient's signs shows an error of scale; random signs let one element stand out.
        aligned = step == STEP or max(found.resolution) > site.tolerance.target
        found.probe(site, site.uniform(step, aligned=aligned), site.draws.signed(count), GAINS[1], aligned)
        # Another step does not help outputs that are kinked among others that are sharp.
        done = not found.blunt() and found.sharp.any() and (found.sharp.all() or not found.curved())
        if done and not (step == STEP and found.hides_small and found.sharp.all()):
            break
        step *= 1 / factor if found.curved() else factor
    return found


def screen_beside(site: Site) -> tuple[Screen, Array]:
    """Probe at two points on either side of the test's, which are off its kinks. Also gives the offset."""
    found, offset = Screen(site), site.jitter(BESIDE)
    sides = []
    for sign, gain in zip((1, -1), GAINS, strict=True):
        beside = site.moved(sign * offset)
        if beside is None or found.suspect:
            break
        # Straight away from the point, which crosses none of the kinks that pass through it.
        found.probe(beside, offset / 2, sign * site.w, gain)
        sides.append(found.sharp)
        found.sharp = np.zeros_like(found.sharp)
    if len(sides) == 2 and min(side.mean() for side in sides) > 0.99:
        # The few outputs that met another kink are mostly sharp on the other side.
        found.sharp = sides[0] | sides[1]
        if beside and not found.suspect and not found.sharp.all():
            found.probe(beside, offset / 64, site.w, GAINS[0])
    return found, offset
