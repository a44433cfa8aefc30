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
BATCH_AXIS = "B"

Positive: TypeAlias = Annotated[int, Meta(gt=0)]
TokenId: TypeAlias = Annotated[int, Meta(ge=0)]
StateKind: TypeAlias = Literal["cache", "memory"]
"""A cache grows by a slot for each token. A memory is filled once, from the encoder's output."""
ParityStatus: TypeAlias = Literal["ran", "evaluated", "not run"]


class FileInfo(Struct, frozen=True):
    size: int
    sha256: str


class TensorInfo(Struct, frozen=True):
    dtype: Literal["float32", "int8", "int32", "int64"]
    shape: list[Positive | str]
    """A string names an axis whose length may vary, as "T", or a multiple of one, as "2*T"."""
    below: Positive | str | None = None
    """For an input of indices: each is at least 0, and below this."""


class StateInfo(Struct, frozen=True):
    """A tensor that lives between runs, as [B, H, C, D]."""

    kind: StateKind
    dtype: Literal["float32", "float16", "int8"]
    heads: Positive
    capacity: Positive
    head_size: Positive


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


class FrontEndInfo(Struct, frozen=True):
    """features = (max(log10(max(mel, floor)), peak - dynamic_range) + offset) * scale"""

    file: str
    """An .npz with `window` [n_fft] and `filters` [M, n_fft / 2 + 1]."""
    sample_rate: Positive
    hop_samples: Positive
    floor: Annotated[float, Meta(gt=0)]
    dynamic_range: float
    offset: float
    scale: float
    usual_peak: tuple[float, float]
    """Audio whose loudest log-mel value lies outside this range is scaled to its edge."""


class VadInfo(Struct, frozen=True):
    file: str
    frame_samples: Positive
    context_samples: Positive
    state_size: Positive


class WindowInfo(Struct, frozen=True):
    """The stretch of audio that the encoder was trained on, in encoder frames."""

    frames: Positive
    mel_frames_per_frame: Positive
    margin_frames: Positive
    """Silent frames that a short window still encodes, right after the audio."""
    min_frames: Positive
    """The fewest that it encodes. Very short audio leans more on the silence after it."""
    padding_file: str
    """An .npz that summarises the rest of the silence: each position's group, `groups` [frames],
    which is -1 for some below `min_frames`, and each group's output, `encoded` [G, W]."""


class TokensInfo(Struct, frozen=True):
    tokenizer_file: str
    vocabulary_file: str
    """An .npz with every text token's bytes: `data` and `offsets`."""
    prompt: list[TokenId | Literal["language", "task", "no_timestamps"]]
    languages: dict[str, TokenId | None]
    """None for the one language of a model whose prompt has no language."""
    language_names: dict[str, str]
    tasks: dict[str, TokenId | None]
    end: TokenId
    """The end of text. Text tokens come before it, and control tokens after."""
    context_start: TokenId
    no_speech: TokenId
    no_timestamps: TokenId
    first_timestamp: TokenId
    max_initial_timestamp: TokenId
    """In encoder frames, like all timestamps."""
    suppress: list[TokenId]
    suppress_first: list[TokenId]


class EncoderDecoderSpeech(Struct, frozen=True, tag_field="kind", tag="encoder_decoder_speech"):
    front_end: FrontEndInfo
    vad: VadInfo
    window: WindowInfo
    tokens: TokensInfo


class Source(Struct, frozen=True):
    name: str
    revision: str | None
    family: str


class Comparison(Struct, frozen=True):
    """How far two sets of logits are apart."""

    against: str
    divergence: float
    """The mean Kullback-Leibler divergence of the next-token distributions, in nats."""
    limit: float
    agreement: float
    """The share of positions with the same top token."""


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
    pipeline: EncoderDecoderSpeech
    graphs: dict[str, GraphInfo]
    state: dict[str, StateInfo]
    files: dict[str, FileInfo]
    parity: Parity

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"


class _Version(Struct):
    format_version: Positive


def parse_manifest(data: bytes) -> Manifest:
    """Raises BundleError if the format is too new, and msgspec.DecodeError if it is damaged."""
    version = msgspec.json.decode(data, type=_Version).format_version
    if version > FORMAT_VERSION:
        raise BundleError(
            f"the bundle has format {version} and this runtime reads up to {FORMAT_VERSION}; "
            "upgrade voxrt"
        )
    return msgspec.json.decode(data, type=Manifest)
