"""The shared layers that attend, and their state. Each target supplies its own form of them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt.decoding.cursor import MASKED
from voxrt.manifest import StateInfo
from voxrt_exporters.layers import Linear, frozen


@dataclass(eq=False)
class StateTensor:
    """A tensor that lives between runs. Whoever runs a graph puts its rows in `value`."""

    name: str
    info: StateInfo
    value: Tensor = None  # type: ignore[assignment]

    def zeros(self, rows: int) -> Tensor:
        info = self.info
        shape = (rows, info.heads, info.capacity, info.head_size)
        return torch.zeros(shape, dtype=getattr(torch, info.dtype))


def hiding(mask: Tensor) -> Tensor:
    """The attention bias for a mask of ones and zeros."""
    return (1 - mask) * MASKED


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, Q, H * D] to [B, H, Q, D]"""
    return torch.unflatten(x, -1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, *, causal: bool = False
) -> Tensor:
    """query: [B, Q, H * D]; keys, values: [B, H / group, T, D]; bias: as [B, H, Q, T]."""
    heads = split_heads(query, query.shape[2] // keys.shape[3])
    grouped = heads.shape[1] != keys.shape[1]
    mixed = functional.scaled_dot_product_attention(
        heads, keys, values, attn_mask=bias, is_causal=causal, enable_gqa=grouped
    )
    return mixed.transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    """Takes queries, keys and values side by side, and with them a `rotation` [B, Q, D] if it has
    rotary positions: cosines, then sines, for the pairs of channels (d, d + D / 2)."""

    heads: int
    key_heads: int

    def split(self, qkv: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        size = qkv.shape[2] // (self.heads + 2 * self.key_heads)
        widths = [self.heads * size, self.key_heads * size, self.key_heads * size]
        query, keys, values = qkv.split(widths, dim=-1)
        if rotation is not None:
            query, keys = self.rotate(query, rotation), self.rotate(keys, rotation)
        return query, keys, values

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        size = rotation.shape[2]
        cos, sin = rotation[:, :, None].chunk(2, dim=-1)
        a, b = torch.unflatten(x, -1, (x.shape[2] // size, size)).chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(2)


class Attention(SelfAttention):
    """Every position attends to every other, or if causal, to those up to itself.

    fixed: keys and values [G, H * D] that come before them. It then takes one row only.
    """

    def __init__(
        self, heads: int, *, causal: bool = False, fixed: tuple[Tensor, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.heads = self.key_heads = heads
        self.causal = causal
        self.quantized = False
        self.fixed_keys = fixed and frozen(fixed[0][None])
        self.fixed_values = fixed and frozen(fixed[1][None])

    def forward(
        self, qkv: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """qkv: [B, T, 3 * H * D]; bias: broadcasts to [B, H, T, G + T], added to the scores."""
        query, *others = self.split(qkv, rotation)
        keys, values = (split_heads(x, self.heads) for x in others)
        return attend(query, keys, values, bias, causal=self.causal)

    def suits_int8(self, qkv: Tensor, rotation: Tensor | None, bias: Tensor | None) -> bool:
        """Whether csrc/int8_attention.h may run it. Its rounding is too slight to model here."""
        by_slot = bias is None or (isinstance(bias.shape[2], int) and bias.shape[:3] == (1, 1, 1))
        whole_vectors = qkv.shape[2] // 3 % (8 * self.heads) == 0
        return self.quantized and not self.causal and rotation is None and by_slot and whole_vectors

    def split(self, qkv: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, values = super().split(qkv, rotation)
        if self.fixed_keys is None or self.fixed_values is None:
            return query, keys, values
        keys = torch.cat([self.fixed_keys, keys], dim=1)
        return query, keys, torch.cat([self.fixed_values, values], dim=1)


class ByPosition(nn.Module):
    """Scores [B, H, T, 2 * T + 1] for the distances T down to -T, as [B, H, T, T] for positions."""

    def forward(self, x: Tensor) -> Tensor:
        count = x.shape[2]
        # Read in rows one shorter, each query's row starts at its distance to the first position.
        skewed = x.flatten(2).narrow(2, count, 2 * count * count)
        return torch.unflatten(skewed, 2, (count, 2 * count))[..., :count]


class StatefulAttention(nn.Module):
    def __init__(self, name: str, info: StateInfo) -> None:
        super().__init__()
        self.keys = StateTensor(f"{name}_keys", info)
        self.values = StateTensor(f"{name}_values", info)
        self.heads = self.key_heads = info.heads


def state_of(module: nn.Module) -> list[StateTensor]:
    stateful = (layer for layer in module.modules() if isinstance(layer, StatefulAttention))
    return [tensor for layer in stateful for tensor in (layer.keys, layer.values)]


class CachedAttention(StatefulAttention, SelfAttention):
    """Causal attention that first writes the new tokens into its cache.

    heads: of the queries, if several share each of the cache's.
    """

    def __init__(self, name: str, info: StateInfo, heads: int | None = None) -> None:
        super().__init__(name, info)
        self.heads = heads or info.heads

    def forward(
        self, qkv: Tensor, slots: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """slots: [B, Q], consecutive within a row; bias: [1, 1, Q, slots in use]."""
        query, *new = self.split(qkv, rotation)
        rows = torch.arange(len(qkv))[:, None]
        for state, part in zip((self.keys, self.values), new, strict=True):
            state.value[rows, :, slots] = part.unflatten(-1, (self.key_heads, -1))
        used = int(slots.max()) + 1
        visible = torch.arange(used) <= slots[:, None, :, None]
        mask = visible if bias is None else bias.masked_fill(~visible, -torch.inf)
        return attend(query, self.keys.value[:, :, :used], self.values.value[:, :, :used], mask)


class MemoryAttention(StatefulAttention):
    """Attention to an encoder's output, whose keys and values one graph fills and another uses."""

    def __init__(self, name: str, info: StateInfo, projection: Linear) -> None:
        """projection: from the encoder's output to keys and values side by side."""
        super().__init__(name, info)
        self.projection: nn.Module = projection

    def fill(self, encoded: Tensor) -> None:
        self.store(self.projection(encoded))

    def store(self, projected: Tensor) -> None:
        keys, values = projected.chunk(2, dim=-1)
        self.keys.value = split_heads(keys, self.heads)
        self.values.value = split_heads(values, self.heads)

    def forward(self, query: Tensor, bias: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """query: [B, Q, H * D]; bias: [B, 1, 1, T], which masks each row past its length.

        Returns the output and the attention weights [B, H, Q, T].
        """
        keys, values = self.stored(bias.shape[-1])
        heads = split_heads(query * keys.shape[-1] ** -0.5, self.heads)
        weights = (heads @ keys.transpose(2, 3) + bias).softmax(dim=-1)
        return (weights @ values).transpose(1, 2).flatten(2), weights

    def stored(self, frames: int) -> tuple[Tensor, Tensor]:
        return self.keys.value[:, :, :frames], self.values.value[:, :, :frames]
