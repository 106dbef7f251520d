"""Tells a kernel that has no code for the test's dtype from one that is broken."""

from __future__ import annotations

import re
from contextlib import suppress

from optest.core.budget import OutOfCalls
from optest.core.dtypes import FLOAT8S, FLOATS, DType
from optest.core.fatal import describe
from optest.core.kernel import Arrays, Kernel, Sample
from optest.core.runner import Runner, raised_by

# How Paddle, PyTorch, JAX and NumPy say that they have no kernel for a dtype.
_NO_KERNEL = re.compile(
    r"kernel with key .* is not registered|\" not implemented for '|Low precision dtypes not supported"
    r"|[Uu]nsupported dtype|does not accept dtype|array type \w+ is unsupported"
)
# Paddle lists the dtypes that it has, which saves a call.
_OTHER_FLOATS = re.compile(r"Paddle support following DataTypes: .*float")
_TORCH_NAMES = {"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16"}
_TORCH_NAMES |= {"complex128": "ComplexDouble", "complex64": "ComplexFloat", "bool": "Bool"}
_TORCH_NAMES |= {"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"}


def lacked_dtype(kernel: Kernel, sample: Sample, error: Exception) -> DType | None:
    """The dtype of the data for which ``error`` says that there is no kernel, if forward takes another."""
    text = describe(error)
    if not (kernel.may_lack_dtype and _NO_KERNEL.search(text)):
        return None
    words = set(re.findall(r"\w+", re.split("Paddle support|Accepted dtypes", text)[0]))
    data = sample.without_exact(sample.inputs) or sample.inputs
    for dtype in (array.dtype for array in data.values()):
        if words & {dtype.name, _TORCH_NAMES.get(dtype.name)}:
            is_known = raised_by(error).direction == "backward" or _OTHER_FLOATS.search(text)
            return dtype if is_known or _takes_another(kernel, sample, dtype) else None
    return None


def _takes_another(kernel: Kernel, sample: Sample, dtype: DType) -> bool:
    def cast(other: DType) -> Arrays:
        return {n: a.real.astype(other) if a.dtype == dtype else a for n, a in sample.inputs.items()}

    with Runner(kernel, sample) as runner, suppress(OutOfCalls):
        others = (other for other in FLOATS if other != dtype and other not in FLOAT8S)
        return any(runner.attempt(cast(other)) is not None for other in others)
    return True  # with no calls left, its own word has to do
