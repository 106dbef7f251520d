"""The command line: ``optest ops``, ``optest run`` and ``optest replay``."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from optest.cli import ops, replay, run
from optest.recording.exits import INTERRUPTED, PIPE_CLOSED, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit code."""
    parser = argparse.ArgumentParser(
        prog="optest",
        description="Test tensor operators and their gradients, with no tolerance to tune.",
        epilog="Each command has a --help of its own.",
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in (("ops", ops), ("run", run), ("replay", replay)):
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.DESCRIPTION,
            epilog=module.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in commands.choices:
        parser.parse_args(words[:1])  # prints the help or the error, and exits
    command = commands.choices[words[0]]
    # All that follows replay's first word is Python's.
    arguments = (command.parse_args if words[0] == "replay" else command.parse_intermixed_args)(words[1:])
    # `python -m` puts the current folder on the path; an installed script does not.
    if not {"", os.getcwd()} & set(sys.path):
        sys.path.insert(0, os.getcwd())
    try:
        code: int = arguments.execute(arguments)
        sys.stdout.flush()
    except UsageError as error:
        command.error(str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `optest ops | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return code
