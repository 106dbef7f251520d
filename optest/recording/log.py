"""A file through which one process tells another what it does. Each record so outlives a crash."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from io import BytesIO, FileIO
from typing import Generic, TypeVar

T = TypeVar("T")


class Log(Generic[T]):
    """The file is opened anew each time, as a test may close every descriptor or put a mock for ``open``."""

    def __init__(self, path: str) -> None:
        self.path, self._process, self._read = path, os.getpid(), 0

    def write(self, record: T) -> None:
        if os.getpid() == self._process:  # not from a process that a test forked
            with FileIO(self.path, "a") as file:
                file.write(pickle.dumps(record))

    def news(self) -> Iterator[T]:
        """What has been written since the last call."""
        with FileIO(self.path) as file:
            start = file.seek(self._read)
            data = BytesIO(file.readall())
        while True:
            try:
                record = pickle.load(data)
            except (EOFError, pickle.UnpicklingError):  # the rest is not written yet
                return
            self._read = start + data.tell()
            yield record
