"""Voxtral Realtime's four graphs, built from the shared layers over a transformers model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt.manifest import FrameSynchronousSpeech, RingInfo, TensorInfo
from voxrt_exporters.attention import Attention, state_of
from voxrt_exporters.families.rotary_blocks import (
    RotaryBlock,
    cached_attention,
    gated_feed_forward,
    rms_norm,
)
from voxrt_exporters.layers import Conv3, TiedVocabulary, linear
from voxrt_exporters.spec import Axis, Graphs, GraphSpec, Input

OFFLINE_STEPS = 1024
"""The most that the offline encoder takes: its mask grows with the square."""


class Encoder(nn.Module):
    """What the offline and the chunk encoder share: everything but their attention."""

    def __init__(self, stem: nn.ModuleList, blocks: list[RotaryBlock], adapter: nn.Module) -> None:
        super().__init__()
        self.stem, self.blocks, self.adapter = stem, nn.ModuleList(blocks), adapter

    def forward(
        self, features: Tensor, feature_tail: Tensor, hidden_tail: Tensor, **attending: Tensor
    ) -> tuple[Tensor, ...]:
        hidden = functional.gelu(self.stem[0](features, feature_tail))
        x = functional.gelu(self.stem[1](hidden, hidden_tail))
        for block in self.blocks:
            x = block(x, **attending)
        return self.adapter(x), features[:, -2:].clone(), hidden[:, -1:].clone()


class OfflineEncoder(Encoder):
    def forward(self, features: Tensor, **attending: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        first: Any = self.stem[0]
        tails = torch.zeros(1, 2, features.shape[2]), torch.zeros(1, 1, first.projection.outputs)
        return (super().forward(features, *tails, **attending)[0],)


class Adapter(nn.Module):
    def __init__(self, source: Any, frames_per_step: int) -> None:
        super().__init__()
        projector, self.frames_per_step = source.multi_modal_projector, frames_per_step
        self.norm = rms_norm(source.audio_tower.norm)
        self.project = nn.Sequential(
            linear(projector.linear_1), nn.GELU(), linear(projector.linear_2)
        )

    def forward(self, x: Tensor) -> Tensor:
        steps = x.shape[1] // self.frames_per_step
        audio: Tensor = self.project(
            self.norm(x).reshape(1, steps, x.shape[2] * self.frames_per_step)
        )
        return audio


class DelayedFeedForward(nn.Module):
    """Its norm is scaled by what the delay calls for."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.norm = rms_norm(source.post_attention_layernorm)
        self.rest = gated_feed_forward(source.mlp, None)

    def forward(self, x: Tensor, scale: Tensor) -> Tensor:
        result: Tensor = self.rest(self.norm(x) * scale)
        return result


class Decoder(nn.Module):
    def __init__(self, source: Any, capacity: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            RotaryBlock.of(
                layer.self_attn,
                layer.input_layernorm,
                cached_attention(f"text{index}", layer.self_attn, capacity),
                DelayedFeedForward(layer),
            )
            for index, layer in enumerate(source.layers)
        )
        self.vocabulary = TiedVocabulary(
            source.embed_tokens.weight, None, norm=rms_norm(source.norm)
        )

    def forward(
        self, embeddings: Tensor, scales: Tensor, wanted: Tensor, **attending: Tensor
    ) -> tuple[Tensor]:
        x = embeddings
        for index, block in enumerate(self.blocks):
            x = block(x, scales[index], **attending)
        return (self.vocabulary(x.index_select(1, wanted)),)


class Embedding(nn.Module):
    def __init__(self, vocabulary: TiedVocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def forward(self, tokens: Tensor) -> tuple[Tensor]:
        return (self.vocabulary.embed(tokens),)


def _ring_inputs(ring: RingInfo, new: Axis) -> dict[str, Input]:
    slots = Axis("S", 29, ring.capacity)
    return {
        "slots": Input.of(torch.int64, 1, new, below=slots),
        "rotation": Input.of(torch.float32, 1, new, ring.head_size),
        "bias": Input.of(torch.float32, 1, 1, new, slots),
    }


def _encoders(source: Any, info: FrameSynchronousSpeech) -> tuple[Encoder, Encoder]:
    tower = source.audio_tower
    first, second = tower.embedder.conv1, tower.embedder.conv2
    stem = nn.ModuleList(
        [Conv3(first.weight, first.bias, 1, exact=True), Conv3(second.weight, second.bias, 2)]
    )
    cached = [
        RotaryBlock.of(
            layer.self_attn,
            layer.self_attn_layer_norm,
            cached_attention(f"audio{index}", layer.self_attn, info.encoder.capacity),
            gated_feed_forward(layer.mlp, rms_norm(layer.final_layer_norm)),
        )
        for index, layer in enumerate(tower.layers)
    ]
    heads = tower.config.num_attention_heads
    whole = [RotaryBlock(x.qkv, Attention(heads), x.out, x.feed_forward) for x in cached]
    adapter = Adapter(source, info.frames_per_step)
    return Encoder(stem, cached, adapter), OfflineEncoder(stem, whole, adapter)


def build_graphs(model: Any, info: FrameSynchronousSpeech) -> Graphs:
    """model: a transformers VoxtralRealtimeForConditionalGeneration."""
    audio, text = model.config.audio_config, model.config.text_config
    chunked, offline = _encoders(model.model, info)
    decoder = Decoder(model.model.language_model, info.decoder.capacity)

    def features(steps: Axis) -> Input:
        frames = replace(steps, multiple=info.mel_frames_per_step)
        return Input.of(torch.float32, 1, frames, audio.num_mel_bins)

    chunk = Axis("N", 3, info.encoder.longest_step // info.frames_per_step, info.frames_per_step)
    whole, q = replace(chunk, longest=OFFLINE_STEPS), Axis("Q", 3, info.decoder.longest_step)
    tails = {
        "feature_tail": Input.of(torch.float32, 1, 2, audio.num_mel_bins),
        "hidden_tail": Input.of(torch.float32, 1, 1, audio.hidden_size),
    }
    heard = {"audio": TensorInfo("float32", [1, "N", text.hidden_size])}
    embeddings = Input.of(torch.float32, 1, q, text.hidden_size)
    return {
        "chunk_encoder": GraphSpec(
            chunked,
            {"features": features(chunk), **tails, **_ring_inputs(info.encoder, chunk)},
            heard | {f"next_{name}": tail.info for name, tail in tails.items()},
            uses=state_of(chunked),
        ),
        "encoder": GraphSpec(
            offline,
            {
                "features": features(whole),
                "rotation": Input.of(torch.float32, 1, whole, info.encoder.head_size),
                "bias": Input.of(torch.float32, 1, 1, whole, whole),
            },
            heard,
        ),
        "decoder": GraphSpec(
            decoder,
            {
                "embeddings": embeddings,
                "scales": Input.of(torch.float32, text.num_hidden_layers, text.hidden_size),
                "wanted": Input.of(torch.int64, Axis("wanted", 4, q.longest), below=q),
                **_ring_inputs(info.decoder, q),
            },
            {"logits": TensorInfo("float32", [1, "wanted", text.vocab_size])},
            uses=state_of(decoder),
            sensitive=True,
        ),
        "embedding": GraphSpec(
            Embedding(decoder.vocabulary),
            {"tokens": Input.of(torch.int64, 1, q, below=text.vocab_size)},
            {"embeddings": embeddings.info},
        ),
    }
