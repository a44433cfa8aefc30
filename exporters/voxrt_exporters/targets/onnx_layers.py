"""The shared layers as ONNX Runtime's fused operators. These forms only trace; they do not run."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx import ops

from voxrt_exporters import attention, layers, quantized
from voxrt_exporters.layers import frozen
from voxrt_exporters.rounding import in_blocks
from voxrt_exporters.targets.onnx_functions import SOFTMAX_OUTPUT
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


def _blocks(levels: Tensor, bits: int, block: int) -> Tensor:
    """MatMulNBits' layout: unsigned, and two 4-bit levels to a byte, the first in the low half."""
    unsigned: Tensor = in_blocks(levels, block).view(torch.uint8) + 2 ** (bits - 1)
    return unsigned if bits == 8 else unsigned[..., 0::2] | unsigned[..., 1::2] << 4


def _by_blocks(x: Tensor, blocks: Tensor, scale: Tensor, bias: Tensor | None, block: int) -> Tensor:
    return _fused(
        "MatMulNBits",
        [x, blocks, scale] if bias is None else [x, blocks, scale, None, None, bias],
        (*x.shape[:-1], len(blocks)),
        K=x.shape[-1],
        N=len(blocks),
        bits=8 * blocks.shape[2] // block,
        block_size=block,
        accuracy_level=4,  # int8 activations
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
        if self.scheme.activations == "block":
            blocks = _blocks(self.levels, self.scheme.bits or 8, self.scheme.activation_block)
            self.levels = frozen(blocks)
            self.scale = frozen(self.scale.expand(blocks.shape[:2]).contiguous())
        else:
            self.levels, self.scale = frozen(self.levels.T.contiguous()), frozen(self.scale[:, 0])

    def forward(self, x: Tensor) -> Tensor:
        x = self.prepare(x)
        shape = (*x.shape[:-1], self.outputs)
        if self.scheme.activations == "block":
            return _by_blocks(x, self.levels, self.scale, self.bias, self.scheme.activation_block)
        if self.scheme.activations == "tensor":
            return _fused(
                "DynamicQuantizeMatMul", [x, self.levels, self.scale, None, self.bias], shape
            )
        peak = x.abs().amax(-1, keepdim=True)
        step, zero = torch.tensor(1 / 127), torch.tensor(128, dtype=torch.uint8)
        # A row of zeros gives NaN here, which rounds to some integer and is multiplied by zero.
        levels = ops.symbolic(
            "QuantizeLinear", [x / peak, step, zero], dtype=zero.dtype, shape=x.shape
        )
        product = _fused(
            "MatMulIntegerToFloat", [levels, self.levels, step, self.scale, zero], shape
        )
        return product * peak if self.bias is None else product * peak + self.bias


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    def rows(self, tokens: Tensor) -> Tensor:
        """From the same packed table as the scores, so that it is stored once."""
        flat = tokens.flatten()
        if self.scheme.activations == "block":
            levels = self.levels.index_select(0, flat).float() - 128
            rows = levels * functional.embedding(flat, self.scale)[..., None]
            rows = rows.flatten(1)[:, : self.inputs]
        else:
            rows = (self.levels.index_select(1, flat).float() * self.scale.index_select(0, flat)).T
        return rows.reshape(*tokens.shape, self.inputs)


class RescoredVocabulary(quantized.RescoredVocabulary):
    def pack(self) -> None:
        self.coarse = frozen(_blocks(self.coarse, 4, quantized.COARSE_BLOCK))

    def coarse_logits(self, x: Tensor) -> Tensor:
        return _by_blocks(x, self.coarse, self.coarse_scale, None, quantized.COARSE_BLOCK)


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
