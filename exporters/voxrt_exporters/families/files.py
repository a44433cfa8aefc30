"""The files that are not weights or graphs, as several families read and write them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from transformers.convert_slow_tokenizer import bytes_to_unicode

from voxrt.errors import ExportError

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def required_file(checkpoint: Path, name: str) -> Path:
    if not (checkpoint / name).is_file():
        raise ExportError(f"the checkpoint has no {name}; copy it from the model's repository")
    return checkpoint / name


def write_front_end(bundle: Path, window: ArrayLike, filters: ArrayLike) -> str:
    """window: [n_fft]; filters: [M, n_fft / 2 + 1]. Returns the file's name."""
    window, filters = (np.ascontiguousarray(x, np.float32) for x in (window, filters))
    np.savez(path := bundle / "front_end.npz", window=window, filters=filters)
    return path.name


def write_vocabulary(bundle: Path, pieces: Sequence[bytes]) -> str:
    np.savez(
        path := bundle / "vocabulary.npz",
        data=np.frombuffer(b"".join(pieces), np.uint8),
        offsets=np.cumsum([0, *map(len, pieces)], dtype=np.int32),
    )
    return path.name


def byte_level_piece(token: str) -> bytes:
    """The bytes of a token in GPT-2's spelling."""
    return bytes(map(_BYTE_OF.__getitem__, token))


def sentence_piece(token: str) -> bytes:
    """The bytes of a token in SentencePiece's spelling."""
    if len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
        return bytes.fromhex(token[3:5])
    return token.replace("▁", " ").encode()
