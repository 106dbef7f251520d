"""How a command, or a process that it started, ends."""

import signal
from dataclasses import dataclass

# unittest's own codes. It has used 5 since Python 3.12.
SUCCESS, FAILURE, NO_TESTS = 0, 1, 5
# What a shell reports for SIGINT and SIGPIPE.
INTERRUPTED, PIPE_CLOSED = 130, 141
CTRL_C = "interrupted by Ctrl-C"
# Windows reports a crash as an exit code from here up.
_NT_ERRORS = 0xC0000000


class UsageError(Exception):
    """The command line is wrong. argparse prints this and exits with 2."""


@dataclass(frozen=True)
class Exit:
    code: int
    stack: str = ""  # where it crashed

    def __str__(self) -> str:
        if self.code >= 0:
            shown = hex(self.code) if self.code >= _NT_ERRORS else self.code
            return f"the process died with exit code {shown}"
        name = next((known.name for known in signal.Signals if known == -self.code), f"signal {-self.code}")
        return f"the process was killed by {name} ({signal.strsignal(-self.code)})"
