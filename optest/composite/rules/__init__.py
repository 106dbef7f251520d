"""The rules of the built-in ops. Primitives have backward rules; the others are decomposed."""

from optest.composite.rules import activation, indexing, movement, norm, pointwise, reduction  # noqa: F401
