"""Quantized weights in the layout of csrc/projection.h, which reads them where they are mapped."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx import ops

from voxrt_exporters.layers import frozen
from voxrt_exporters.rounding import in_blocks

PANEL, WORD = 64, 4


def _in_panels(x: Tensor) -> Tensor:
    """[N, ...] as [panels, PANEL, ...]."""
    padding = x.new_zeros(-len(x) % PANEL, *x.shape[1:])
    return torch.unflatten(torch.cat([x, padding]), 0, (-1, PANEL))


class Panels(nn.Module):
    def __init__(
        self, levels: Tensor, scale: Tensor, bias: Tensor | None, bits: int, block: int | None
    ) -> None:
        """block: how many inputs are rounded with one step, or None for a whole row."""
        super().__init__()
        self.outputs, self.inputs = levels.shape
        whole = self.inputs + -self.inputs % WORD
        packed = in_blocks(levels, block or whole).view(torch.uint8) + 2 ** (bits - 1)
        if bits == 4:
            packed = packed[..., 0::2] | packed[..., 1::2] << 4
        words = torch.unflatten(_in_panels(packed), -1, (-1, WORD))
        self.levels = frozen(words.permute(0, 2, 3, 1, 4).contiguous())
        self.scale = frozen(_in_panels(scale.expand(packed.shape[:2])).mT.contiguous())
        self.bias = frozen(torch.zeros(self.outputs) if bias is None else bias)
        # The kernel needs only `bits`. The rest is for the operators that stand in for it.
        self._operator = "voxrt::BlockProjection" if block else "voxrt::RowProjection"
        self._settings: dict[str, Any] = {"bits": bits, "shape": [self.inputs, self.outputs]}
        if block:
            self._settings |= {"block_size": block, "K": self.inputs, "N": self.outputs}
            self._settings["shape"] = [-1, *packed.shape[1:]]

    def project(self, x: Tensor) -> Tensor:
        inputs, shape = [x, self.levels, self.scale, self.bias], (*x.shape[:-1], self.outputs)
        return ops.symbolic(
            self._operator, inputs, self._settings, dtype=x.dtype, shape=shape, version=1
        )

    def rows(self, outputs: Tensor) -> Tensor:
        """The weights of some outputs, if they have 8 bits, so that a tied table is stored once."""
        panels, places = outputs // PANEL, outputs % PANEL
        levels, scale = self.levels.index_select(0, panels), self.scale.index_select(0, panels)
        levels = levels.gather(3, places.view(-1, 1, 1, 1, 1).expand_as(levels[:, :, :, :1]))
        scale = scale.gather(2, places.view(-1, 1, 1).expand_as(scale[:, :, :1]))
        return ((levels.flatten(2).float() - 128) * scale).flatten(1)[:, : self.inputs]
