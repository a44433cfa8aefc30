"""Whisper's three graphs, built from the shared layers over a transformers model's weights."""

from typing import Any

import torch
from torch import Tensor, nn

from voxrt_exporters.attention import Attention, hiding
from voxrt_exporters.families.seq2seq import Decoder, DecoderBlock, Sizes, encoder_graph
from voxrt_exporters.families.whisper_padding import Padding
from voxrt_exporters.layers import Conv3, TiedVocabulary, frozen, length_mask, linear
from voxrt_exporters.spec import Graphs, Input
from voxrt_exporters.weights import value

MEL_FRAMES_PER_FRAME = 2


def _feed_forward(layer: Any) -> nn.Module:
    widening = linear(layer.fc1, norm=layer.final_layer_norm)
    return nn.Sequential(widening, linear(layer.fc2, norm=nn.GELU()))


class EncoderBlock(nn.Module):
    def __init__(self, source: Any, attention: Attention) -> None:
        super().__init__()
        own = source.self_attn
        self.qkv = linear(own.q_proj, own.k_proj, own.v_proj, norm=source.self_attn_layer_norm)
        self.attention, self.out = attention, linear(own.out_proj)
        self.feed_forward = _feed_forward(source)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        x = x + self.out(self.attention(self.qkv(x), bias=bias))
        return torch.add(x, self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self, source: Any, heads: int, padding: Padding) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            Conv3(source.conv1.weight, source.conv1.bias, 1, exact=True),
            nn.GELU(),
            Conv3(source.conv2.weight, source.conv2.bias, MEL_FRAMES_PER_FRAME),
            nn.GELU(),
        )
        self.positions = frozen(value(source.embed_positions.weight))
        self.blocks = nn.ModuleList(
            EncoderBlock(layer, Attention(heads, fixed=(keys, values)))
            for layer, keys, values in zip(source.layers, padding.keys, padding.values, strict=True)
        )
        self.norm = source.layer_norm

    def forward(self, features: Tensor, lengths: Tensor, padding_bias: Tensor) -> tuple[Tensor]:
        x = self.stem(features)
        x = x + self.positions[: x.shape[1]]
        own = hiding(length_mask(lengths, x.shape[1], MEL_FRAMES_PER_FRAME))
        bias = torch.cat([padding_bias[None], own], dim=1)[None, None]
        for block in self.blocks:
            x = block(x, bias)
        return (self.norm(x),)


def build_graphs(model: Any, padding: Padding, alignment_heads: list[tuple[int, int]]) -> Graphs:
    """model: a transformers WhisperForConditionalGeneration."""
    config, source = model.config, model.model.decoder
    width, heads, frames = (
        config.d_model,
        config.decoder_attention_heads,
        config.max_source_positions,
    )
    sizes = Sizes(heads, width // heads, config.max_target_positions, frames)
    blocks = [
        DecoderBlock(
            i, sizes, x, (x.self_attn_layer_norm, x.encoder_attn_layer_norm), _feed_forward(x)
        )
        for i, x in enumerate(source.layers)
    ]
    vocabulary = TiedVocabulary(source.embed_tokens.weight, None, norm=source.layer_norm)
    decoder = Decoder(vocabulary, value(source.embed_positions.weight), blocks, alignment_heads)
    encoder = encoder_graph(
        Encoder(model.model.encoder, config.encoder_attention_heads, padding),
        frames,
        MEL_FRAMES_PER_FRAME,
        config.num_mel_bins,
        width,
        padding_bias=Input.of(torch.float32, len(padding.encoded)),
    )
    return {"encoder": encoder, **decoder.graphs()}
