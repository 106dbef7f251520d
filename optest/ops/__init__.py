"""The built-in ops, one module a family."""

from types import MappingProxyType

from optest.core.op import Op
from optest.ops import (
    activation,
    attention,
    casting,
    conv,
    dropout,
    elementwise,
    gathering,
    joining,
    linalg,
    loss,
    norm,
    pool,
    reduction,
    scan,
    scattering,
    search,
    shape,
    softmax,
    unary,
)

_FAMILIES = (
    *(activation, attention, casting, conv, dropout, elementwise, gathering, joining, linalg, loss),
    *(norm, pool, reduction, scan, scattering, search, shape, softmax, unary),
)
BUILTINS = MappingProxyType(
    {op.name: op for family in _FAMILIES for op in vars(family).values() if isinstance(op, Op)}
)
