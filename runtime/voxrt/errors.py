"""The errors that voxrt raises. Each message names the cause and the remedy in one line."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from voxrt.results import Transcript

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def one_line(error: BaseException) -> str:
    """A library's message, to quote in one of ours."""
    return " ".join(str(error).split()) or type(error).__name__


class VoxrtError(Exception):
    """The base of every voxrt error."""


class OptionError(VoxrtError, ValueError):
    """An argument that this model or call does not accept, such as an unknown language."""


class BundleError(VoxrtError, ValueError):
    """A bundle that is missing, damaged or too new."""


class BackendError(VoxrtError, RuntimeError):
    """An engine or execution provider that is unavailable, or that failed to run a graph."""


class PlatformError(BackendError):
    """A bundle whose engine does not exist for this operating system or processor."""


class AudioError(VoxrtError, ValueError):
    """Audio that cannot be read.

    If a file breaks off partway, `transcript` holds the text up to that point.
    """

    transcript: Transcript | None = None


class ImageError(VoxrtError, ValueError):
    """An image that cannot be read, or is too large."""


class MicrophoneError(VoxrtError, OSError):
    """No usable microphone."""


class ContextFullError(VoxrtError, OverflowError):
    """More tokens than the decoder's cache holds."""


class ExportError(VoxrtError, RuntimeError):
    """A checkpoint that could not be turned into a bundle."""
