"""Watches the layers on typical input, then swaps in their quantized forms."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from voxrt_exporters.attention import Attention, MemoryAttention
from voxrt_exporters.layers import Linear, TiedVocabulary, replace_layers
from voxrt_exporters.quantized import (
    Int8MemoryAttention,
    QuantizedLinear,
    QuantizedVocabulary,
    RescoredVocabulary,
    Seen,
)
from voxrt_exporters.rounding import BLOCK, Scheme
from voxrt_exporters.spec import Graphs, GraphSpec

MAX_CORRELATION_BYTES = 3 * 2**30
"""A model whose inputs' correlations would take more is rounded without them."""
RESCORED_SHARE = 0.1
"""A vocabulary that is less of the weights than this is not worth a second, coarser copy."""


def quantize(graphs: Graphs, scheme: Scheme, calibrate: Callable[[], None]) -> None:
    if scheme.bits is None:
        return
    layers = {layer for graph in graphs.values() for layer in graph.module.modules()}
    weights = sum(layer.outputs * layer.inputs for layer in layers if isinstance(layer, Linear))
    seen = _observe(layers, scheme, calibrate)

    def form(layer: nn.Module, graph: GraphSpec) -> nn.Module | None:
        if isinstance(layer, Attention):
            layer.quantized = True
        if isinstance(layer, MemoryAttention) and scheme.int8_memory:
            return Int8MemoryAttention(layer, seen.pop(layer))
        if not isinstance(layer, Linear) or layer.exact or not seen[layer].count:
            return None  # the last if calibration never ran it
        own: Scheme | None = (graph.sensitive and scheme.finer) or scheme
        if own and layer.spiky and (own.smoothed or own.bits == 4):
            own = scheme.for_spiky
        if own is None or (own.blocks and layer.inputs % BLOCK):
            return None
        if own.activations == "tensor" and (graph.batch or graph.uses or graph.fills):
            own = replace(own, activations="row")  # no token may depend on those beside it
        if not isinstance(layer, TiedVocabulary):
            return QuantizedLinear(layer, seen.pop(layer), own)
        if own.rescoring and layer.outputs * layer.inputs > RESCORED_SHARE * weights:
            return RescoredVocabulary(layer)
        return QuantizedVocabulary(layer, seen.pop(layer), own)

    done: dict[nn.Module, nn.Module] = {}
    # A layer that several graphs hold takes its form from the first: the one that runs it.
    for graph in graphs.values():
        replace_layers(graph.module, lambda layer, graph=graph: form(layer, graph), done)  # type: ignore[misc]


def _observe(
    layers: set[nn.Module], scheme: Scheme, calibrate: Callable[[], None]
) -> dict[nn.Module, Seen]:
    """Each Linear's input, and each MemoryAttention's keys and values."""
    linears = [layer for layer in layers if type(layer) is Linear and not layer.exact]
    correlation_bytes = 4 * sum(layer.inputs**2 for layer in linears)
    correlated = set(linears if scheme.bits == 4 else ())
    seen: dict[nn.Module, Seen] = {}
    hooks = []
    for layer in layers:
        if isinstance(layer, Linear | MemoryAttention):
            watched = layer.norm if isinstance(layer, Linear) else layer.projection
            seen[layer] = Seen(layer in correlated and correlation_bytes <= MAX_CORRELATION_BYTES)
            hooks.append(watched.register_forward_hook(lambda _, __, x, s=seen[layer]: s.add(x)))
        if isinstance(layer, Linear) and scheme.activations == "calibrated":
            seen[layer].result = result = Seen(False)
            hooks.append(layer.register_forward_hook(lambda _, __, x, s=result: s.add(x)))
    calibrate()
    for hook in hooks:
        hook.remove()
    return seen
