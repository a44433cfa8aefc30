"""What a caller can ask of speech recognition."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Literal, TypeAlias

from voxrt.errors import OptionError

Task: TypeAlias = Literal["transcribe", "translate"]

MAX_BEAM_SIZE = 16
MAX_PROMPT_CHARACTERS = 10_000


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    """`SpeechModel.transcribe` documents the fields."""

    language: str | Sequence[str] | None = None
    task: Task = "transcribe"
    prompt: str = ""
    script: str | None = None
    delay_ms: int | None = None
    beam_size: int = 1
    temperature: float = 0.0
    seed: int = 0
    word_times: bool = False
    timestamp_tokens: bool = False
    full_window: bool = False
    vad: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.beam_size <= MAX_BEAM_SIZE:
            raise OptionError(f"the beam size must be 1 to {MAX_BEAM_SIZE}, not {self.beam_size}")
        if not 0 <= self.temperature <= 2:
            raise OptionError(f"the temperature must be 0 to 2, not {self.temperature}")
        if self.temperature and self.beam_size > 1:
            raise OptionError("sampling and beam search exclude each other; set only one")
        if self.seed < 0:
            raise OptionError(f"the seed must not be negative, as {self.seed} is")
        if len(self.prompt) > MAX_PROMPT_CHARACTERS:
            raise OptionError(
                f"the prompt has {len(self.prompt)} characters; "
                f"shorten it to at most {MAX_PROMPT_CHARACTERS}"
            )

    def refuse_all_but(self, supported: Collection[str]) -> None:
        for option in fields(self):
            if option.name not in supported and getattr(self, option.name) != option.default:
                raise OptionError(f"this model has no use for {option.name}; leave it out")
