"""Holds back the converters' notices: none is anything a user can act on, and what matters in
them the parity check catches."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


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
