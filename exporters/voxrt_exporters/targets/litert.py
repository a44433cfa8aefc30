"""The LiteRT target: one .tflite file, with a signature for each size of each graph.

Matrices go through the converter as inputs, and become constants afterwards. So it cannot fold
anything into them, signatures share them, and they keep the levels that voxrt chose.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import litert_torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrt.backends.litert import signature_name
from voxrt_exporters import layers, quantized
from voxrt_exporters.rounding import Scheme, restore
from voxrt_exporters.spec import Graphs, Lowered, Target
from voxrt_exporters.targets import fixed
from voxrt_exporters.targets.litert_weights import Weight, fill_in
from voxrt_exporters.targets.tracing import Forms, use_forms

FILE = "model.tflite"


class _Lent(nn.Module):
    """A layer whose matrix is an input. A vocabulary has a second, to look tokens up in."""

    outputs: int
    inputs: int
    lent: list[Tensor]

    def pack(self) -> None:
        """The weight stays where it is."""

    def weights(self, floats: torch.dtype) -> list[Weight]:
        raise NotImplementedError


class Linear(_Lent, layers.Linear):
    def weights(self, floats: torch.dtype) -> list[Weight]:
        return [Weight(self.matrix().to(torch.float32 if self.exact else floats))]

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.norm(x), self.lent[0], self.bias)


class TiedVocabulary(Linear, layers.TiedVocabulary):
    def weights(self, floats: torch.dtype) -> list[Weight]:
        return super().weights(floats) * 2

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.lent[1])


class QuantizedLinear(_Lent, quantized.QuantizedLinear):
    def weights(self, floats: torch.dtype) -> list[Weight]:
        return [Weight(self.levels, self.scale, self.scheme.bits)]

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.prepare(x), self.lent[0], self.bias)


class QuantizedVocabulary(QuantizedLinear, quantized.QuantizedVocabulary):
    def weights(self, floats: torch.dtype) -> list[Weight]:
        return [*super().weights(floats), Weight(self.levels, as_stored=True)]

    def rows(self, tokens: Tensor) -> Tensor:
        return restore(*(functional.embedding(tokens, x) for x in (self.lent[1], self.scale)))


FORMS: Forms = {
    **fixed.FORMS,
    layers.Linear: Linear,
    layers.TiedVocabulary: TiedVocabulary,
    quantized.QuantizedLinear: QuantizedLinear,
    quantized.QuantizedVocabulary: QuantizedVocabulary,
}


class _Lending(nn.Module):
    def __init__(self, inner: nn.Module, names: dict[_Lent, list[str]]) -> None:
        super().__init__()
        self.inner = inner
        self._names = [(x, names[x]) for x in inner.modules() if isinstance(x, _Lent)]

    def names(self) -> Iterator[str]:
        return (name for _, own in self._names for name in own)

    def forward(self, **given: Tensor) -> Any:
        for layer, own in self._names:
            layer.lent = [given[name] for name in own]
        return self.inner(**given)


def lower(graphs: Graphs, folder: Path, scheme: Scheme) -> dict[str, Lowered]:
    forms = list(fixed.fixed_forms(graphs))
    weights: dict[str, Weight] = {}
    names: dict[_Lent, list[str]] = {}
    for graph in graphs.values():
        use_forms(graph.module, FORMS)
        for layer in graph.module.modules():
            if isinstance(layer, _Lent) and layer not in names:
                own = {
                    f"weight{len(weights) + i}": w
                    for i, w in enumerate(layer.weights(scheme.floats))
                }
                weights, names[layer] = weights | own, list(own)
    converter: Any = litert_torch
    for form in forms:
        module = _Lending(form.module, names).eval()
        examples = form.examples | {name: weights[name].example() for name in module.names()}
        name = signature_name(form.graph, form.size)
        converter = converter.signature(name, module, sample_kwargs=examples)
    converter.convert().export(str(folder / FILE))
    fill_in(folder / FILE, weights)
    return {name: Lowered(FILE, sized=True) for name in graphs}


TARGET = Target(
    {
        "int8": Scheme(bits=8, activations="row range"),
        "int4": Scheme(bits=4, blocks=True, floats=torch.bfloat16, activations="row range"),
        "fp16": Scheme(floats=torch.float16),
        "fp32": Scheme(),
    },
    lower,
    fixed_shapes=True,
)
