"""A Python command with settings, as one line that the platform's shells run."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

# No quoting keeps these as they are in both cmd and PowerShell. Backslashes before a closing quote escape it.
_UNQUOTABLE = re.compile(r"""["%!$`\u201c-\u201e]|\\$|~(?=[0-9A-F]{2})""")
_PLAIN = re.compile(r"-[\w-]+|[\w.][\w./:=-]*", re.ASCII)


def command_line(settings: Mapping[str, str], arguments: Sequence[str], *, as_script: bool = False) -> str:
    """Windows's shells share no way to set a variable, so there ``optest replay`` sets them.

    With ``as_script``, the module after ``-m`` is run by its script, which keeps the folder off the path.
    """
    words = [*(f"{name}={value}" for name, value in settings.items()), *arguments]
    if sys.platform == "win32" or os.name == "nt":
        words = [word if _PLAIN.fullmatch(word) else f'"{word}"' for word in map(_escaped, words)]
    elif not "".join(words).isprintable():
        words = [shlex.quote(_escaped(word)) for word in words]
    else:
        assigned = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
        return " ".join([*assigned, shlex.join(arguments[1:] if as_script else ["python", *arguments])])
    return " ".join(["python -m optest replay", *words])


def relative(path: str, folder: str) -> str:
    """As the user would type it in ``folder``. Windows takes forward slashes too, and they need no quotes."""
    try:
        path = os.path.relpath(path, folder)
    except ValueError:  # on another drive
        return path
    return ("./" * path.startswith(("-", "@")) + path).replace(os.sep, "/")


def _escaped(word: str) -> str:
    """``~`` and two hexadecimal digits stand for a byte of UTF-8."""
    return "".join(
        "".join(f"~{byte:02X}" for byte in letter.encode(errors="surrogatepass"))
        if _UNQUOTABLE.match(word, at) or not letter.isprintable()
        else letter
        for at, letter in enumerate(word)
    )


def unescaped(word: str) -> str:
    def letters(match: re.Match[str]) -> str:
        return bytes.fromhex(match[0].replace("~", "")).decode(errors="surrogatepass")

    return re.sub(r"(~[0-9A-F]{2})+", letters, word)
