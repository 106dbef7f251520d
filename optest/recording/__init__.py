"""What a run of many tests found, gathered in the same way for ``optest run`` and for pytest."""
