"""A fault of a known size in a right backward, as ``Result.resolution`` defines sizes."""

import numpy as np


def with_error(gradient, size, element=None):
    """All elements scaled, or one moved by ``size`` times itself or the rms, whichever is larger."""
    values = np.array(gradient, np.float64, order="C")
    flat = values.reshape(-1)
    if element is None:
        flat *= 1 + size
    else:
        peak, value = np.abs(flat[np.isfinite(flat)]).max(initial=0) or 1, flat[element % flat.size]
        rms = peak * np.sqrt(np.mean(np.square(np.where(np.isfinite(flat), flat, 0) / peak)))
        flat[element % flat.size] += np.copysign(size * max(abs(value), rms), value)
    return values.astype(np.asarray(gradient).dtype)


def planted(backward, size, element=None, only=None):
    """In the first gradient, and with ``only`` in that dtype alone."""

    def run(*arrays):
        found = backward(*arrays)
        first, *others = found if isinstance(found, tuple) else (found,)
        if only is None or np.asarray(first).dtype == only:
            first = with_error(first, size, element)
        return (first, *others) if isinstance(found, tuple) else first

    return run
