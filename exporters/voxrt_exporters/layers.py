"""The layers that families are built from. Each target supplies its own form of them.

The code here is their meaning: plain torch, which calibration and the parity check run.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt.manifest import StateInfo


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


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)


class Linear(nn.Module):
    """A projection, with the norm that feeds only it, so that a target can fold one into the other.

    weight: [out, in].
    exact: keep it in float, because it is small or sensitive.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        *,
        norm: nn.Module | None = None,
        exact: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        self.weight = frozen(weight)
        self.bias = None if bias is None else frozen(bias)
        self.norm = norm or nn.Identity()
        self.exact = exact

    def matrix(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.norm(x), self.matrix(), self.bias)


class TiedVocabulary(Linear):
    """One table [V, W] that scores tokens and embeds them."""

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.matrix())


class Conv3(nn.Module):
    """A convolution of width 3 over time, [B, F, in] to [B, F / stride, out], as a projection."""

    def __init__(self, weight: Tensor, bias: Tensor, stride: int, *, exact: bool = False) -> None:
        super().__init__()
        self.projection = Linear(weight.transpose(1, 2).flatten(1), bias, exact=exact)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, 1, 1))
        taps = [padded[:, : -2 : self.stride], x[:, :: self.stride], padded[:, 2 :: self.stride]]
        projected: Tensor = self.projection(torch.cat(taps, dim=-1))
        return projected


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, Q, H * D] to [B, H, Q, D]"""
    return torch.unflatten(x, -1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """query: [B, Q, H * D]; keys, values: [B, H, T, D]; bias: broadcasts to [B, H, Q, T]."""
    heads = split_heads(query, keys.shape[1])
    mixed = functional.scaled_dot_product_attention(heads, keys, values, attn_mask=bias)
    return mixed.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Every frame attends to some fixed keys and values [G, H * D], and to every frame."""

    def __init__(self, heads: int, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.heads = heads
        self.fixed_keys, self.fixed_values = frozen(keys[None]), frozen(values[None])

    def forward(self, qkv: Tensor, bias: Tensor) -> Tensor:
        """qkv: [1, T, 3 * H * D]; bias: [1, 1, 1, G + T], added to the scores."""
        query, keys, values = self.split(qkv)
        return attend(query, split_heads(keys, self.heads), split_heads(values, self.heads), bias)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, values = qkv.chunk(3, dim=-1)
        keys = torch.cat([self.fixed_keys, keys], dim=1)
        return query, keys, torch.cat([self.fixed_values, values], dim=1)


class StatefulAttention(nn.Module):
    def __init__(self, name: str, info: StateInfo) -> None:
        super().__init__()
        self.keys = StateTensor(f"{name}_keys", info)
        self.values = StateTensor(f"{name}_values", info)
        self.heads = info.heads


class CachedAttention(StatefulAttention):
    """Causal attention that first writes the new tokens into its cache."""

    def forward(self, qkv: Tensor, slots: Tensor) -> Tensor:
        """qkv: [B, Q, 3 * H * D]; slots: [B, Q], consecutive within a row."""
        query, *new = qkv.chunk(3, dim=-1)
        rows = torch.arange(len(qkv))[:, None]
        for state, part in zip((self.keys, self.values), new, strict=True):
            state.value[rows, :, slots] = part.unflatten(-1, (self.heads, -1))
        used = int(slots.max()) + 1
        visible = torch.arange(used) <= slots[:, None, :, None]
        return attend(query, self.keys.value[:, :, :used], self.values.value[:, :, :used], visible)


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


def replace_layers(
    root: nn.Module, form: Callable[[nn.Module], nn.Module | None], done: dict[nn.Module, nn.Module]
) -> None:
    """Swap in `form(layer)` wherever that is not None, innermost first.

    done: the swaps so far. Pass the same dict for graphs that share layers.
    """
    for name, layer in root.named_children():
        if layer not in done:
            replace_layers(layer, form, done)
            done[layer] = form(layer) or layer
        setattr(root, name, done[layer])
