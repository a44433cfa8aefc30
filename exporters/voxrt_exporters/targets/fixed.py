"""What targets with fixed shapes share. backends/fixed.py is the other half of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from voxrt.backends.fixed import new_name
from voxrt_exporters import attention
from voxrt_exporters.attention import hiding, split_heads
from voxrt_exporters.layers import length_mask
from voxrt_exporters.spec import Graphs, GraphSpec


class Attention(attention.Attention):
    """Written out, since these converters' own forms of it add checks that accelerators lack."""

    def forward(
        self, qkv: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        query, keys, values = (split_heads(x, self.heads) for x in self.split(qkv, rotation))
        scores = query * query.shape[3] ** -0.5 @ keys.transpose(2, 3)
        if self.causal:
            bias = hiding(torch.ones(scores.shape[2:]).tril())
        weights = (scores if bias is None else scores + bias).softmax(dim=-1)
        mixed: Tensor = weights @ values
        return mixed.transpose(1, 2).flatten(2)


class CachedAttention(attention.CachedAttention):
    """Attends to the cache and to the new tokens apart, and leaves the writing to the host."""

    def forward(
        self, qkv: Tensor, slots: Tensor, rotation: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        assert bias is None
        query, *new = self.split(qkv, rotation)
        keys, values = (split_heads(x, self.key_heads) for x in new)
        (count, size), capacity = keys.shape[2:], self.keys.info.capacity
        # The queries that share a head of keys go side by side, so that the cache is read once.
        grouped = split_heads(query * size**-0.5, self.heads).reshape(1, self.key_heads, -1, size)
        earlier = hiding(length_mask(slots[:, 0], capacity))
        causal = hiding(torch.ones(count, count).tril()).repeat(self.heads // self.key_heads, 1)
        scores = (
            grouped @ self.keys.value.transpose(2, 3) + earlier,
            grouped @ keys.transpose(2, 3) + causal,
        )
        old, own = torch.cat(scores, dim=-1).softmax(dim=-1).split([capacity, count], dim=-1)
        mixed: Tensor = (old @ self.values.value + own @ values).reshape(1, self.heads, count, size)
        self.keys.value, self.values.value = keys, values
        return mixed.transpose(1, 2).flatten(2)


FORMS = {attention.Attention: Attention, attention.CachedAttention: CachedAttention}


class Sized(nn.Module):
    """A graph that takes its state as inputs, and returns what it adds. All are by name."""

    def __init__(self, graph: GraphSpec) -> None:
        super().__init__()
        self.inner, self._graph = graph.module, graph
        self._written = [*(s for s in graph.uses if s.info.kind == "cache"), *graph.fills]
        self.output_names = [*graph.outputs, *(new_name(state.name) for state in self._written)]

    def forward(self, **given: Tensor) -> dict[str, Tensor]:
        for state in self._graph.uses:
            state.value = given[state.name]
        outputs = self.inner(**{name: given[name] for name in self._graph.inputs})
        results = (*outputs, *(state.value for state in self._written))
        return {n: _narrow(x) for n, x in zip(self.output_names, results, strict=True)}


@dataclass(frozen=True)
class Form:
    graph: str
    size: str
    module: Sized
    examples: dict[str, Tensor]


def fixed_forms(graphs: Graphs) -> Iterator[Form]:
    for name, graph in graphs.items():
        for size, lengths in graph.sizes.items():
            yield Form(name, size, Sized(graph).eval(), _examples(graph, lengths))


def _examples(graph: GraphSpec, lengths: Mapping[str, int]) -> dict[str, Tensor]:
    examples = {}
    for name, x in graph.inputs.items():
        shape = list(x.example.shape)
        for index, axis in x.axes.items():
            shape[index] = axis.multiple * lengths.get(axis.name, 1)
        examples[name] = _narrow(x.example.new_zeros(shape))
    return examples | {state.name: state.zeros(1) for state in graph.uses}


def _narrow(x: Tensor) -> Tensor:
    return x.int() if x.dtype == torch.int64 else x
