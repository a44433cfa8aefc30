"""The shared layers as ONNX Runtime's fused operators. These forms only trace; they do not run."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.onnx import ops

from voxrt_exporters import attention, layers, quantized
from voxrt_exporters.layers import frozen
from voxrt_exporters.targets.onnx_functions import SOFTMAX_OUTPUT
from voxrt_exporters.targets.onnx_panels import Panels
from voxrt_exporters.targets.tracing import Forms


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


def _attention(
    layer: attention.StatefulAttention,
    query: Tensor,
    lengths: Tensor,
    outputs: Sequence[tuple[torch.dtype, Sequence[int]]],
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


def _like(*tensors: Tensor) -> list[tuple[torch.dtype, Sequence[int]]]:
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
        inputs = [*self.split(qkv, rotation)]
        if self.suits_int16(qkv, rotation, bias):
            by_slot = qkv.new_zeros(1, inputs[1].shape[1]) if bias is None else bias[0, 0]
            return ops.symbolic(
                "voxrt::Int16Attention",
                [*inputs, by_slot],
                {"heads": self.heads},
                dtype=qkv.dtype,
                shape=inputs[0].shape,
                version=1,
            )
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
        query, *new = (qkv, None, None) if rotation is None else self.split(qkv, rotation)
        assert query is not None
        shape = (*qkv.shape[:2], self.heads * self.keys.info.head_size)
        outputs = [(qkv.dtype, shape), *_like(self.keys.value, self.values.value)]
        mixed, self.keys.value, self.values.value = _attention(
            self, query, slots[:, -1] + 1, outputs, new=new, bias=bias
        )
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
        mixed, self.keys.value, self.values.value, weights = ops.symbolic_multi_out(
            "voxrt::Int8MemoryAttention",
            [*same, self.step, bias, lengths],
            {"heads": self.heads},
            dtypes=[*(x.dtype for x in same), query.dtype],
            shapes=[*(x.shape for x in same), weights_shape],
            version=1,
        )
        return mixed, weights

    def round(self, projected: Tensor) -> Tensor:
        inputs = [projected / self.step, torch.tensor(1.0), torch.tensor(0, dtype=torch.int8)]
        return ops.symbolic("QuantizeLinear", inputs, dtype=torch.int8, shape=projected.shape)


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
        if self.scheme.activations == "tensor":
            self.levels, self.scale = frozen(self.levels.T.contiguous()), frozen(self.scale[:, 0])
        else:
            block = self.scheme.activation_block if self.scheme.activations == "block" else None
            self.panels = Panels(self.levels, self.scale, self.bias, self.scheme.bits or 8, block)
            del self.levels, self.scale, self.bias

    def forward(self, x: Tensor) -> Tensor:
        x = self.prepare(x)
        if self.scheme.activations != "tensor":
            return self.panels.project(x)
        inputs = [x, self.levels, self.scale, None, self.bias]
        return _fused("DynamicQuantizeMatMul", inputs, (*x.shape[:-1], self.outputs))


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    def rows(self, tokens: Tensor) -> Tensor:
        return self.panels.rows(tokens.flatten()).reshape(*tokens.shape, self.inputs)


class RescoredVocabulary(quantized.RescoredVocabulary):
    def pack(self) -> None:
        levels = self.coarse[:, : self.inputs]
        self.panels = Panels(levels, self.coarse_scale, None, 4, quantized.COARSE_BLOCK)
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
