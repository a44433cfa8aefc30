"""The shared layers for ExecuTorch. These forms only trace; they do not run.

Projections take the pattern that XNNPACK recognises. Attention goes to voxrt's own operators in
csrc/executorch/kernels.cpp: decomposed, it is ten times slower, and upstream's fused operator
links to torch.
"""

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from torch import Tensor
from torch.nn import functional

from voxrt_exporters import attention, layers, quantized
from voxrt_exporters.rounding import BLOCK
from voxrt_exporters.targets.tracing import Forms

_LIBRARY = torch.library.Library("voxrt", "FRAGMENT")
# A memory is declared as written even where it is only read, or it would be saved as a constant.
_STATE = "Tensor(a!) keys, Tensor(b!) values"


def _declare(name: str, arguments: str, results: str, shapes: object) -> None:
    """ExecuTorch runs the variant of an operator that is given its outputs."""
    outs = [f"Tensor({letter}!)" for letter in results]
    given = ", ".join(f"{out} {letter}" for out, letter in zip(outs, results, strict=True))
    _LIBRARY.define(f"{name}({arguments}) -> ({', '.join('Tensor' for _ in outs)})")
    _LIBRARY.define(f"{name}.out({arguments}, *, {given}) -> ({', '.join(outs)})")
    _LIBRARY.impl(name, shapes, "Meta")


_declare(
    "attention",
    "Tensor qkv, int heads, bool causal, Tensor? fixed_keys, Tensor? fixed_values, "
    "Tensor? rotation, Tensor? bias, bool int8",
    "o",
    lambda qkv, *_: qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3),
)
_declare(
    "cached_attention",
    f"Tensor qkv, int heads, {_STATE}, Tensor slots, Tensor? rotation, Tensor? bias",
    "o",
    lambda qkv, heads, keys, *_: qkv.new_empty(*qkv.shape[:2], heads * keys.shape[3]),
)
_declare("store", f"Tensor projected, {_STATE}, Tensor? steps", "o", lambda x, *_: x.new_empty(1))
_declare(
    "memory_attention",
    f"Tensor query, {_STATE}, Tensor? steps, Tensor bias, Tensor lengths",
    "ow",
    lambda query, keys, _, __, bias, ___: (
        torch.empty_like(query),
        query.new_empty(query.shape[0], keys.shape[1], query.shape[1], bias.shape[3]),
    ),
)
_declare(
    "rms_norm", "Tensor x, Tensor weight, float epsilon", "o", lambda x, *_: x.new_empty(x.shape)
)
_declare("gate", "Tensor x", "o", lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2))
_declare("by_position", "Tensor x", "o", lambda x: x.new_empty(*x.shape[:3], x.shape[2]))
_own, _quantized = torch.ops.voxrt, torch.ops.quantized_decomposed


class RMSNorm(layers.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        normed: Tensor = _own.rms_norm(x, self.weight, self.epsilon)
        return normed


class Gate(layers.Gate):
    def forward(self, x: Tensor) -> Tensor:
        gated: Tensor = _own.gate(x)
        return gated


class ByPosition(attention.ByPosition):
    def forward(self, x: Tensor) -> Tensor:
        """executorch 1.5 plans too little memory for a size that is quadratic in an axis."""
        scores: Tensor = _own.by_position(x)
        return scores


class Attention(attention.Attention):
    def forward(
        self, qkv: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        fixed = self.fixed_keys, self.fixed_values
        int8 = self.suits_int8(qkv, rotation, bias)
        mixed: Tensor = _own.attention(qkv, self.heads, self.causal, *fixed, rotation, bias, int8)
        return mixed


class CachedAttention(attention.CachedAttention):
    def forward(
        self, qkv: Tensor, slots: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        state = self.keys.value, self.values.value
        mixed: Tensor = _own.cached_attention(qkv, self.heads, *state, slots, rotation, bias)
        return mixed


class MemoryAttention(attention.MemoryAttention):
    def _arguments(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.keys.value, self.values.value, getattr(self, "step", None)

    def fill(self, encoded: Tensor) -> None:
        _own.store(self.projection(encoded), *self._arguments())

    def forward(self, query: Tensor, bias: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        mixed, weights = _own.memory_attention(query, *self._arguments(), bias, lengths)
        return mixed, weights


class QuantizedLinear(quantized.QuantizedLinear):
    def pack(self) -> None:
        scale = self.scale if self.scheme.blocks else self.scale[:, 0]
        self.steps = layers.frozen(scale)
        self.zero_points = layers.frozen(torch.zeros_like(scale, dtype=torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        # XNNPACK takes this for a range for each row. torchao's operators say so outright, but
        # trace several times slower.
        x, int8 = self.prepare(x), (-128, 127, torch.int8)
        step = _quantized.choose_qparams.tensor(x, -128, 127, 1e-12, torch.int8)
        x = _quantized.quantize_per_tensor.tensor(x, *step, *int8)
        x = _quantized.dequantize_per_tensor.tensor(x, *step, *int8)
        stored = self.levels, self.steps, self.zero_points
        if self.scheme.blocks:
            weight = _quantized.dequantize_per_channel_group(
                *stored, -8, 7, torch.int8, BLOCK, torch.float32
            )
        else:
            weight = _quantized.dequantize_per_channel(*stored, 0, *int8)
        return functional.linear(x, weight, self.bias)


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    pass


FORMS: Forms = {
    attention.ByPosition: ByPosition,
    layers.RMSNorm: RMSNorm,
    layers.Gate: Gate,
    attention.Attention: Attention,
    attention.CachedAttention: CachedAttention,
    attention.MemoryAttention: MemoryAttention,
    quantized.Int8MemoryAttention: MemoryAttention,
    quantized.QuantizedLinear: QuantizedLinear,
    quantized.QuantizedVocabulary: QuantizedVocabulary,
}
