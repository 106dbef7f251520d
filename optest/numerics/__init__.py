"""Finite differences, noise, the dot-product test, kinks and rounding, on arrays and callables only.

``docs/method.md`` has the equations. A constant that is marked "empirical" has no derivation: it was chosen
so that known right and wrong kernels get their verdicts. ``benchmarks/record.py`` shows what a change does.
"""
