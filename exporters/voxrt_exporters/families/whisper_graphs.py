"""Whisper's three graphs, built from the shared layers over a transformers model's weights."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from voxrt.manifest import BATCH_AXIS, StateInfo, TensorInfo
from voxrt.pipelines.options import MAX_BEAM_SIZE
from voxrt_exporters.families.whisper_padding import Padding
from voxrt_exporters.layers import (
    Attention,
    CachedAttention,
    Conv3,
    Linear,
    MemoryAttention,
    StatefulAttention,
    TiedVocabulary,
    frozen,
)
from voxrt_exporters.spec import Axis, Graphs, GraphSpec, Input

MEL_FRAMES_PER_FRAME = 2


def _linear(*parts: Any, norm: nn.LayerNorm | None = None) -> Linear:
    """Projections of one input, side by side."""
    biases = [torch.zeros(part.out_features) if part.bias is None else part.bias for part in parts]
    weight = torch.cat([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    return Linear(weight, torch.cat(biases), norm=norm)


class _Block(nn.Module):
    """What encoder and decoder layers have in common."""

    def __init__(self, source: Any, attention: nn.Module) -> None:
        super().__init__()
        own = source.self_attn
        self.qkv = _linear(own.q_proj, own.k_proj, own.v_proj, norm=source.self_attn_layer_norm)
        self.attention = attention
        self.out = _linear(own.out_proj)
        self.feed_forward = nn.Sequential(
            _linear(source.fc1, norm=source.final_layer_norm), nn.GELU(), _linear(source.fc2)
        )


class EncoderBlock(_Block):
    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.out(self.attention(self.qkv(x), bias))
        return torch.add(x, self.feed_forward(x))


class DecoderBlock(_Block):
    def __init__(self, source: Any, index: int, cache: StateInfo, memory: StateInfo) -> None:
        super().__init__(source, CachedAttention(f"cache{index}", cache))
        cross = source.encoder_attn
        self.query = _linear(cross.q_proj, norm=source.encoder_attn_layer_norm)
        self.cross = MemoryAttention(f"memory{index}", memory, _linear(cross.k_proj, cross.v_proj))
        self.cross_out = _linear(cross.out_proj)

    def forward(
        self, x: Tensor, positions: Tensor, bias: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = x + self.out(self.attention(self.qkv(x), positions))
        heard, weights = self.cross(self.query(x), bias, lengths)
        x = x + self.cross_out(heard)
        return x + self.feed_forward(x), weights


class Encoder(nn.Module):
    def __init__(self, source: Any, heads: int, padding: Padding) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            Conv3(source.conv1.weight, source.conv1.bias, 1, exact=True),
            nn.GELU(),
            Conv3(source.conv2.weight, source.conv2.bias, MEL_FRAMES_PER_FRAME),
            nn.GELU(),
        )
        self.positions = frozen(source.embed_positions.weight)
        self.blocks = nn.ModuleList(
            EncoderBlock(layer, Attention(heads, keys, values))
            for layer, keys, values in zip(source.layers, padding.keys, padding.values, strict=True)
        )
        self.norm = source.layer_norm

    def forward(self, features: Tensor, padding_bias: Tensor) -> tuple[Tensor]:
        x = self.stem(features)
        x = x + self.positions[: x.shape[1]]
        bias = torch.cat([padding_bias, torch.zeros_like(x[0, :, 0])])[None, None, None]
        for block in self.blocks:
            x = block(x, bias)
        return (self.norm(x),)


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
        self, source: Any, blocks: list[DecoderBlock], alignment_heads: list[tuple[int, int]]
    ) -> None:
        super().__init__()
        self.vocabulary = TiedVocabulary(source.embed_tokens.weight, None, norm=source.layer_norm)
        self.positions = frozen(source.embed_positions.weight)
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
        bias, aligning = memory_bias[:, None, None], []
        for index, block in enumerate(self.blocks):
            x, weights = block(x, positions, bias, memory_lengths)
            if heads := [head for layer, head in self.alignment_heads if layer == index]:
                aligning.append(weights.index_select(1, torch.tensor(heads)))
        return self.vocabulary(x.index_select(1, wanted)), torch.cat(aligning, dim=1)


def build_graphs(model: Any, padding: Padding, alignment_heads: list[tuple[int, int]]) -> Graphs:
    """model: a transformers WhisperForConditionalGeneration."""
    config, source = model.config, model.model
    width, heads = config.d_model, config.decoder_attention_heads
    cache = StateInfo("cache", "float32", heads, config.max_target_positions, width // heads)
    memory = StateInfo("memory", "float32", heads, config.max_source_positions, width // heads)
    blocks = [
        DecoderBlock(layer, i, cache, memory) for i, layer in enumerate(source.decoder.layers)
    ]
    decoder = Decoder(source.decoder, blocks, alignment_heads)
    stateful = [layer for layer in decoder.modules() if isinstance(layer, StatefulAttention)]
    state = [tensor for layer in stateful for tensor in (layer.keys, layer.values)]

    b, q = Axis(BATCH_AXIS, 2, MAX_BEAM_SIZE), Axis("Q", 3, cache.capacity)
    t, n = Axis("T", 5, memory.capacity), Axis("wanted", 4, cache.capacity + 1)
    mel_frames = replace(t, multiple=MEL_FRAMES_PER_FRAME)
    return {
        "encoder": GraphSpec(
            Encoder(source.encoder, config.encoder_attention_heads, padding),
            {
                "features": Input.of(torch.float32, 1, mel_frames, config.num_mel_bins),
                "padding_bias": Input.of(torch.float32, len(padding.encoded)),
            },
            {"encoded": TensorInfo("float32", [1, "T", width])},
        ),
        "cross_kv": GraphSpec(
            CrossKV([block.cross for block in blocks]),
            {"encoded": Input.of(torch.float32, 1, t, width)},
            {},
            fills=[tensor for tensor in state if tensor.info.kind == "memory"],
        ),
        "decoder": GraphSpec(
            decoder,
            {
                "tokens": Input.of(torch.int64, b, q, below=config.vocab_size),
                "positions": Input.of(torch.int64, b, q, below=cache.capacity),
                "wanted": Input.of(torch.int64, n, below=q),
                "memory_bias": Input.of(torch.float32, b, t),
                "memory_lengths": Input.of(torch.int64, b, below=memory.capacity + 1),
            },
            {
                "logits": TensorInfo("float32", ["B", "wanted", config.vocab_size]),
                "attention": TensorInfo("float32", ["B", len(alignment_heads), "Q", "T"]),
            },
            uses=state,
        ),
    }
