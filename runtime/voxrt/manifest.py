"""The schema of `manifest.json`: all that passes from the exporters to the runtime.

docs/bundle-format.md explains the fields. Bundles that a release wrote must stay readable, so a
new field needs a default, and any other change needs a new FORMAT_VERSION and a migration.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from voxrt.errors import BundleError

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
BATCH_AXIS, STEP_AXIS, WANTED_AXIS = "B", "Q", "wanted"
"""Rows; a decoder's new tokens; and those of them that it gives logits for."""

Positive: TypeAlias = Annotated[int, Meta(gt=0, lt=2**31)]
TokenId: TypeAlias = Annotated[int, Meta(ge=0, lt=2**24)]
StateKind: TypeAlias = Literal["cache", "memory"]
"""A cache grows by a slot for each token. A memory is filled once, from the encoder's output."""
ParityStatus: TypeAlias = Literal["ran", "evaluated", "not run"]


class FileInfo(Struct, frozen=True):
    size: int
    sha256: str


class TensorInfo(Struct, frozen=True):
    dtype: Literal["float32", "int8", "int32", "int64", "bool"]
    shape: list[Positive | Annotated[str, Meta(pattern=r"\A([1-9][0-9]{0,5}\*)?[^*]+\Z")]]
    """A string names an axis whose length may vary, as "T", or a multiple of one, as "2*T"."""
    below: Positive | str | None = None
    """For an input of indices: each is at least 0, and below this."""
    padding: float = 0
    """What an input is filled with, to reach one of a graph's fixed sizes."""


def axis_of(size: str) -> tuple[str, int]:
    """("T", 2) for "2*T"."""
    times, _, axis = size.rpartition("*")
    return axis, int(times or 1)


class StateInfo(Struct, frozen=True):
    """A tensor that lives between runs, as [B, H, C, D]."""

    kind: StateKind
    dtype: Literal["float32", "float16", "int8"]
    heads: Positive
    capacity: Positive
    head_size: Positive

    def __post_init__(self) -> None:
        if self.heads * self.capacity * self.head_size > 2**28:
            raise ValueError("a state is too large")


class GraphInfo(Struct, frozen=True):
    file: str
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    axes: dict[str, Positive] = {}
    """The greatest length of each named axis. One named BATCH_AXIS counts rows of state."""
    uses: list[str] = []
    """State that the graph reads and updates in place."""
    fills: list[str] = []
    """State that the graph writes afresh, from slot 0."""
    delegates: dict[str, int] = {}
    """For a target that shares a graph out: how many operators each delegate took."""
    sizes: dict[str, dict[str, Positive]] = {}
    """For a target with fixed shapes: the axes' lengths in each form of it, the smallest first."""


class PeakInfo(Struct, frozen=True):
    """Limits that follow a window's loudest log-mel value."""

    dynamic_range: float
    """Nothing stays further below the peak than this."""
    usual: tuple[float, float]
    """Audio whose peak lies outside this range is scaled to its edge."""


class FrontEndInfo(Struct, frozen=True):
    """features = (normalised(log10(max(mel + guard, floor))) + offset) * scale"""

    file: str
    """An .npz with `window` [n_fft] and `filters` [M, n_fft / 2 + 1]."""
    sample_rate: Positive
    hop_samples: Positive
    floor: Annotated[float, Meta(gt=0)]
    guard: float = 0.0
    preemphasis: float = 0.0
    edges: Literal["silence follows", "zeros", "reflected"] = "silence follows"
    """What lies around N samples. With "silence follows" the start is reflected, and every frame
    that overlaps them counts; "zeros" gives N // hop frames, and "reflected" one more."""
    shortest_samples: Annotated[int, Meta(ge=0, le=2**20)] = 0
    """Shorter audio is centred in this much silence."""
    peak: PeakInfo | None = None
    bin_epsilon: float | None = None
    """If given, each bin has its mean taken off and is divided by its deviation plus this."""
    offset: float = 0.0
    scale: float = 1.0


class VadInfo(Struct, frozen=True):
    file: str
    frame_samples: Positive
    context_samples: Positive
    state_size: Positive


class PaddingInfo(Struct, frozen=True):
    """For an encoder that was trained with silence filling each window."""

    file: str
    """An .npz that summarises that silence: each position's group, `groups` [frames], which is -1
    for some below `min_frames`, and each group's output, `encoded` [G, W]."""
    margin_frames: Positive
    """Silent frames that a short window still encodes, right after the audio."""
    min_frames: Positive
    """The fewest that it encodes. Very short audio leans more on the silence after it."""


class WindowInfo(Struct, frozen=True):
    """The stretch of audio that the encoder was trained on, in encoder frames."""

    frames: Positive
    mel_frames_per_frame: Positive
    padding: PaddingInfo | None = None


class TimestampsInfo(Struct, frozen=True):
    off: TokenId
    """In the prompt, it asks for text without them."""
    first: TokenId
    max_initial: TokenId
    """In encoder frames, like all timestamps."""


class ContextInfo(Struct, frozen=True):
    """For a model that takes earlier text before its prompt."""

    start: TokenId
    tokenizer_file: str


class TokensInfo(Struct, frozen=True):
    vocabulary_file: str
    """An .npz with every token's bytes: `data` and `offsets`. Control tokens have none."""
    text: tuple[TokenId, TokenId]
    """The first text token, and one past the last."""
    end: TokenId
    prompt: list[TokenId | Literal["language", "text_language", "task", "script", "no_timestamps"]]
    languages: dict[str, TokenId | None]
    """None for the one language of a model whose prompt has no language."""
    language_names: dict[str, str]
    tasks: dict[str, TokenId | None]
    scripts: dict[str, list[TokenId]] = {}
    """The first is the default."""
    other_ends: list[TokenId] = []
    suppress: list[TokenId] = []
    suppress_first: list[TokenId] = []
    no_speech: TokenId | None = None
    timestamps: TimestampsInfo | None = None
    context: ContextInfo | None = None

    def check(self, vocabulary_size: int) -> None:
        """That those which index the logits can. The decoder checks those that it is given."""
        stamps = [self.timestamps.first] if self.timestamps else []
        lists = self.other_ends, self.suppress, self.suppress_first, self.languages.values(), stamps
        ids = [self.end, self.no_speech, *(token for listed in lists for token in listed)]
        if not self.prompt or any(token >= vocabulary_size for token in ids if token):
            raise ValueError("its tokens do not fit the decoder")


class EncoderDecoderSpeech(Struct, frozen=True, tag_field="kind", tag="encoder_decoder_speech"):
    front_end: FrontEndInfo
    vad: VadInfo
    window: WindowInfo
    tokens: TokensInfo


class RingInfo(Struct, frozen=True):
    """A graph's attention to its latest positions, with rotary embeddings."""

    window: Annotated[int, Meta(gt=1, le=2**20)]
    """How many positions each one sees, itself included."""
    longest_step: Annotated[int, Meta(gt=0, le=2**12)]
    """The most new positions in one run."""
    head_size: Annotated[int, Meta(gt=0, le=2**12)]
    theta: Annotated[float, Meta(gt=0)]

    @property
    def capacity(self) -> int:
        return self.window - 1 + self.longest_step


class FrameSynchronousSpeech(Struct, frozen=True, tag_field="kind", tag="frame_synchronous_speech"):
    """A decoder that takes one step of audio with each token."""

    front_end: FrontEndInfo
    mel_frames_per_step: Positive
    frames_per_step: Positive
    """Of the encoder."""
    encoder: RingInfo
    decoder: RingInfo
    lead_steps: Annotated[int, Meta(ge=0, le=2**12)]
    """Of silence before the audio."""
    flush_steps: Annotated[int, Meta(ge=0, le=2**12)]
    """Of silence after it, beyond the delay."""
    delays: list[Annotated[int, Meta(gt=0, le=2**12)]]
    """In steps. The first is the default."""
    constants_file: str
    """An .npz with the decoder's `scales` [delays, layers, W], and the encoder's first tails."""
    vocabulary_file: str
    start: TokenId
    end: TokenId
    pad: TokenId
    word: TokenId
    languages: dict[str, str]
    """Each code's English name."""


class LanguageIdentification(Struct, frozen=True, tag_field="kind", tag="language_identification"):
    vad: VadInfo
    sample_rate: Positive
    hop_samples: Positive
    """The graph takes a whole number of these."""
    shortest_samples: Positive
    longest_samples: Positive
    languages: dict[str, str]
    """Each code's English name, in the order of the scores."""


class ImageInfo(Struct, frozen=True):
    size: Annotated[int, Meta(gt=0, le=2**12)]
    resampling: Literal["bicubic", "bilinear"]
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


class CaptionInfo(Struct, frozen=True):
    tokenizer_file: str
    context: Annotated[int, Meta(gt=1)]
    start: TokenId
    end: TokenId


class Embedding(Struct, frozen=True, tag_field="kind", tag="embedding"):
    size: Annotated[int, Meta(gt=0, le=2**16)]
    logit_scale: float
    """What the cosine of two embeddings is multiplied by, to give a logit."""
    image: ImageInfo | None
    text: CaptionInfo | None


class TextInfo(Struct, frozen=True):
    tokenizer_file: str
    context: Annotated[int, Meta(gt=1, le=2**20)]
    ends: list[TokenId]
    chat_template: str | None
    named_tokens: dict[str, str]
    """For the template, such as bos_token."""


class TextGeneration(Struct, frozen=True, tag_field="kind", tag="text_generation"):
    text: TextInfo
    frequencies: list[float]
    """Of the rotary positions, in radians for each token."""


class OwnModule(Struct, frozen=True, tag_field="kind", tag="own_module"):
    example_file: str
    """An .npz with the inputs that it was exported on."""
    text: TextInfo | None = None


Pipeline: TypeAlias = (
    EncoderDecoderSpeech
    | FrameSynchronousSpeech
    | LanguageIdentification
    | Embedding
    | TextGeneration
    | OwnModule
)


class Source(Struct, frozen=True):
    name: str
    revision: str | None
    family: str


class Comparison(Struct, frozen=True):
    """How far two sets of results are apart."""

    against: str
    divergence: float
    limit: float
    agreement: float | None
    """For logits: the share of positions with the same top token."""
    unit: str = "nats"
    """The mean Kullback-Leibler divergence, or a distance between vectors."""


class Parity(Struct, frozen=True):
    status: ParityStatus
    method: str
    lowering: Comparison | None = None
    loss: Comparison | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: Source
    target: str
    precision: str
    target_settings: dict[str, str] = {}
    """What the engine must be told again when it loads the graphs."""
    pipeline: Pipeline
    graphs: dict[str, GraphInfo]
    state: dict[str, StateInfo]
    files: dict[str, FileInfo]
    parity: Parity

    def __post_init__(self) -> None:
        for name, graph in self.graphs.items():
            if unknown := {*graph.uses, *graph.fills} - self.state.keys():
                raise ValueError(f"{name} names the unknown state {min(unknown)!r}")

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class _Version(Struct):
    format_version: Annotated[int, Meta(gt=0)]


def parse_manifest(data: bytes) -> Manifest:
    """Raises BundleError if the format is too new, and msgspec.DecodeError if it is damaged."""
    version = msgspec.json.decode(data, type=_Version).format_version
    if version > FORMAT_VERSION:
        raise BundleError(
            f"the bundle has format {version} and this runtime reads up to {FORMAT_VERSION}; "
            "upgrade voxrt"
        )
    return msgspec.json.decode(data, type=Manifest)
