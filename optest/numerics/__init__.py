"""Finite differences, noise estimates, the dot-product test, kinks and rounding: on arrays and callables only.

``docs/method.md`` has the equations. A constant that is marked *empirical* has no derivation: it was chosen so
that the kernels of ``tests/zoo`` get their verdicts, and ``benchmarks/record.py`` shows what a change to it does.
"""
