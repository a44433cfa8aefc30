"""Messages, tables and the progress bar. rich is imported only when something needs it."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from voxrt.errors import DISK_FULL
from voxrt.text.formats import printable

DONE, FAILED, WRONG_USAGE, INTERRUPTED = 0, 1, 2, 130


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def report(problem: str) -> None:
    note(f"voxrt: {problem}")


@contextmanager
def stopping(stop: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C, or a request to terminate, finishes the last words. The second quits."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()

    numbers = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def describe(error: OSError) -> str:
    full = error.errno in DISK_FULL
    remedy = "free some space, or write elsewhere" if full else "check the path and its permissions"
    return f"{error.filename or 'cannot write the output'}: {error.strerror or error}; {remedy}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def format_table(
    rows: Sequence[Sequence[str]], *, numbers_from: int | None = None, indent: int = 0
) -> str:
    """Aligned columns, those from `numbers_from` on to the right. Never wrapped or cut."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first_number = len(widths) if numbers_from is None else numbers_from
    lines = []
    for row in cells:
        padded = (
            cell.rjust(width) if index >= first_number else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        lines.append(" " * indent + "  ".join(padded).rstrip() + "\n")
    return "".join(lines)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print(format_table(rows), end="")


@contextmanager
def progress_bar(
    label: str, total: float | None, *, wanted: bool
) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much is done. Shows only on a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # so that text scrolls by above the bar
    ) as bar:
        task = bar.add_task(printable(label), total=total)
        yield lambda done: bar.update(task, completed=done)
