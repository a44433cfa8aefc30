"""Holds back the converters' notices: none is anything a user can act on, and what matters in
them the parity check catches."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from voxrt.muting import muted


@contextmanager
def quiet() -> Iterator[None]:
    # Not by each logger's level: several converters log to the root, or reset their own.
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@contextmanager
def silenced() -> Iterator[None]:
    """Converters also draw bars and print, some of them from C++."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with muted(1, 2), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield
