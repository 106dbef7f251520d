"""How a command ends."""

# unittest's own codes. It has used 5 since Python 3.12.
SUCCESS, FAILURE, NO_TESTS = 0, 1, 5
# What a shell reports for SIGINT and SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141


class UsageError(Exception):
    """The command line is wrong. argparse prints this and exits with 2."""
