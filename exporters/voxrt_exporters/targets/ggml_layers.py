"""The shared layers as nodes of a ggml graph. These forms only trace; they do not run.

Matrices stay out of the trace. A node names each, and the file's writer asks its layer for it, so
that no more than one is in memory at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor

from voxrt.arrays import Array
from voxrt.decoding.cursor import MASKED
from voxrt_exporters import attention, layers, quantized
from voxrt_exporters.rounding import BLOCK
from voxrt_exporters.targets.tracing import Forms

_LIBRARY = torch.library.Library("voxrt", "FRAGMENT")
_LIBRARY.define("ggml(str op, Tensor[] inputs, SymInt[] sizes, str name, SymInt[] shape) -> Tensor")
_LIBRARY.impl("ggml", lambda *given: given[1][0].new_empty(given[4], dtype=torch.float32), "Meta")
NODE = torch.ops.voxrt.ggml.default
_FLOAT_TYPES = {
    torch.float32: GGMLQuantizationType.F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}


def _node(
    op: str, *inputs: Tensor, shape: Sequence[int], sizes: Sequence[int] = (), name: str = ""
) -> Tensor:
    result: Tensor = NODE(op, inputs, sizes, name, shape)
    return result


class Matrix:
    """A layer whose weight [outputs, inputs] goes into the file."""

    outputs: int
    inputs: int
    bias: Any
    key: str
    """Its name there."""

    def pack(self) -> None:
        """The weight stays where it is."""

    def file_type(self, floats: torch.dtype) -> GGMLQuantizationType:
        raise NotImplementedError

    def encoded(self, floats: torch.dtype) -> Array:
        raise NotImplementedError

    def _weight(self, user: Tensor) -> Tensor:
        shape = (self.outputs, self.inputs)
        return _node("weight", user, shape=shape, sizes=shape, name=self.key)

    def project(self, x: Tensor) -> Tensor:
        product = _node("project", x, self._weight(x), shape=(*x.shape[:-1], self.outputs))
        return product if self.bias is None else product + self.bias

    def rows(self, tokens: Tensor) -> Tensor:
        flat = tokens.flatten()
        rows = _node("rows", self._weight(flat), flat, shape=(flat.shape[0], self.inputs))
        return rows.reshape(*tokens.shape, self.inputs)


class Linear(Matrix, layers.Linear):
    def file_type(self, floats: torch.dtype) -> GGMLQuantizationType:
        return _FLOAT_TYPES[torch.float32 if self.exact else floats]

    def encoded(self, floats: torch.dtype) -> Array:
        return quants.quantize(self.matrix().contiguous().numpy(), self.file_type(floats))

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.norm(x))


class TiedVocabulary(Linear, layers.TiedVocabulary):
    def embed(self, tokens: Tensor) -> Tensor:
        return self.rows(tokens)


class QuantizedLinear(Matrix, quantized.QuantizedLinear):
    def file_type(self, floats: torch.dtype) -> GGMLQuantizationType:
        return GGMLQuantizationType.Q8_0 if self.scheme.bits == 8 else GGMLQuantizationType.Q4_0

    def encoded(self, floats: torch.dtype) -> Array:
        """Each block is its scale in half precision, then its levels. In Q4_0 they are unsigned,
        and a block's first half is in the low bits."""
        blocks = self.levels.numpy().view(np.uint8).reshape(self.outputs, -1, BLOCK)
        if self.scheme.bits == 4:
            low, high = np.split(blocks + np.uint8(8), 2, axis=2)
            blocks = low | high << 4
        scales = self.scale.half().numpy()[..., None].view(np.uint8)
        return np.concatenate([scales, blocks], axis=2).reshape(self.outputs, -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.prepare(x))


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    pass


class Gate(layers.Gate):
    def forward(self, x: Tensor) -> Tensor:
        return _node("gate", x, shape=(*x.shape[:-1], x.shape[-1] // 2))


def _attend(query: Tensor, heads: int, keys: Tensor, values: Tensor, *mask: Tensor) -> Tensor:
    split = attention.split_heads(query, heads)
    shape = (*query.shape[:2], heads, split.shape[3])
    return _node("attend", split, keys, values, *mask, shape=shape).flatten(2)


def _mask(bias: Tensor, queries: int) -> Tensor:
    shape = (*bias.shape[:2], queries, bias.shape[3])
    return _node("mask", bias, shape=shape, sizes=shape)


class Attention(attention.Attention):
    def forward(
        self, qkv: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        query, *others = self.split(qkv, rotation)
        keys, values = (attention.split_heads(x, self.heads) for x in others)
        if self.causal:
            places = torch.arange(qkv.shape[1])
            bias = (places[:, None] < places).float()[None, None] * MASKED
        masks = [] if bias is None else [_mask(bias, qkv.shape[1])]
        return _attend(query, self.heads, keys, values, *masks)


class CachedAttention(attention.CachedAttention):
    def forward(
        self, qkv: Tensor, slots: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        query, *new = self.split(qkv, rotation)
        keys, values = (
            _node(
                "write",
                state,
                attention.split_heads(part, self.key_heads),
                slots,
                shape=state.shape,
            )
            for state, part in zip((self.keys.value, self.values.value), new, strict=True)
        )
        given: list[Any] = [slots] if bias is None else [slots, bias]
        visible = _node("visible", *given, shape=(), sizes=[self.keys.info.capacity])
        return _attend(query, self.heads, keys, values, visible)


class MemoryAttention(attention.MemoryAttention):
    def store(self, projected: Tensor) -> None:
        for state, part in zip((self.keys, self.values), projected.chunk(2, dim=-1), strict=True):
            state.value = _node(
                "fill", state.value, attention.split_heads(part, self.heads), shape=()
            )

    def forward(self, query: Tensor, bias: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The weights are worked out apart, which costs nothing in a layer that drops them."""
        keys, frames = self.keys.value, bias.shape[3]
        mixed = _attend(query, self.heads, keys, self.values.value, _mask(bias, query.shape[1]))
        split = attention.split_heads(query * keys.shape[3] ** -0.5, self.heads)
        scores = _node("scores", split, keys, shape=(*split.shape[:3], frames), sizes=[frames])
        return mixed, (scores + bias).softmax(dim=-1)


FORMS: Forms = {
    layers.Linear: Linear,
    layers.TiedVocabulary: TiedVocabulary,
    layers.Gate: Gate,
    quantized.QuantizedLinear: QuantizedLinear,
    quantized.QuantizedVocabulary: QuantizedVocabulary,
    attention.Attention: Attention,
    attention.CachedAttention: CachedAttention,
    attention.MemoryAttention: MemoryAttention,
}
