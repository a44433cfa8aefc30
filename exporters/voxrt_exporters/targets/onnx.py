"""The ONNX target: one .onnx file for each graph, for ONNX Runtime.

State tensors are inputs, and come back as outputs that the backend binds to the same memory.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from voxrt.backends.onnx import updated_name
from voxrt_exporters.int8 import quantize_int8
from voxrt_exporters.spec import Axis, Graphs, GraphSpec
from voxrt_exporters.targets.onnx_layers import use_onnx_forms

PRECISIONS: tuple[str, ...] = ("int8", "fp32")
OPSET = 23  # the first with Attention


def quantize(graphs: Graphs, precision: str, calibrate: Callable[[], None]) -> None:
    if precision == "int8":
        quantize_int8(graphs, calibrate)


def lower(graphs: Graphs, folder: Path) -> dict[str, str]:
    files = {name: f"{name}.onnx" for name in graphs}
    for name, graph in graphs.items():
        use_onnx_forms(graph.module)
        # Weights go in a file of their own, which the engine maps, and which may pass 2 GB.
        ir.save(_trace(graph), folder / files[name], external_data=f"{name}.weights")
    return files


class _WithState(nn.Module):
    def __init__(self, graph: GraphSpec) -> None:
        super().__init__()
        self.inner, self.spec = graph.module, graph

    def forward(self, inputs: dict[str, Tensor], state: list[Tensor]) -> tuple[Tensor, ...]:
        for slot, tensor in zip(self.spec.uses, state, strict=True):
            slot.value = tensor
        outputs = self.inner(**inputs)
        return *outputs, *(slot.value for slot in (*self.spec.uses, *self.spec.fills))


def _trace(graph: GraphSpec) -> ir.Model:
    dims: dict[str, Any] = {}

    def dim(axis: Axis) -> Any:
        base = dims.setdefault(axis.name, torch.export.Dim(axis.name, max=axis.longest))
        return base if axis.multiple == 1 else axis.multiple * base

    rows = graph.batch.example if graph.batch else 1
    state = [
        torch.empty(rows, s.heads, s.capacity, s.head_size, dtype=getattr(torch, s.dtype))
        for s in (slot.info for slot in graph.uses)
    ]
    program = torch.onnx.export(
        _WithState(graph).eval(),
        ({name: tensor.example for name, tensor in graph.inputs.items()}, state),
        dynamic_shapes=(
            {
                name: {i: dim(axis) for i, axis in x.axes.items()}
                for name, x in graph.inputs.items()
            },
            [{0: dim(graph.batch)} if graph.batch else {} for _ in state],
        ),
        input_names=[*graph.inputs, *(slot.name for slot in graph.uses)],
        output_names=[*graph.outputs, *(updated_name(s.name) for s in (*graph.uses, *graph.fills))],
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model: ir.Model = program.model
    # The tracer's notes hold stack traces, with the paths of the machine that exported.
    for noted in (model.graph, *model.graph):
        noted.metadata_props.clear()
    return model
