"""Tokens to bytes, and text to tokens."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Vocabulary:
    """Decoding reads a table of bytes, so the tokenizer loads only if there is text to encode."""

    def __init__(self, table_path: Path, tokenizer_path: Path | None = None) -> None:
        with np.load(table_path) as table:
            self._data: bytes = table["data"].tobytes()
            self._offsets = table["offsets"]
        self._tokenizer_path = tokenizer_path

    def __len__(self) -> int:
        """One past the last text token."""
        return len(self._offsets) - 1

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Control tokens have none."""
        if token >= len(self):
            return b""
        return self._data[self._offsets[token] : self._offsets[token + 1]]

    def decode(self, tokens: Iterable[int]) -> str:
        """Bytes that form no character are left out."""
        return b"".join(map(self.piece, tokens)).decode(errors="ignore")

    def encode(self, text: str) -> list[int]:
        """Text that spells a control token stays text."""
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in ids if token < len(self)]

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self._tokenizer_path))
