"""The registry, and reading what a test declares into a plan."""
