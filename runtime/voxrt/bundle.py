"""Opens a bundle folder and checks that its files are the ones that were exported."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import msgspec

from voxrt.errors import BundleError
from voxrt.manifest import MANIFEST_FILE, FileInfo, Manifest, parse_manifest

MAX_MANIFEST_BYTES = 16 * 2**20


def describe_file(path: Path) -> FileInfo:
    with path.open("rb") as file:
        return FileInfo(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        """Read the manifest alone. `verify` checks the other files."""
        path = folder / MANIFEST_FILE
        if not path.is_file():
            raise BundleError(
                f"{folder} is not a bundle: it has no {MANIFEST_FILE}; "
                "make one from a checkpoint with `voxrt export`"
            )
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise ValueError(f"over {MAX_MANIFEST_BYTES} bytes")
            return cls(folder, parse_manifest(path.read_bytes()))
        except BundleError as error:
            raise BundleError(f"{folder}: {error}") from None
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise damaged(folder, f"{MANIFEST_FILE} is invalid ({error})") from error

    def path(self, name: str) -> Path:
        """The path of a file that the manifest lists, or of a folder of them."""
        listed = any(f"{file}/".startswith(f"{name}/") for file in self.manifest.files)
        # Windows takes the most spellings for a way out of the folder.
        spelled = PureWindowsPath(name)
        if not listed or spelled.anchor or ".." in spelled.parts or "\0" in name:
            raise damaged(self.folder, f"{name!r} is not one of its files")
        return self.folder / name

    def with_graphs(self, names: Iterable[str]) -> "Bundle":
        """The same, for a backend to load no other graphs."""
        graphs = {name: self.manifest.graphs[name] for name in names}
        return Bundle(self.folder, msgspec.structs.replace(self.manifest, graphs=graphs))

    @property
    def size(self) -> int:
        return sum(info.size for info in self.manifest.files.values())

    def verify(self) -> None:
        """Hash every file: a flipped bit in the weights would otherwise just give wrong text."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._verify_file, self.manifest.files))

    def _verify_file(self, name: str) -> None:
        path, expected = self.path(name), self.manifest.files[name]
        try:
            if not path.is_file():
                raise damaged(self.folder, f"{name} is missing")
            if (size := path.stat().st_size) != expected.size:
                raise damaged(self.folder, f"{name} has {size} bytes, not {expected.size}")
            if describe_file(path) != expected:
                raise damaged(self.folder, f"{name} does not match its checksum")
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}") from error


def damaged(folder: Path, cause: str) -> BundleError:
    return BundleError(f"the bundle {folder} is damaged: {cause}; export or copy it again")
