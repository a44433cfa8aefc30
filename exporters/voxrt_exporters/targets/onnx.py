"""The ONNX target: one .onnx file for each graph, for ONNX Runtime.

State tensors are inputs, and come back as outputs that the backend binds to the same memory.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from voxrt.backends.onnx import updated_name
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import Graphs, GraphSpec, Lowered, Target
from voxrt_exporters.targets.onnx_functions import OPSET, define_own_operators
from voxrt_exporters.targets.onnx_layers import FORMS
from voxrt_exporters.targets.tracing import Shapes, require_head_multiple, use_forms

FULL_FILE_BYTES = 2**26  # a bundle's files are hashed side by side, each time that it loads
LARGEST_WHOLE_BYTES = 2**27  # a lone graph up to this size is one self-contained file
SMALLEST_MOVED_BYTES, ALIGNMENT = 2**14, 64


def lower(graphs: Graphs, folder: Path, scheme: Scheme) -> dict[str, Lowered]:
    lowered = {name: Lowered(f"{name}.onnx") for name in graphs}
    weights = _WeightFiles(folder)
    for name, graph in graphs.items():
        require_head_multiple(graph.module, 8, "ONNX Runtime")
        use_forms(graph.module, FORMS)
        model = _trace(graph)
        size = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value)
        if len(graphs) > 1 or size > LARGEST_WHOLE_BYTES:
            weights.take(model)
        ir.save(model, folder / lowered[name].file)
    return lowered


class _WeightFiles:
    """Files that the engine maps. Whatever graphs share is stored once."""

    def __init__(self, folder: Path) -> None:
        self._path, self._count = folder / "model.weights", 1
        self._places: dict[bytes, tuple[str, int]] = {}  # by each weight's hash

    def take(self, model: ir.Model) -> None:
        for weight in model.graph.initializers.values():
            if (tensor := weight.const_value) is None or tensor.nbytes < SMALLEST_MOVED_BYTES:
                continue
            data = tensor.tobytes()
            if (key := hashlib.sha256(data).digest()) not in self._places:
                self._places[key] = self._write(data)
            place = *self._places[key], len(data), tensor.dtype
            weight.const_value = ir.ExternalTensor(
                *place, shape=ir.Shape(tensor.shape.numpy()), name=str(weight.name)
            )

    def _write(self, data: bytes) -> tuple[str, int]:
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            place = self._path.name, file.tell()
            file.write(data)
        if place[1] + len(data) >= FULL_FILE_BYTES:
            self._count += 1
            self._path = self._path.with_name(f"model{self._count}.weights")
        return place


class _WithState(nn.Module):
    def __init__(self, graph: GraphSpec) -> None:
        super().__init__()
        self.inner, self.spec = graph.module, graph

    def forward(self, inputs: tuple[Tensor, ...], state: list[Tensor]) -> tuple[Tensor, ...]:
        for slot, tensor in zip(self.spec.uses, state, strict=True):
            slot.value = tensor
        outputs = self.inner(**dict(zip(self.spec.inputs, inputs, strict=True)))
        return *outputs, *(slot.value for slot in (*self.spec.uses, *self.spec.fills))


def _trace(graph: GraphSpec) -> ir.Model:
    shapes = Shapes(graph)
    rows = shapes.dims({0: graph.batch} if graph.batch else {})
    state = [slot.zeros(graph.batch.example if graph.batch else 1) for slot in graph.uses]
    return to_onnx(
        _WithState(graph).eval(),
        (shapes.examples, state),
        {},
        [*graph.inputs, *(slot.name for slot in graph.uses)],
        [*graph.outputs, *(updated_name(s.name) for s in (*graph.uses, *graph.fills))],
        dynamic_shapes=(shapes.dynamic, [rows for _ in state]),
    )


def to_onnx(
    module: nn.Module,
    in_order: tuple[Any, ...],
    by_name: dict[str, Tensor],
    inputs: list[str],
    outputs: list[str],
    *,
    dynamic_shapes: Any = None,
) -> ir.Model:
    program = torch.onnx.export(
        module,
        in_order,
        kwargs=by_name,
        dynamic_shapes=dynamic_shapes,
        input_names=inputs,
        output_names=outputs,
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model: ir.Model = program.model
    for value in (value for node in model.graph for value in node.outputs):
        if value.name in outputs and not value.is_graph_output():  # named for its operator
            value.name = f"{value.name}.inner"
    define_own_operators(model)
    # The tracer's notes hold stack traces, with the paths of the machine that exported.
    for noted in (model.graph, *model.graph):
        noted.metadata_props.clear()
    return model


_BLOCKS = Scheme(bits=8, blocks=True, activations="block")
_INT4 = replace(_BLOCKS, bits=4, int8_memory=True, rescoring=True, for_spiky=_BLOCKS)
# "tensor" is the coarsest that may run: voxrt's own kernel rounds each row by itself.
_INT8 = replace(_INT4, bits=8, blocks=False, activations="tensor", paired=True)
# A step of a language model takes a fifth less time in blocks of 128 than of 32.
_WIDE_BLOCKS = Scheme(bits=8, activations="block", activation_block=128)
TARGET = Target(
    {
        "int8": replace(_INT8, finer=_WIDE_BLOCKS),
        "int4": replace(_INT4, finer=replace(_INT4, rescoring=False)),
        "fp32": Scheme(),
    },
    lower,
)
