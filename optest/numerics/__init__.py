"""Differences, search and rounding, on arrays and callables only."""
