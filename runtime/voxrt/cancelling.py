"""Stops a long call from another thread, between graphs or, where the engine allows, within one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")


class Cancel:
    """Pass it to a long call, and call `set` from any thread. It stays set."""

    def __init__(self) -> None:
        self._set = False
        self._aborts: dict[int, Callable[[], None]] = {}  # by the thread that is in an engine

    def set(self) -> None:
        self._set = True
        for abort in list(self._aborts.values()):
            abort()

    def is_set(self) -> bool:
        return self._set


class Cancelled(BaseException):
    """Unwinds a pipeline as far as `until`, and never reaches a caller."""


_current: ContextVar[Cancel | None] = ContextVar("voxrt_cancel", default=None)


def check() -> None:
    if (cancel := _current.get()) and cancel.is_set():
        raise Cancelled


@contextmanager
def abortable(abort: Callable[[], None]) -> Iterator[None]:
    """For an engine that fails its run once `abort` is called."""
    if (cancel := _current.get()) is None:
        yield
        return
    cancel._aborts[threading.get_ident()] = abort
    try:
        check()
        yield
    except Exception:
        check()
        raise
    finally:
        del cancel._aborts[threading.get_ident()]


def until(cancel: Cancel | None, items: Iterator[Item]) -> Iterator[Item]:
    """The items, ending early once `cancel` is set."""
    while True:
        token = _current.set(cancel)
        try:
            check()
            item = next(items)
        except (StopIteration, Cancelled):
            return
        finally:
            _current.reset(token)
        yield item
