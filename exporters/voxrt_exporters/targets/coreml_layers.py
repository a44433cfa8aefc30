"""The shared layers for Core ML. These forms only trace; they do not run."""

from typing import Any

import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil import register_torch_op
from coremltools.converters.mil.mil import types
from coremltools.converters.mil.mil.passes.graph_pass import AbstractGraphPass
from coremltools.converters.mil.mil.passes.pass_registry import register_pass
from torch import Tensor
from torch.nn import functional

from voxrt.decoding.cursor import MASKED
from voxrt_exporters import attention, layers, quantized
from voxrt_exporters.targets.tracing import Forms

_LIBRARY = torch.library.Library("voxrt", "FRAGMENT")
_LIBRARY.define("restore(Tensor levels, Tensor scale, int bits) -> Tensor")
_LIBRARY.impl("restore", lambda levels, scale, bits: scale.new_empty(levels.shape), "Meta")


@register_torch_op(torch_alias=["voxrt::restore", "voxrt.restore"])  # type: ignore[untyped-decorator]
def voxrt_restore(context: Any, node: Any) -> None:
    """Weights that stay as levels in the package, until Core ML needs them."""
    levels, scale = (context[name].val for name in node.inputs[:2])
    stored = types.nptype_from_builtin(types.string_to_builtin(f"int{node.inputs[2]}"))
    weight = mb.constexpr_blockwise_shift_scale(
        data=levels.astype(stored), scale=scale, name=node.name
    )
    context.add(weight)


class RMSNorm(layers.RMSNorm):
    """Squares overflow fp16 from 256 up, so a row is first divided by its peak. coremltools' own
    form does that too, but leaves epsilon as it was, which makes it far too large or too small."""

    def forward(self, x: Tensor) -> Tensor:
        floor = self.epsilon**0.5
        peak = x.abs().amax(-1, keepdim=True) + floor
        x, share = x / peak, floor / peak
        return torch.mul(x, ((x * x).mean(-1, keepdim=True) + share * share).rsqrt()) * self.weight


class CachedAttention(attention.CachedAttention):
    """Core ML has no write at an index. Here every axis but Q is fixed, as it prefers."""

    def forward(
        self, qkv: Tensor, slots: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        query, *new = self.split(qkv, rotation)
        every_slot = torch.arange(self.keys.info.capacity)
        written = (every_slot[:, None] == slots[:, None, None]).float()  # [1, 1, C, Q]
        kept = 1 - written.sum(-1, keepdim=True)
        states = self.keys.value, self.values.value
        for state, part in zip(states, new, strict=True):
            state.copy_(state * kept + written @ attention.split_heads(part, self.key_heads))
        mask = (every_slot > slots[:, None, :, None]).float() * MASKED
        if bias is not None:  # the slots past its end are hidden already
            mask = mask + torch.cat([bias, mask], dim=-1)[..., : len(every_slot)]
        keys, values = (x.repeat_interleave(self.heads // self.key_heads, 1) for x in states)
        return attention.attend(query, keys, values, mask)


class MemoryAttention(attention.MemoryAttention):
    def stored(self, frames: int) -> tuple[Tensor, Tensor]:
        # The converter takes a buffer that nothing writes for a constant. IdleWrites undoes this.
        for state in (self.keys, self.values):
            state.value.mul_(1)
        return super().stored(frames)


@register_pass(namespace="voxrt")
class IdleWrites(AbstractGraphPass):  # type: ignore[misc]
    """Removes each write of a state's own value, which would copy all of it at every step."""

    def apply(self, program: Any) -> None:
        function = program.functions["main"]
        for write in function.find_ops(op_type="coreml_update_state"):
            read = write.value.op
            if read.op_type == "read_state" and read.input is write.state:
                with function:
                    function.replace_uses_of_var_after_op(write, write.outputs[0], write.value)
                function.remove_ops([write])


class QuantizedLinear(quantized.QuantizedLinear):
    def matrix(self) -> Tensor:
        weight: Tensor = torch.ops.voxrt.restore(self.levels, self.scale, self.scheme.bits)
        return weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.prepare(x), self.matrix(), self.bias)


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    def rows(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.matrix())


FORMS: Forms = {
    layers.RMSNorm: RMSNorm,
    attention.CachedAttention: CachedAttention,
    attention.MemoryAttention: MemoryAttention,
    quantized.QuantizedLinear: QuantizedLinear,
    quantized.QuantizedVocabulary: QuantizedVocabulary,
}
