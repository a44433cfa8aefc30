"""For native libraries that print, and have no switch for it."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_turn = threading.RLock()


@contextmanager
def muted(*descriptors: int) -> Iterator[None]:
    """Standard error, unless others are named. It holds for the whole process, so keep it short."""
    with _turn, ExitStack() as stack:
        for descriptor in descriptors or (2,):
            with suppress(OSError):  # an app with no console has none
                stack.callback(os.close, saved := os.dup(descriptor))
                stack.callback(os.dup2, saved, descriptor)
                stack.callback(os.close, null := os.open(os.devnull, os.O_WRONLY))
                os.dup2(null, descriptor)
        yield
