"""The FastConformer encoder, built from the shared layers over a transformers ParakeetEncoder.

Frames past `lengths` are zeroed before each convolution, as its own padding would be, and hidden
from attention. So padding changes nothing, and the result is that of NVIDIA's masked subsampling
and of Bodhan's unmasked one alike.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt_exporters.attention import Attention, ByPosition, hiding, split_heads
from voxrt_exporters.layers import Linear, frozen, length_mask, linear
from voxrt_exporters.weights import derived


def _half_feed_forward(source: Any, norm: nn.Module) -> nn.Module:
    return nn.Sequential(
        linear(source.linear1, norm=norm), nn.SiLU(), linear(source.linear2, times=0.5)
    )


class RelativeAttention(nn.Module):
    """Transformer-XL's attention: plain attention, under a bias from each query and distance."""

    def __init__(self, source: Any, norm: nn.Module, distances: Tensor) -> None:
        """distances: [1, 2 * T + 1, W] the encodings of T down to -T, for the longest T."""
        super().__init__()
        heads, size = source.bias_u.shape
        self.qkv = linear(source.q_proj, source.k_proj, source.v_proj, norm=norm)
        shift = functional.pad(source.bias_u.flatten(), (0, 2 * heads * size))
        self.qkv.bias = frozen(shift if self.qkv.bias is None else self.qkv.bias + shift)
        self.other_shift = frozen((source.bias_v - source.bias_u).flatten())
        keys = split_heads(source.relative_k_proj(distances), heads) * size**-0.5
        self.distance_keys = frozen(keys.contiguous())
        self.by_position = ByPosition()
        self.attention, self.out = Attention(heads), linear(source.o_proj)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        qkv, frames, centre = self.qkv(x), x.shape[1], self.distance_keys.shape[2] // 2
        query = split_heads(
            qkv[..., : len(self.other_shift)] + self.other_shift, self.attention.heads
        )
        keys = self.distance_keys[:, :, centre - frames : centre + frames + 1]
        by_frame = self.by_position(query @ keys.transpose(2, 3))
        mixed: Tensor = self.out(self.attention(qkv, bias=by_frame + bias))
        return mixed


class Convolution(nn.Module):
    def __init__(self, source: Any, norm: nn.Module) -> None:
        super().__init__()
        self.widen, self.out = (
            linear(source.pointwise_conv1, norm=norm),
            linear(source.pointwise_conv2),
        )
        self.depthwise = nn.utils.fuse_conv_bn_eval(source.depthwise_conv, source.norm)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        passed, gate = self.widen(x).chunk(2, dim=-1)
        mixed = self.depthwise((passed * gate.sigmoid() * mask).transpose(1, 2)).transpose(1, 2)
        result: Tensor = self.out(functional.silu(mixed))
        return result


class Block(nn.Module):
    def __init__(self, source: Any, distances: Tensor) -> None:
        super().__init__()
        self.first = _half_feed_forward(source.feed_forward1, source.norm_feed_forward1)
        self.attention = RelativeAttention(source.self_attn, source.norm_self_att, distances)
        self.convolution = Convolution(source.conv, source.norm_conv)
        self.second = _half_feed_forward(source.feed_forward2, source.norm_feed_forward2)
        self.norm = source.norm_out

    def forward(self, x: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
        x = x + self.first(x)
        x = x + self.attention(x, bias)
        x = x + self.convolution(x, mask)
        normed: Tensor = self.norm(x + self.second(x))
        return normed


class Conformer(nn.Module):
    def __init__(self, source: Any, frames: int) -> None:
        super().__init__()
        self.subsampling = source.subsampling.layers
        last, scale = source.subsampling.linear, source.input_scale
        self.project = Linear(
            derived(lambda w: w * scale, last.weight), last.bias * scale, exact=True
        )
        distances = source.encode_positions(torch.zeros(1, frames + 1, 1))
        self.blocks = nn.ModuleList(Block(layer, distances) for layer in source.layers)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor]:
        x, step = features[:, None], 1
        for layer in self.subsampling:
            if isinstance(layer, nn.Conv2d) and layer.stride[0] > 1:
                x = x * length_mask(lengths, x.shape[2], step)[:, None, :, None]
                step *= layer.stride[0]
            x = layer(x)
        x = self.project(x.transpose(1, 2).flatten(2))
        mask = length_mask(lengths, x.shape[1], step)
        mask, bias = mask[..., None], hiding(mask)[:, None, None]
        for block in self.blocks:
            x = block(x, mask, bias)
        return (x,)
