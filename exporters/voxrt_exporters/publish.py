"""A bundle is built beside its destination and renamed into place, so none is ever half there."""

import glob
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import msgspec
from filelock import FileLock

from voxrt.errors import ExportError
from voxrt.manifest import MANIFEST_FILE


class _Listing(msgspec.Struct):
    """As much of a manifest as says which files are the bundle's own."""

    format_version: int
    files: dict[str, object]


def check_replaceable(destination: Path) -> None:
    """Only an empty folder, or a bundle with nothing else in it, may be replaced."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise ExportError(f"{destination} is a file; choose a folder for the bundle")
    try:
        listing = msgspec.json.decode((destination / MANIFEST_FILE).read_bytes(), type=_Listing)
        own = {MANIFEST_FILE, *listing.files}
    except (FileNotFoundError, msgspec.DecodeError):
        own = set()
    own |= {str(folder) for name in own for folder in PurePosixPath(name).parents}
    # Lazily, since a folder that is not a bundle may be huge.
    for path in destination.rglob("*"):
        if (
            name := path.relative_to(destination).as_posix()
        ) not in own and path.name != ".DS_Store":
            raise ExportError(
                f"{destination} holds {name}, which is not part of a bundle that can be read; "
                "choose a new folder, or remove this one"
            )


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A new folder that becomes `destination` if the block succeeds, and vanishes if not."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    work = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.partial")
    new, old = work / "new", work / "old"
    _clear_abandoned(destination)
    work.mkdir()
    try:
        with FileLock(work / "lock"):
            new.mkdir()
            yield new
            check_replaceable(destination)
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
    finally:
        _clear(work, destination)


def _clear_abandoned(destination: Path) -> None:
    """What a killed export left. One that is still running holds its lock."""
    for new in destination.parent.glob(f".{glob.escape(destination.name)}.{'?' * 8}.partial/new"):
        with suppress(OSError):  # which a lock's timeout is
            FileLock(new.with_name("lock")).acquire(blocking=False).lock.release()
            _clear(new.parent, destination)


def _clear(work: Path, destination: Path) -> None:
    if (work / "old").exists() and not destination.exists():
        (work / "old").rename(destination)
    shutil.rmtree(work, ignore_errors=True)
