"""CLIP's tokens, exactly as open_clip gives them."""

import html
from pathlib import Path

from voxrt.errors import OptionError
from voxrt.manifest import CaptionInfo

MAX_CHARACTERS = 100_000
_WORD = r"(?i)<start_of_text>|<end_of_text>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class ClipTokenizer:
    def __init__(self, info: CaptionInfo, path: Path) -> None:
        from tokenizers import Tokenizer

        self._info, self._tokenizer = info, Tokenizer.from_file(str(path))
        self._marks = {"<start_of_text>": [info.start], "<end_of_text>": [info.end]}

    def encode(self, text: str) -> list[int]:
        """With the start and end tokens, cut to fit the context, and not padded."""
        import ftfy
        import regex

        if not isinstance(text, str):
            raise OptionError(f"a text must be a string, not {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise OptionError(
                f"a text has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}; "
                "only its first sentence or two would count"
            )
        clean = " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split()).lower()
        tokens = [self._info.start]
        # Not by the tokenizer's own patterns, whose Unicode tables are older than open_clip's.
        for word in regex.findall(_WORD, clean)[: self._info.context]:
            tokens += self._marks.get(word) or self._tokenizer.encode(word).ids
        return [*tokens[: self._info.context - 1], self._info.end]
