"""After a failure: how many elements are wrong, where, and which tested cause explains them."""

from __future__ import annotations

from optest.core.result import Result


def diagnose(result: Result) -> Result:
    """Fill in a failure's extent, cause and error map. The verdict stays as it is."""
    if result.failure is None or result.failure.evidence is None:
        return result
    # Imported late: a suite that passes never pays for it.
    from optest.diagnosis.inquiry import inquire

    return inquire(result, result.failure)
