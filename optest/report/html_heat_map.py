"""A failure's error over its tensor, as a picture."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np

from optest.core.dtypes import Array
from optest.core.kernel import tensor_words
from optest.core.op import OWN_KERNEL
from optest.core.result import Result

# Cells along each side. Each is then at least two pixels, so that a single wrong element shows.
MOST_ROWS, MOST_COLUMNS = 96, 192
INCHES, DOTS_AN_INCH, MOST_TICKS = (5.2, 2.6), 150, 7
NOT_FINITE_COLOUR = "#1c7ed6"


@dataclass(frozen=True)
class HeatMap:
    """Columns are the last axis, and rows all the others. A cell is the largest error of a block."""

    title: str
    shape: tuple[int, ...]
    cells: Array  # NaN for a block with an error that is not finite
    block: tuple[int, int]
    allowed: float  # the colours reach at least this far, so that mere rounding stays pale

    @property
    def caption(self) -> str:
        notes = [f"{self.title}."]
        if len(self.shape) > 2:
            notes.append("Rows run over all axes but the last.")
        if self.block != (1, 1):
            notes.append(f"Each cell is the largest of {self.block[0]} x {self.block[1]}.")
        if np.isnan(self.cells).any():
            notes.append("Blue is NaN or infinite.")
        return " ".join(notes)


def heat_map(result: Result, errors: Array) -> HeatMap | None:
    """``errors`` is the error map of the result's failure."""
    failure = result.failure
    assert failure
    which = "" if result.implementation == OWN_KERNEL else f" ({result.implementation})"
    # A failed ``compare`` lists no inputs.
    is_gradient = failure.kind in ("formula", "precision") or failure.tensor in result.inputs
    tensor = tensor_words(str(failure.tensor), is_gradient)
    return pooled(f"Absolute error of {tensor}{which}", errors, failure.allowed or 0)


def pooled(title: str, errors: Array, allowed: float = 0) -> HeatMap | None:
    if not errors.size:
        return None
    cells = np.where(np.isfinite(errors), errors, np.nan).reshape(-1, errors.shape[-1] if errors.ndim else 1)
    block = (-(-cells.shape[0] // MOST_ROWS), -(-cells.shape[1] // MOST_COLUMNS))
    with np.errstate(invalid="ignore"):
        for axis, step in enumerate(block):
            cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], step), axis)
    return HeatMap(title, errors.shape, cells, block, allowed if np.isfinite(allowed) else 0)


def picture(heat: HeatMap) -> bytes | None:
    """A PNG, or None without matplotlib. No name goes into it, where it would be read as markup."""
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError:
        return None
    figure = Figure(figsize=INCHES, dpi=DOTS_AN_INCH, layout="tight")
    axes = figure.subplots()
    peak = max(float(np.nan_to_num(heat.cells).max()), heat.allowed)
    colours = colormaps["OrRd"].with_extremes(bad=NOT_FINITE_COLOUR)
    # Drawn as shares of the peak, as matplotlib's own scaling overflows near the largest float.
    image = axes.imshow(
        heat.cells / (peak or 1), colours, vmin=0, vmax=1, aspect="auto", interpolation="nearest"
    )
    if peak:
        bar = figure.colorbar(image, ax=axes, ticks=[0, 0.5, 1])
        bar.ax.set_yticklabels([f"{share * peak:.2g}" for share in (0, 0.5, 1)], fontsize=8)
    axes.set_yticks(*_ticks(heat.cells.shape[0], heat.block[0], heat.shape[:-1]), fontsize=8)
    axes.set_xticks(*_ticks(heat.cells.shape[1], heat.block[1], heat.shape[-1:]), fontsize=8)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DOTS_AN_INCH, metadata={"Software": None})
    return buffer.getvalue()


def _ticks(cells: int, block: int, shape: tuple[int, ...]) -> tuple[list[int], list[str]]:
    """Places along one side, each with the index of its first element."""
    places = list(range(0, cells, -(-cells // MOST_TICKS))) if shape else []
    return places, [", ".join(map(str, np.unravel_index(place * block, shape))) for place in places]
