"""The Llama block: RMS norms, attention with rotary positions, and a gated feed-forward."""

from typing import Any

import torch
from torch import Tensor, nn

from voxrt.manifest import StateInfo
from voxrt_exporters.attention import CachedAttention
from voxrt_exporters.layers import Gate, RMSNorm, linear


def rms_norm(source: Any) -> RMSNorm:
    return RMSNorm(source.weight, source.variance_epsilon)


def gated_feed_forward(mlp: Any, norm: nn.Module | None) -> nn.Module:
    return nn.Sequential(
        linear(mlp.gate_proj, mlp.up_proj, norm=norm), Gate(), linear(mlp.down_proj)
    )


def cached_attention(name: str, source: Any, capacity: int) -> CachedAttention:
    """source: a transformers attention layer."""
    size = source.head_dim
    heads, key_heads = (part.out_features // size for part in (source.q_proj, source.k_proj))
    return CachedAttention(name, StateInfo("cache", "float32", key_heads, capacity, size), heads)


class RotaryBlock(nn.Module):
    def __init__(
        self, qkv: nn.Module, attention: nn.Module, out: nn.Module, feed: nn.Module
    ) -> None:
        super().__init__()
        self.qkv, self.attention, self.out, self.feed_forward = qkv, attention, out, feed

    @classmethod
    def of(cls, source: Any, norm: Any, attention: nn.Module, feed: nn.Module) -> "RotaryBlock":
        """source, norm: a transformers attention layer, and the norm before it."""
        qkv = linear(source.q_proj, source.k_proj, source.v_proj, norm=rms_norm(norm))
        return cls(qkv, attention, linear(source.o_proj), feed)

    def forward(self, x: Tensor, *more: Tensor, **attending: Tensor) -> Tensor:
        """more: for the feed-forward."""
        x = x + self.out(self.attention(self.qkv(x), **attending))
        return torch.add(x, self.feed_forward(x, *more))
