"""What targets share: giving layers their forms, and tracing a graph with torch.export."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from voxrt.errors import ExportError
from voxrt_exporters.attention import StatefulAttention, StateTensor
from voxrt_exporters.spec import Axis, GraphSpec, Input

Forms = Mapping[type[nn.Module], type[nn.Module]]


@contextmanager
def brisk_tracing() -> Iterator[None]:
    """Converters trace a graph again at each of their passes. Much of that time would go to noting
    stack traces, and to collecting garbage among the millions of objects that torch holds."""
    traces, thresholds = torch.fx.config.do_not_emit_stack_traces, gc.get_threshold()
    torch.fx.config.do_not_emit_stack_traces = True
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        # Choosing a oneDNN kernel would bound a convolution's input at the example's size.
        with torch.backends.mkldnn.flags(enabled=False):
            yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = traces
        gc.set_threshold(*thresholds)


def use_forms(module: nn.Module, forms: Forms) -> None:
    """Each form is a subclass with the same weights, so a layer just changes its class. One that
    must first fetch them, or keeps them in another layout, has a `pack` method."""
    for layer in module.modules():
        if type(layer) not in forms.values():  # as it is if another graph shares it
            layer.__class__ = forms.get(type(layer), type(layer))
            if pack := getattr(layer, "pack", None):
                pack()


def require_head_multiple(module: nn.Module, multiple: int, engine: str) -> None:
    for layer in module.modules():
        if isinstance(layer, StatefulAttention) and layer.keys.info.head_size % multiple:
            raise ExportError(
                f"attention heads of size {layer.keys.info.head_size} cannot be exported: "
                f"{engine} needs a multiple of {multiple}"
            )


class Shapes:
    """A graph's example inputs and varying axes, in torch.export's terms.

    one_row: fix the batch at a single row. It is for converters that are told the ranges apart,
        so each stops one short here: torch would trace a slice of a whole state as a special case.
    """

    def __init__(self, graph: GraphSpec, *, one_row: bool = False) -> None:
        self._dims = {
            name: torch.export.Dim(f"axis_{name}", min=1, max=axis.longest - one_row)
            for name, axis in graph.axes.items()
            if not (one_row and axis == graph.batch)
        }
        self.examples = tuple(self._example(x) for x in graph.inputs.values())
        self.dynamic = tuple(self.dims(x.axes) for x in graph.inputs.values())

    def dims(self, axes: Mapping[int, Axis]) -> dict[int, Any]:
        dims = {
            i: (self._dims[a.name], a.multiple) for i, a in axes.items() if a.name in self._dims
        }
        return {i: dim if times == 1 else times * dim for i, (dim, times) in dims.items()}

    def _example(self, x: Input) -> Tensor:
        fixed = 0 in x.axes and x.axes[0].name not in self._dims
        return x.example[:1].clone() if fixed else x.example


class _WithBuffers(nn.Module):
    def __init__(
        self, graph: GraphSpec, held: Sequence[StateTensor], more: Callable[[], Sequence[Tensor]]
    ) -> None:
        super().__init__()
        self.inner, self._names, self._held, self._more = graph.module, [*graph.inputs], held, more
        for state in held:
            self.register_buffer(state.name, state.zeros(1))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for state in self._held:
            state.value = self.get_buffer(state.name)
        return *self.inner(**dict(zip(self._names, inputs, strict=True))), *self._more()


def trace(
    graph: GraphSpec,
    *,
    buffers: Sequence[StateTensor] = (),
    more_outputs: Callable[[], Sequence[Tensor]] = tuple,
    one_row: bool = False,
) -> torch.export.ExportedProgram:
    """buffers: state that becomes a buffer of the program, of one row and under its own name."""
    shapes = Shapes(graph, one_row=one_row)
    module = _WithBuffers(graph, buffers, more_outputs).eval()
    return torch.export.export(module, shapes.examples, dynamic_shapes=(shapes.dynamic,))
