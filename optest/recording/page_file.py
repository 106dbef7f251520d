"""The file that the page is written to. It replaces nothing but an earlier report."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from optest.recording.exits import UsageError
from optest.report.html_page import HEAD_BYTES, is_page


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class PageFile:
    def __init__(self, given: Path, option: str = "--html") -> None:
        """Settled before the run: a test may change folder, and a long run must not be lost to a typo."""
        self.given, self.path, self.option = given, given.absolute(), option
        try:
            if refusal := self._refusal():
                raise UsageError(refusal)
        except OSError as error:
            raise UsageError(f"cannot write {given}: {error.strerror}") from None

    def write(self, page: str, say: Callable[[str], object] = _to_stderr) -> bool:
        """Whether the page was written."""
        try:
            refusal = self._refusal()  # the file may have changed during the run
            if not refusal:
                self.path.write_text(page, "utf-8", "backslashreplace")
        except OSError as error:
            refusal = f"cannot write {self.given}: {error.strerror}"
        say(f"optest: {refusal or f'wrote {self.given}'}")
        return not refusal

    def _refusal(self) -> str | None:
        given, path, option = self.given, self.path, self.option
        if path.is_dir():
            return f"{option} needs a file, and {given} is a folder"
        if not path.parent.is_dir():
            return f"cannot write {given}: there is no folder {given.parent}"
        if path.suffix.lower() == ".py":  # also an empty __init__.py, or a test whose name is mistyped
            return f"{option} takes the name of the page to write, and {given} is that of a Python file"
        if self._holds_work():
            return f"{option} would replace {given}, which is not an optest report; name another file"
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            return f"cannot write {given}: permission denied"
        return None

    def _holds_work(self) -> bool:
        """A pipe, a terminal and an empty file hold none."""
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        return bool(head) and not is_page(head)
