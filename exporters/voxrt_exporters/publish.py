"""A bundle is built beside its destination and renamed into place, so none is ever half there."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import msgspec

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
    new.mkdir(parents=True)
    try:
        yield new
        check_replaceable(destination)
        if destination.exists():
            destination.rename(old)
        new.rename(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)
        shutil.rmtree(work, ignore_errors=True)
