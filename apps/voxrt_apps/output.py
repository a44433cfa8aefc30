"""Where results go. A file appears under its name only once it is complete."""

import itertools
import os
import shutil
import sys
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self, TextIO

from voxrt_apps.terminal import note


class Output:
    """Standard output, or a file.

    A file is written as NAME.partial.EXT and renamed when the block ends well. Otherwise it
    keeps that name, so the text so far survives and an earlier good file does too.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._file: TextIO | None = None
        self._partial: Path | None = None
        self.complete = True
        """Set to False if the results fall short, although the block goes on to its end."""
        self.has_results = False
        """Whether a partial file is worth keeping. A header alone is not."""

    def __enter__(self) -> Self:
        if self._path is None:
            return self
        if self._path.exists() and not self._path.is_file():  # a pipe or a device
            self._file = _open(self._path, "w")
            return self
        self._path = path = Path(os.path.realpath(self._path))
        path.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            mark = "partial" if number == 1 else f"partial{number}"
            self._partial = path.with_name(f"{path.stem}.{mark}{path.suffix}")
            try:
                self._file = _open(self._partial, "x")
                break
            except FileExistsError:
                continue
        if path.exists():
            shutil.copymode(path, self._file.name)  # type: ignore[union-attr]
        return self

    @property
    def binary(self) -> BinaryIO:
        return (self._file or sys.stdout).buffer

    def write(self, text: str) -> None:
        file = self._file or sys.stdout
        file.write(text)
        file.flush()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._file is None or self._path is None:
            return
        done = False
        try:
            with self._file:
                if self._partial and error is None and self.complete:
                    self._file.flush()
                    os.fsync(self._file.fileno())
                    done = True
        except OSError as failure:
            error = error or failure
            raise
        finally:
            if isinstance(error, OSError) and not error.filename:
                error.filename = str(self._path)
            if self._partial and done:
                self._partial.replace(self._path)
            elif self._partial and self.has_results and self._partial.stat().st_size:
                note(f"What there is so far is in {self._partial}")
            elif self._partial:
                self._partial.unlink()


def _open(path: Path, mode: str) -> TextIO:
    return path.open(mode, encoding="utf-8", errors="backslashreplace")  # type: ignore[return-value]
