"""Complete tests to copy from. The test command runs them too."""
