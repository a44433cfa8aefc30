"""The Core ML target: one .mlpackage for each graph, in fp16, for macOS 15 and iOS 18.

A graph takes one row. State that it uses is an MLState; state that it fills is an output.
"""

import itertools
from pathlib import Path
from typing import Any

import coremltools as ct
import msgspec
import numpy as np
import torch

from voxrt.errors import ExportError
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import Graphs, GraphSpec, Lowered, Target
from voxrt_exporters.targets.coreml_evaluator import evaluate_bundle
from voxrt_exporters.targets.coreml_layers import FORMS
from voxrt_exporters.targets.tracing import trace, use_forms


def lower(graphs: Graphs, folder: Path, scheme: Scheme) -> dict[str, Lowered]:
    used = [state for graph in graphs.values() for state in graph.uses]
    if len(set(used)) < len(used):
        raise ExportError("Core ML cannot share a cache between graphs; choose another target")
    lowered = {name: Lowered(f"{name}.mlpackage") for name in graphs}
    for name, graph in graphs.items():
        use_forms(graph.module, FORMS)
        _convert(graph).save(str(folder / lowered[name].file))
    for state in used:
        state.info = msgspec.structs.replace(state.info, dtype="float16")
    return lowered


def _convert(graph: GraphSpec) -> Any:
    program = trace(
        graph,
        buffers=graph.uses,
        more_outputs=lambda: [state.value for state in graph.fills],
        one_row=True,
    )
    passes = ct.PassPipeline.DEFAULT
    passes.remove_passes(["common::add_int16_cast"])  # it narrows lengths that do not fit
    passes.append_pass("voxrt::IdleWrites")
    precision = ct.precision.FLOAT16
    if graph.spectral:
        precision = ct.transform.FP16ComputePrecision(_past_the_logarithm)
    return ct.convert(
        # coremltools 9 does not know the alias that a whole slice leaves.
        program.run_decompositions({torch.ops.aten.alias.default: torch.clone}),
        inputs=_inputs(graph, np.float32 if graph.spectral else np.float16),
        outputs=[ct.TensorType(name) for name in (*graph.outputs, *(s.name for s in graph.fills))],
        minimum_deployment_target=ct.target.iOS18,
        compute_precision=precision,
        pass_pipeline=passes,
        skip_model_load=True,
    )


def _past_the_logarithm(op: Any) -> bool:
    later = itertools.dropwhile(lambda other: other.op_type != "log", op.enclosing_block.operations)
    return any(other is op for other in itertools.islice(later, 1, None))


def _inputs(graph: GraphSpec, floats: type) -> list[Any]:
    sizes = {
        str(axis): ct.RangeDim(axis.multiple, axis.multiple * axis.longest)
        for x in graph.inputs.values()
        for axis in x.axes.values()
        if axis != graph.batch
    }
    # Left to itself, the converter makes every input fp16, which cannot hold a token's id.
    return [
        ct.TensorType(
            name,
            [n if isinstance(n, int) else sizes.get(n, 1) for n in x.info.shape],
            floats if x.example.is_floating_point() else np.int32,
        )
        for name, x in graph.inputs.items()
    ]


TARGET = Target(
    {
        "fp16": Scheme(floats=torch.float16),
        "int8": Scheme(bits=8, floats=torch.float16),
        "int4": Scheme(bits=4, blocks=True, floats=torch.float16),
    },
    lower,
    evaluate_bundle,
)
