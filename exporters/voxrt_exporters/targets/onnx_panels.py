"""Quantized weights in the layout of csrc/projection.h, which reads them where they are mapped."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx import ops

from voxrt_exporters.layers import frozen
from voxrt_exporters.rounding import Scheme, in_blocks

PANEL, WORD = 64, 4


def _in_panels(x: Tensor) -> Tensor:
    """[N, ...] as [panels, PANEL, ...]."""
    padding = x.new_zeros(-len(x) % PANEL, *x.shape[1:])
    return torch.unflatten(torch.cat([x, padding]), 0, (-1, PANEL))


def _by_block(x: Tensor) -> Tensor:
    """[N, blocks] as [panels, blocks, PANEL]."""
    return frozen(_in_panels(x).mT.contiguous())


class Panels(nn.Module):
    def __init__(self, levels: Tensor, scale: Tensor, bias: Tensor | None, scheme: Scheme) -> None:
        super().__init__()
        self.outputs, self.inputs = levels.shape
        self._operator = f"{scheme.activations.title()}Projection"
        # The kernel needs only `bits`. The rest is for the operators that stand in for it.
        self._settings: dict[str, Any] = {"bits": scheme.bits}
        self.sums: Tensor | None = None
        if scheme.activations == "block":
            packed = in_blocks(levels, scheme.activation_block).view(torch.uint8)
            packed = packed + (8 if scheme.bits == 4 else 128)
            if scheme.bits == 4:
                packed = packed[..., 0::2] | packed[..., 1::2] << 4
            self._settings |= {"K": self.inputs, "N": self.outputs}
            self._settings["block_size"] = scheme.activation_block
            self._settings["shape"] = [-1, *packed.shape[1:]]
        else:
            assert scheme.paired
            packed = in_blocks(levels, self.inputs + -self.inputs % WORD)
            self.sums = _by_block(packed.sum(-1, dtype=torch.int32))
            self._settings["shape"] = [self.inputs, self.outputs]
        words = torch.unflatten(_in_panels(packed), -1, (-1, WORD))
        self.levels = frozen(words.permute(0, 2, 3, 1, 4).contiguous())
        self.scale = _by_block(scale.expand(packed.shape[:2]))
        self.bias = frozen(torch.zeros(self.outputs) if bias is None else bias)

    def project(self, x: Tensor, gelu_scales: Tensor | None = None) -> Tensor:
        """gelu_scales: for a scheme by tensor, project gelu(x) times these."""
        given = x, self.levels, self.scale, self.bias, self.sums, gelu_scales
        name = f"voxrt::{'' if gelu_scales is None else 'Gelu'}{self._operator}"
        inputs, shape = [y for y in given if y is not None], (*x.shape[:-1], self.outputs)
        return ops.symbolic(name, inputs, self._settings, dtype=x.dtype, shape=shape, version=1)

    def rows(self, outputs: Tensor) -> Tensor:
        """The weights of some outputs, if they have 8 bits, so that a tied table is stored once."""
        panels, places = outputs // PANEL, outputs % PANEL
        levels, scale = self.levels.index_select(0, panels), self.scale.index_select(0, panels)
        levels = levels.gather(3, places.view(-1, 1, 1, 1, 1).expand_as(levels[:, :, :, :1]))
        scale = scale.gather(2, places.view(-1, 1, 1).expand_as(scale[:, :, :1]))
        zero = 0 if levels.is_signed() else 128
        return ((levels.flatten(2).float() - zero) * scale).flatten(1)[:, : self.inputs]
