"""The built-in ops, one module a family. Importing this package registers them."""

from optest.ops import (  # noqa: F401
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
from optest.registry import seal_builtins

seal_builtins()
