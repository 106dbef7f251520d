"""Named arrays as one float64 vector. A complex element is two entries, as gradients see it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod

import numpy as np

from optest.core.dtypes import COMPLEX128, FLOAT64, Array


class Packing:
    def __init__(self, arrays: Mapping[str, Array], names: Iterable[str]) -> None:
        self.names = tuple(names)
        self.shapes = [arrays[name].shape for name in self.names]
        self.dtypes = [arrays[name].dtype for name in self.names]
        self._wide = [COMPLEX128 if dtype.kind == "c" else FLOAT64 for dtype in self.dtypes]
        self.real_shapes = [s + (2,) * (d.kind == "c") for s, d in zip(self.shapes, self.dtypes, strict=True)]
        parts, self.size = [], 0
        for shape in self.real_shapes:
            parts.append(slice(self.size, self.size + prod(shape)))
            self.size = parts[-1].stop
        self.parts = tuple(parts)
        self.is_wide = self.dtypes == self._wide

    def fits(self, arrays: Mapping[str, Array]) -> bool:
        return all(n in arrays and arrays[n].shape == s for n, s in zip(self.names, self.shapes, strict=True))

    def pack(self, arrays: Mapping[str, Array], *, copy: bool = True) -> Array:
        if not copy and len(self.names) == 1 and arrays[self.names[0]].dtype == FLOAT64 == self._wide[0]:
            return arrays[self.names[0]].reshape(-1)
        vector = np.empty(self.size)
        for name, view in self.views(vector).items():
            view[...] = arrays[name]
        return vector

    def pack_sizes(self, sizes: Mapping[str, Array | float]) -> Array:
        """One real size for each element, which stands for both parts of a complex one."""
        factors = (1 + 1j if dtype.kind == "c" else 1 for dtype in self.dtypes)
        return self.pack({n: np.asarray(sizes[n] * f) for n, f in zip(self.names, factors, strict=True)})

    def views(self, vector: Array) -> dict[str, Array]:
        """The arrays in float64 or complex128, sharing the vector's memory."""
        entries = zip(self.names, self.parts, self._wide, self.shapes, strict=True)
        return {name: vector[part].view(wide).reshape(shape) for name, part, wide, shape in entries}

    def unpack(self, vector: Array, *, copy: bool = True) -> dict[str, Array]:
        """The arrays in their own dtypes."""
        pairs = zip(self.views(vector).items(), self.dtypes, strict=True)
        return {name: view.astype(dtype, copy=copy) for (name, view), dtype in pairs}

    def rounded(self, vector: Array) -> Array:
        return vector if self.is_wide else self.pack(self.unpack(vector, copy=False))

    def locate(self, entry: int) -> tuple[str, tuple[int, ...], str | None]:
        """The array and index of an entry, and for a complex array which part it is."""
        k = next(k for k, part in enumerate(self.parts) if entry < part.stop)
        offset, half = entry - self.parts[k].start, None
        if self.dtypes[k].kind == "c":
            offset, half = offset // 2, ("real", "imaginary")[offset % 2]
        return self.names[k], tuple(int(i) for i in np.unravel_index(offset, self.shapes[k])), half
