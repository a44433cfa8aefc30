"""The executorch-coreml target: a .pte whose graphs without state go to Core ML, in fp16.

XNNPACK takes what Core ML leaves, and every graph that has state: each method would get a Core ML
state of its own, which no other could fill and no stream could swap for its own.
"""

from pathlib import Path
from typing import Any

import coremltools as ct
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner

from voxrt_exporters import layers
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import Graphs, GraphSpec, Lowered, Target
from voxrt_exporters.targets import coreml_layers, executorch
from voxrt_exporters.targets.tracing import trace, use_forms


def lower(graphs: Graphs, folder: Path, scheme: Scheme) -> dict[str, Lowered]:
    stateless = [name for name, graph in graphs.items() if not (graph.uses or graph.fills)]
    # These first, while any layers that they share with the others still have their plain forms.
    programs = {name: _trace_for_core_ml(graphs[name]) for name in stateless}
    programs |= {n: executorch.trace_method(g) for n, g in graphs.items() if n not in stateless}
    partitioners = {
        name: [_core_ml(), executorch.xnnpack()] if name in stateless else [executorch.xnnpack()]
        for name in graphs
    }
    return executorch.write(programs, partitioners, folder)


def _trace_for_core_ml(graph: GraphSpec) -> torch.export.ExportedProgram:
    use_forms(graph.module, {layers.RMSNorm: coreml_layers.RMSNorm})
    program = trace(graph)
    use_forms(graph.module, {coreml_layers.RMSNorm: layers.RMSNorm})
    return program


def _core_ml() -> Any:
    specs = CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=ct.target.iOS18, compute_precision=ct.precision.FLOAT16
    )
    return CoreMLPartitioner(compile_specs=specs)


TARGET = Target({"fp16": Scheme(floats=torch.float16)}, lower, only_half=True)
