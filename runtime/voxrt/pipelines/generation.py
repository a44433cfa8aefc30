"""Text generation: a prompt's tokens through the decode loop, and the text as it comes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

import voxrt.cancelling as cancelling
from voxrt.decoding.loop import decode_alone
from voxrt.decoding.search import Search
from voxrt.decoding.text import NO_MEMORY, TextCursor, TextRules
from voxrt.errors import ContextFullError, OptionError
from voxrt.manifest import TextInfo
from voxrt.pipelines.options import check_sampling
from voxrt.text import chat
from voxrt.timing import stage

if TYPE_CHECKING:
    from tokenizers import Tokenizer

CHARACTERS_PER_TOKEN = 100
"""A prompt longer than this for each token of the context is refused before it is tokenized."""


class GenerateArguments(TypedDict, total=False):
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int
    stop: str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """`Model.generate` documents the fields."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        check_sampling(self.temperature, self.seed)
        for name, count in (("max_tokens", self.max_tokens), ("top_k", self.top_k)):
            if count is not None and count < 1:
                raise OptionError(f"{name} must be at least 1, not {count}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise OptionError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if (self.top_k or self.top_p) and not self.temperature:
            raise OptionError("top_k and top_p are for sampling; give a temperature above 0 too")
        if "" in self.stops:
            raise OptionError("a stop string cannot be empty")

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)


class Generator:
    def __init__(
        self, info: TextInfo, new_cursor: Callable[[], TextCursor], path_of: Callable[[str], Path]
    ) -> None:
        from tokenizers import Tokenizer

        self.info, self.new_cursor = info, new_cursor
        self.tokenizer = Tokenizer.from_file(str(path_of(info.tokenizer_file)))

    def encode(self, prompt: str | Sequence[chat.Message]) -> list[int]:
        info, text = self.info, prompt
        if not isinstance(text, str):
            if info.chat_template is None:
                raise OptionError("this model has no chat template; give it text to continue")
            added = self.tokenizer.get_added_tokens_decoder().values()
            controls = [token.content for token in added if token.special]
            text = chat.render(info.chat_template, text, info.named_tokens, controls)
        if len(text) > CHARACTERS_PER_TOKEN * info.context:
            raise _too_long(f"{len(text):,} characters", info.context)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError("the prompt is not valid Unicode; give it as UTF-8") from error
        with stage("tokenize"):
            tokens = self.tokenizer.encode(text, add_special_tokens=text is prompt).ids
        if len(tokens) >= info.context:
            raise _too_long(f"{len(tokens):,} tokens", info.context)
        if not tokens:
            raise OptionError("the prompt is empty; give some text to continue")
        return tokens

    def generate(
        self,
        prompt: str | Sequence[chat.Message],
        options: Sampling,
        cancel: cancelling.Cancel | None,
    ) -> "Generation":
        tokens, ends = self.encode(prompt), self.info.ends
        search = Search(
            memory=NO_MEMORY,
            prompt=tokens,
            end=ends[0] if ends else -1,
            max_tokens=min(options.max_tokens, self.info.context - len(tokens)),
            rules=TextRules(ends, options.temperature, options.top_k, options.top_p),
            temperature=options.temperature,
            seed=options.seed,
        )
        return Generation(self.tokenizer, self.new_cursor(), search, options, cancel)


def _too_long(size: str, context: int) -> ContextFullError:
    return ContextFullError(
        f"the prompt has {size}, and the context holds {context:,} tokens with the answer; "
        "shorten it, or export the model with a larger --context"
    )


class Generation:
    """Iterate for pieces of text as they come. Nothing is computed until they are asked for.

    If the context fills before `max_tokens`, the text so far comes first, then a ContextFullError.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        cursor: TextCursor,
        search: Search,
        options: Sampling,
        cancel: cancelling.Cancel | None,
    ) -> None:
        self.tokens: list[int] = []
        """Those generated so far."""
        self.ending: Literal["end", "stop", "max_tokens", "cancelled"] | None = None
        """Why the text ended, once it has."""
        self.text_so_far = ""
        self._pieces = self._cut(
            self._decode(tokenizer, cursor, search, options, cancel), options.stops
        )

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    @property
    def text(self) -> str:
        """All of it, generating whatever has not been yet."""
        for _ in self._pieces:
            pass
        return self.text_so_far

    def __str__(self) -> str:
        return self.text

    def _decode(
        self,
        tokenizer: "Tokenizer",
        cursor: TextCursor,
        search: Search,
        options: Sampling,
        cancel: cancelling.Cancel | None,
    ) -> Iterator[str]:
        from tokenizers.decoders import DecodeStream

        # It holds back part of a character, and needs what came before to place spaces.
        before = list(search.prompt[-8:])
        while tokenizer.decode(before).endswith("\ufffd"):  # or it would hold that back too
            before.pop()
        text = DecodeStream(before, skip_special_tokens=True)
        for finished in cancelling.until(cancel, decode_alone(cursor, search)):
            token = (search.best if finished else search.open[0]).tokens[-1]
            if token == search.end:
                self.ending = "end"
                return
            self.tokens.append(token)
            yield text.step(tokenizer, token) or ""
        if len(self.tokens) < search.max_tokens:
            self.ending = "cancelled"
        elif search.max_tokens == options.max_tokens:
            self.ending = "max_tokens"

    def _cut(self, pieces: Iterator[str], stops: list[str]) -> Iterator[str]:
        """Text that may turn out to begin a stop string waits until that is known."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(stop) for stop in stops if stop in held]:
                held, self.ending = held[: min(found)], "stop"
                break
            safe = next(
                i
                for i in range(len(held) + 1)
                if i == len(held) or any(s.startswith(held[i:]) for s in stops)
            )
            if safe:
                self.text_so_far += held[:safe]
                yield held[:safe]
            held = held[safe:]
        if held:
            self.text_so_far += held
            yield held
        if self.ending is None:
            raise ContextFullError(
                f"the context is full after {len(self.tokens):,} new tokens; shorten the prompt, "
                "or export the model with a larger --context"
            )
