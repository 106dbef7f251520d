"""Checks a kernel in many cases, and finds the smallest that fail and what they have in common."""
