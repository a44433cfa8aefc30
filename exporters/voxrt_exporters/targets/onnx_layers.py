"""The shared layers as ONNX Runtime's fused operators. These forms only trace; they do not run."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.onnx import ops

from voxrt.errors import ExportError
from voxrt_exporters import int8, layers
from voxrt_exporters.layers import frozen

_SOFTMAX_OUTPUT = 2  # GroupQueryAttention's qk_output


def _fused(
    name: str, inputs: Sequence[Tensor | None], shape: Sequence[int], **attributes: int | str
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
    heads: int,
    query: Tensor,
    lengths: Tensor,
    outputs: Sequence[tuple[torch.dtype, Sequence[int]]],
    *,
    new: Tensor | None = None,
    state: tuple[Tensor, Tensor],
    bias: Tensor | None = None,
    steps: Sequence[Tensor] = (),
    **attributes: int | str,
) -> Sequence[Tensor]:
    """GroupQueryAttention: the one operator that works on caches in place, reads only the slots
    in use, and takes int8 keys and values. lengths: [B] slots in use after this step."""
    lengths = lengths.to(torch.int32)
    inputs = [query, new, new, *state, lengths - 1, lengths.amax(0)]
    if bias is not None:
        inputs += [None, None, None, bias]
    if steps:
        inputs += [None, *steps]
        attributes |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}
        attributes |= {"kv_cache_bit_width": 8}
    return ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        inputs,
        {"num_heads": heads, "kv_num_heads": heads, **attributes},
        dtypes=[dtype for dtype, _ in outputs],
        shapes=[shape for _, shape in outputs],
        version=1,
    )


def _like(*tensors: Tensor) -> list[tuple[torch.dtype, Sequence[int]]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


class Attention(layers.Attention):
    def forward(self, qkv: Tensor, fixed_bias: Tensor) -> Tensor:
        query, keys, values = qkv.chunk(3, dim=-1)
        bias = nn.functional.pad(fixed_bias, (0, qkv.shape[1])).expand(1, 1, qkv.shape[1], -1)
        keys = torch.cat([self.fixed_keys, keys], dim=1)
        values = torch.cat([self.fixed_values, values], dim=1)
        heads = {"q_num_heads": self.heads, "kv_num_heads": self.heads}
        inputs = [query, keys, values, bias]
        return ops.symbolic("Attention", inputs, {**heads}, dtype=qkv.dtype, shape=query.shape)


class CachedAttention(layers.CachedAttention):
    def forward(self, qkv: Tensor, positions: Tensor) -> Tensor:
        state = self.keys.value, self.values.value
        outputs = [(qkv.dtype, (*qkv.shape[:2], qkv.shape[2] // 3)), *_like(*state)]
        mixed, self.keys.value, self.values.value = _attention(
            self.heads, qkv, positions[:, -1] + 1, outputs, state=state
        )
        return mixed


class MemoryAttention(layers.MemoryAttention):
    def steps(self) -> Sequence[Tensor]:
        return ()

    def forward(self, query: Tensor, bias: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        rows, tokens, width = query.shape
        state = self.keys.value, self.values.value
        weights_shape = (rows, self.heads, tokens, bias.shape[1])
        mixed, self.keys.value, self.values.value, weights = _attention(
            self.heads,
            query,
            lengths,
            [*_like(query, *state), (query.dtype, weights_shape)],
            new=query.new_zeros(rows, 0, width),
            state=state,
            bias=bias[:, None, None].expand(rows, 1, tokens, -1),
            steps=self.steps(),
            causal=0,
            qk_output=_SOFTMAX_OUTPUT,
        )
        return mixed, weights


class Int8MemoryAttention(MemoryAttention, int8.Int8MemoryAttention):
    def steps(self) -> Sequence[Tensor]:
        return self.key_step, self.value_step

    def round(self, projected: Tensor) -> Tensor:
        inputs = [projected / self.step, torch.tensor(1.0), torch.tensor(0, dtype=torch.int8)]
        return ops.symbolic("QuantizeLinear", inputs, dtype=torch.int8, shape=projected.shape)


class Int8Linear(int8.Int8Linear):
    def forward(self, x: Tensor) -> Tensor:
        x = self.prepare(x)
        shape = (*x.shape[:-1], len(self.scale))
        if not self.per_row:
            return _fused(
                "DynamicQuantizeMatMul", [x, self.weight, self.scale, None, self.bias], shape
            )
        peak = x.abs().amax(-1, keepdim=True)
        step, zero = torch.tensor(1 / 127), torch.tensor(128, dtype=torch.uint8)
        # A row of zeros gives NaN here, which rounds to some integer and is multiplied by zero.
        levels = ops.symbolic(
            "QuantizeLinear", [x / peak, step, zero], dtype=zero.dtype, shape=x.shape
        )
        product = _fused(
            "MatMulIntegerToFloat", [levels, self.weight, step, self.scale, zero], shape
        )
        return product * peak + self.bias


class Int8Vocabulary(int8.Int8Vocabulary):
    def pack(self) -> None:
        """Two 4-bit levels to a byte, the first in the low half."""
        levels = (self.coarse + 8).to(torch.uint8)
        self.coarse = frozen(levels[..., 0::2] | levels[..., 1::2] << 4)

    def coarse_logits(self, x: Tensor) -> Tensor:
        return _fused(
            "MatMulNBits",
            [x, self.coarse, self.coarse_scale],
            (*x.shape[:-1], len(self.rows)),
            K=self.rows.shape[1],
            N=len(self.rows),
            bits=4,
            block_size=int8.VOCABULARY_BLOCK,
            accuracy_level=4,  # int8 activations
        )


_FORMS: dict[type[nn.Module], type[nn.Module]] = {
    layers.Attention: Attention,
    layers.CachedAttention: CachedAttention,
    layers.MemoryAttention: MemoryAttention,
    int8.Int8MemoryAttention: Int8MemoryAttention,
    int8.Int8Linear: Int8Linear,
    int8.Int8Vocabulary: Int8Vocabulary,
}


def use_onnx_forms(module: nn.Module) -> None:
    """Each form is a subclass with the same weights, so a layer just changes its class."""
    for layer in module.modules():
        if isinstance(layer, layers.StatefulAttention) and layer.keys.info.head_size % 8:
            raise ExportError(
                f"attention heads of size {layer.keys.info.head_size} cannot be exported: "
                "ONNX Runtime needs a multiple of 8"
            )
        if form := _FORMS.get(type(layer)):
            layer.__class__ = form
            if isinstance(layer, Int8Vocabulary):
                layer.pack()
