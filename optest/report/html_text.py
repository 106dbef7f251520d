"""A test's text, made fit for a page. Escaping its markup is the template's job."""

from __future__ import annotations

import re

# Several screens. A longer text keeps its start and its end, where a traceback has its exception.
MOST_CHARACTERS = 20_000

_UNPRINTABLE = re.compile(
    r"""
      (?:\x1b\[|\x9b) [0-?]* [ -/]* [@-~]                        # a colour, or a move of the cursor
    | (?:\x1b[\]PX^_]|\x9d) [^\x07\x1b\x9c\x9d\n]* (?:\x07|\x1b\\|\x9c)  # a link, or a window's title
    | \x1b [ -/]* [0-~]                                          # any other escape sequence
    | [\x00-\x08\x0b-\x1f\x7f-\x9f]                              # controls, but for tab and newline
    | [\u202a-\u202e\u2066-\u2069]                               # those that reverse the text after them
    """,
    re.VERBOSE,
)


def printable(text: str) -> str:
    """With no escape sequence or control character, a lone surrogate spelt out, and of a bounded length."""
    text = _UNPRINTABLE.sub("", text).encode("utf-8", "backslashreplace").decode()
    if (excess := len(text) - MOST_CHARACTERS) <= 0:
        return text
    half = MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{excess:,} characters are left off]\n{text[-half:]}"
