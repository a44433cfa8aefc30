"""The shared layers as ONNX Runtime's fused operators. These forms only trace; they do not run."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.onnx import ops

from voxrt_exporters import attention, layers, quantized
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.targets.onnx_functions import SOFTMAX_OUTPUT
from voxrt_exporters.targets.onnx_panels import Panels
from voxrt_exporters.targets.tracing import Forms

Outputs: TypeAlias = Sequence[tuple[torch.dtype, Sequence[int]]]


def _fused(
    name: str, inputs: Sequence[Tensor | None], shape: Sequence[int], **attributes: float | str
) -> Tensor:
    return ops.symbolic(
        f"com.microsoft::{name}",
        inputs,
        dict(attributes),
        dtype=torch.float32,
        shape=shape,
        version=1,
    )


def _own(
    name: str, inputs: Sequence[Tensor], outputs: Outputs, heads: int, **more: list[int]
) -> Sequence[Tensor]:
    dtypes, shapes = zip(*outputs, strict=True)
    return ops.symbolic_multi_out(
        f"voxrt::{name}", inputs, {"heads": heads, **more}, dtypes=dtypes, shapes=shapes, version=1
    )


def _attention(
    layer: attention.StatefulAttention,
    query: Tensor,
    lengths: Tensor,
    outputs: Outputs,
    *,
    new: Sequence[Tensor | None],
    bias: Tensor | None = None,
    **attributes: int | str,
) -> Sequence[Tensor]:
    """GroupQueryAttention: the one operator that works on caches in place, and reads only the
    slots in use. lengths: [B] slots in use after this step."""
    lengths = lengths.to(torch.int32)
    inputs = [query, *new, layer.keys.value, layer.values.value, lengths - 1, lengths.amax(0)]
    if bias is not None:
        inputs += [None, None, None, bias]
    return ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        inputs,
        {"num_heads": layer.heads, "kv_num_heads": layer.keys.info.heads, **attributes},
        dtypes=[dtype for dtype, _ in outputs],
        shapes=[shape for _, shape in outputs],
        version=1,
    )


def _like(*tensors: Tensor) -> Outputs:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


class _Rotating(attention.SelfAttention):
    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        inputs, heads = [x, *rotation.chunk(2, dim=-1)], x.shape[2] // rotation.shape[2]
        return ops.symbolic(
            "RotaryEmbedding", inputs, {"num_heads": heads}, dtype=x.dtype, shape=x.shape
        )


class Attention(attention.Attention, _Rotating):
    def forward(
        self, qkv: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if self.suits_int8(qkv, rotation, bias):
            rows, tokens, width = *qkv.shape[:2], qkv.shape[2] // 3
            none = qkv.new_zeros(1, 0, width)
            fixed = [none if x is None else x for x in (self.fixed_keys, self.fixed_values)]
            by_slot = qkv.new_zeros(1, fixed[0].shape[1] + tokens) if bias is None else bias[0, 0]
            outputs = [(qkv.dtype, (rows, tokens, width))]
            return _own("Int8Attention", [qkv, *fixed, by_slot], outputs, self.heads)[0]
        inputs = [*self.split(qkv, rotation)]
        if bias is not None:
            inputs.append(bias.expand(-1, -1, qkv.shape[1], -1))
        settings = {"q_num_heads": self.heads, "kv_num_heads": self.heads}
        settings["is_causal"] = int(self.causal)
        shape = inputs[0].shape
        return ops.symbolic("Attention", inputs, {**settings}, dtype=qkv.dtype, shape=shape)


class CachedAttention(attention.CachedAttention, _Rotating):
    def forward(
        self, qkv: Tensor, slots: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        shape = (*qkv.shape[:2], self.heads * self.keys.info.head_size)
        state = self.keys.value, self.values.value
        outputs = [(qkv.dtype, shape), *_like(*state)]
        if rotation is None and bias is None and self.heads == self.key_heads:
            results = _own("CachedAttention", [qkv, *state, slots], outputs, self.heads)
        else:
            query, *new = self.split(qkv, rotation)
            results = _attention(self, query, slots[:, -1] + 1, outputs, new=new, bias=bias)
        mixed, self.keys.value, self.values.value = results
        return mixed


class MemoryAttention(attention.MemoryAttention):
    def forward(self, query: Tensor, bias: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        rows, tokens, width = query.shape
        state = self.keys.value, self.values.value
        weights_shape = (rows, self.heads, tokens, bias.shape[3])
        mixed, self.keys.value, self.values.value, weights = _attention(
            self,
            query,
            lengths,
            [*_like(query, *state), (query.dtype, weights_shape)],
            new=[query.new_zeros(rows, 0, width)] * 2,
            bias=bias.expand(rows, 1, tokens, -1),
            causal=0,
            qk_output=SOFTMAX_OUTPUT,
        )
        return mixed, weights


class Int8MemoryAttention(quantized.Int8MemoryAttention):
    def forward(self, query: Tensor, bias: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        same = query, self.keys.value, self.values.value
        weights_shape = (query.shape[0], self.heads, query.shape[1], bias.shape[3])
        mixed, self.keys.value, self.values.value, weights = _own(
            "Int8MemoryAttention",
            [*same, self.step, bias, lengths],
            [*_like(*same), (query.dtype, weights_shape)],
            self.heads,
        )
        return mixed, weights

    def fill(self, encoded: Tensor) -> None:
        size, inputs = self.keys.info.head_size, [self.projection(encoded), self.step]
        outputs = [(torch.int8, (1, self.heads, encoded.shape[1], size))] * 2
        self.keys.value, self.values.value = _own(
            "Int8Memory", inputs, outputs, self.heads, shape=[0, 0, -1, size]
        )


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return _fused("QuickGelu", [input], input.shape, alpha=1.0)


class Gate(layers.Gate):
    def forward(self, x: Tensor) -> Tensor:
        gate, passed = x.chunk(2, dim=-1)
        return _fused("QuickGelu", [gate], gate.shape, alpha=1.0) * passed


class TiedVocabulary(layers.TiedVocabulary):
    def forward(self, x: Tensor) -> Tensor:
        """MatMul would need a second copy of the table, transposed."""
        rows = self.norm(x).flatten(0, -2)
        inputs, shape = [rows, self.matrix(), self.bias], (rows.shape[0], self.outputs)
        logits = ops.symbolic("Gemm", inputs, {"transB": 1}, dtype=x.dtype, shape=shape)
        return logits.reshape(*x.shape[:-1], self.outputs)


class QuantizedLinear(quantized.QuantizedLinear):
    def pack(self) -> None:
        self.panels = Panels(self.levels, self.scale, self.bias, self.scheme)
        del self.levels, self.scale, self.bias

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.norm, nn.GELU) and self.scheme.activations == "tensor":
            return self.panels.project(x, self.input_scale)
        return self.panels.project(self.prepare(x))


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    def rows(self, tokens: Tensor) -> Tensor:
        return self.panels.rows(tokens.flatten()).reshape(*tokens.shape, self.inputs)


class RescoredVocabulary(quantized.RescoredVocabulary):
    def pack(self) -> None:
        scheme = Scheme(bits=4, activations="block", activation_block=quantized.COARSE_BLOCK)
        levels = self.coarse[:, : self.inputs]
        self.panels = Panels(levels, self.coarse_scale, None, scheme)
        del self.coarse, self.coarse_scale

    def coarse_logits(self, x: Tensor) -> Tensor:
        return self.panels.project(x)


FORMS: Forms = {
    nn.SiLU: SiLU,
    layers.Gate: Gate,
    layers.TiedVocabulary: TiedVocabulary,
    attention.Attention: Attention,
    attention.CachedAttention: CachedAttention,
    attention.MemoryAttention: MemoryAttention,
    quantized.Int8MemoryAttention: Int8MemoryAttention,
    quantized.QuantizedLinear: QuantizedLinear,
    quantized.QuantizedVocabulary: QuantizedVocabulary,
    quantized.RescoredVocabulary: RescoredVocabulary,
}
