"""Settings for the property-based tests."""

from hypothesis import settings


def seeded_examples(count):
    """The same examples in every run, with no time limit and nothing kept on disk."""
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)
