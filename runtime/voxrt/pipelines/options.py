"""What a caller can ask of speech recognition."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from voxrt.errors import OptionError

if TYPE_CHECKING:
    from voxrt.model import Model
    from voxrt.pipelines.identification import LanguageScorer

Task: TypeAlias = Literal["transcribe", "translate"]

MAX_BEAM_SIZE = 16
MAX_PROMPT_CHARACTERS = 10_000


class StreamArguments(TypedDict, total=False):
    language: str | Sequence[str] | None
    language_model: "Model | None"
    task: Task
    prompt: str
    script: str | None
    delay_ms: int | None


class TranscribeArguments(StreamArguments, total=False):
    beam_size: int
    temperature: float
    seed: int
    word_times: bool
    timestamp_tokens: bool
    full_window: bool
    vad: bool


def check_sampling(temperature: float, seed: int) -> None:
    if not 0 <= temperature <= 2:
        raise OptionError(f"the temperature must be 0 to 2, not {temperature}")
    if seed < 0:
        raise OptionError(f"the seed must not be negative, as {seed} is")


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    """`Model.transcribe` documents the fields."""

    language: str | Sequence[str] | None = None
    language_model: "LanguageScorer | None" = None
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
        check_sampling(self.temperature, self.seed)
        if self.temperature and self.beam_size > 1:
            raise OptionError("sampling and beam search exclude each other; set only one")
        if len(self.prompt) > MAX_PROMPT_CHARACTERS:
            raise OptionError(
                f"the prompt has {len(self.prompt)} characters; "
                f"shorten it to at most {MAX_PROMPT_CHARACTERS}"
            )

    def refuse_all_but(self, supported: Collection[str]) -> None:
        for option in fields(self):
            if option.name not in supported and getattr(self, option.name) != option.default:
                raise OptionError(f"this model has no use for {option.name}; leave it out")
