"""What encoder-decoder speech families share: the decoder's graphs, and how they are checked."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from voxrt.arrays import Floats
from voxrt.backends import Backend
from voxrt.decoding.cursor import MASKED
from voxrt.manifest import (
    BATCH_AXIS,
    STEP_AXIS,
    WANTED_AXIS,
    EncoderDecoderSpeech,
    StateInfo,
    TensorInfo,
)
from voxrt.pipelines.options import MAX_BEAM_SIZE, SpeechOptions
from voxrt.pipelines.recognizer import Recognizer
from voxrt.pipelines.windowed import WindowedSpeech
from voxrt_exporters.attention import CachedAttention, MemoryAttention, state_of
from voxrt_exporters.eager import EagerBackend
from voxrt_exporters.layers import TiedVocabulary, frozen, linear
from voxrt_exporters.spec import Axis, Family, Graphs, GraphSpec, Input, step_sizes
from voxrt_exporters.speech import forced

FIXED_STEP, FIXED_WANTED = 32, 8


@dataclass(frozen=True)
class Sizes:
    heads: int
    head_size: int
    tokens: int
    frames: int


class DecoderBlock(nn.Module):
    def __init__(
        self, index: int, sizes: Sizes, source: Any, norms: Sequence[nn.Module], feed: nn.Module
    ) -> None:
        """source: has `self_attn` and `encoder_attn`. norms: the one before each."""
        super().__init__()
        own, cross = source.self_attn, source.encoder_attn
        cache = StateInfo("cache", "float32", sizes.heads, sizes.tokens, sizes.head_size)
        # A memory's length must be able to exceed any number of tokens.
        slots = max(sizes.frames, sizes.tokens + 1)
        memory = StateInfo("memory", "float32", sizes.heads, slots, sizes.head_size)
        self.qkv = linear(own.q_proj, own.k_proj, own.v_proj, norm=norms[0])
        self.attention = CachedAttention(f"cache{index}", cache)
        self.query = linear(cross.q_proj, norm=norms[1])
        self.cross = MemoryAttention(f"memory{index}", memory, linear(cross.k_proj, cross.v_proj))
        self.out, self.cross_out = (
            linear(x.out_proj if hasattr(x, "out_proj") else x.o_proj) for x in (own, cross)
        )
        self.feed_forward = feed

    def forward(
        self, x: Tensor, positions: Tensor, bias: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = x + self.out(self.attention(self.qkv(x), positions))
        heard, weights = self.cross(self.query(x), bias, lengths)
        x = x + self.cross_out(heard)
        return x + self.feed_forward(x), weights


class CrossKV(nn.Module):
    def __init__(self, memories: list[MemoryAttention]) -> None:
        super().__init__()
        self.memories = nn.ModuleList(memories)

    def forward(self, encoded: Tensor) -> tuple[()]:
        for memory in self.memories:
            assert isinstance(memory, MemoryAttention)
            memory.fill(encoded)
        return ()


class Decoder(nn.Module):
    def __init__(
        self,
        vocabulary: TiedVocabulary,
        positions: Tensor,
        blocks: list[DecoderBlock],
        alignment_heads: list[tuple[int, int]],
        embedding_norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.vocabulary, self.positions = vocabulary, frozen(positions)
        self.embedding_norm = embedding_norm or nn.Identity()
        self.blocks = nn.ModuleList(blocks)
        self.alignment_heads = alignment_heads

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor,
        memory_bias: Tensor,
        memory_lengths: Tensor,
    ) -> tuple[Tensor, Tensor]:
        x = self.vocabulary.embed(tokens) + nn.functional.embedding(positions, self.positions)
        x, bias, aligning = self.embedding_norm(x), memory_bias[:, None, None], []
        for index, block in enumerate(self.blocks):
            x, weights = block(x, positions, bias, memory_lengths)
            heads = [head for layer, head in self.alignment_heads if layer == index]
            aligning += [weights[:, head : head + 1] for head in heads]
        return self.vocabulary(x.index_select(1, wanted)), torch.cat(aligning, dim=1)

    def graphs(self) -> Graphs:
        state, memories = state_of(self), [block.get_submodule("cross") for block in self.blocks]
        tokens, frames = state[0].info.capacity, state[-1].info.capacity
        vocabulary, width = self.vocabulary.outputs, self.vocabulary.inputs
        b, q = Axis(BATCH_AXIS, 2, MAX_BEAM_SIZE), Axis(STEP_AXIS, 3, tokens)
        t, n = Axis("T", 5, frames), Axis(WANTED_AXIS, 4, tokens + 1)
        return {
            "cross_kv": GraphSpec(
                CrossKV([memory for memory in memories if isinstance(memory, MemoryAttention)]),
                {"encoded": Input.of(torch.float32, 1, t, width)},
                {},
                fills=[tensor for tensor in state if tensor.info.kind == "memory"],
                sizes=_frame_sizes(frames),
            ),
            "decoder": GraphSpec(
                self,
                {
                    "tokens": Input.of(torch.int64, b, q, below=vocabulary),
                    "positions": Input.of(torch.int64, b, q, below=tokens),
                    "wanted": Input.of(torch.int64, n, below=q),
                    "memory_bias": Input.of(torch.float32, b, t, padding=MASKED),
                    "memory_lengths": Input.of(torch.int64, b, below=frames + 1),
                },
                {
                    "logits": TensorInfo("float32", ["B", "wanted", vocabulary]),
                    "attention": TensorInfo("float32", ["B", len(self.alignment_heads), "Q", "T"]),
                },
                uses=state,
                sizes=step_sizes(FIXED_STEP, FIXED_WANTED, T=frames),
            ),
        }


def encoder_graph(
    module: nn.Module, frames: int, subsampling: int, mels: int, width: int, **more: Input
) -> GraphSpec:
    mel_frames = Axis("T", 5, frames, multiple=subsampling)
    inputs = {
        "features": Input.of(torch.float32, 1, mel_frames, mels),
        "lengths": Input.of(torch.int64, 1, below=frames * subsampling + 1),
    }
    outputs = {"encoded": TensorInfo("float32", [1, "T", width])}
    return GraphSpec(module, inputs | more, outputs, sizes=_frame_sizes(frames))


def _frame_sizes(frames: int) -> dict[str, dict[str, int]]:
    return {"short": {"T": frames * 2 // 5}, "long": {"T": frames}}


class Seq2Seq(Family):
    options = ("calibration",)
    parity_method = forced.PARITY_METHOD
    pipeline: EncoderDecoderSpeech
    graphs: Graphs
    _bundle: Path
    _model: Any
    _calibration: Sequence[Path] | None

    @abstractmethod
    def _tokenize(self, text: str) -> list[int]: ...

    @abstractmethod
    def _source_logits(self, samples: Floats, tokens: Tensor) -> Tensor:
        """[1, Q, V] from the source model and its own front end."""

    def calibrate(self, backend: Backend) -> None:
        recognizer, clips = self._clips(backend, "calibration")
        forced.calibrate(recognizer, clips)
        if self._calibration:  # whose text is not known, so the model finds it
            recordings = forced.calibration_audio(self._calibration)
            speech = WindowedSpeech(recognizer, None)
            for transcriber in speech.transcribers(([x] for x in recordings), SpeechOptions()):
                list(transcriber)

    def probe(self, backend: Backend) -> Floats:
        return forced.probe(*self._clips(backend, "parity"))

    def reference(self) -> Floats:
        logits = [
            self._source_logits(clip.samples, torch.tensor([clip.tokens]))[
                0, clip.prompt_length - 1 :
            ]
            for clip in self._clips(EagerBackend(self.graphs), "parity")[1]
        ]
        del self._model  # the graphs keep what they need of it
        return np.concatenate(logits)

    def _clips(self, backend: Backend, use: str) -> tuple[Recognizer, list[forced.Clip]]:
        capacity = self.graphs["decoder"].axes["Q"].longest
        recognizer = Recognizer(self.pipeline, backend, capacity, self._bundle.joinpath)
        return recognizer, forced.clips(recognizer, use, self._tokenize)
