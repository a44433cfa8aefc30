"""The ExecuTorch target: one .pte with a method for each graph, on XNNPACK."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.passes import MemoryPlanningPass

from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import Graphs, GraphSpec, Lowered, Target
from voxrt_exporters.targets.executorch_layers import FORMS
from voxrt_exporters.targets.tracing import require_head_multiple, trace, use_forms

FILE = "model.pte"
_TAG = "delegate_constant_tag"
OWN_KERNELS = "kernels"
"""In the count of who took each operator: ExecuTorch's and voxrt's own, outside any delegate."""


def lower(graphs: Graphs, folder: Path, scheme: Scheme) -> dict[str, Lowered]:
    programs = {name: trace_method(graph) for name, graph in graphs.items()}
    return write(programs, {name: [xnnpack()] for name in graphs}, folder)


def xnnpack() -> Any:
    # executorch 1.5 claims an unsqueeze with two varying axes, and then fails to lower it.
    configs = [c for c in ALL_PARTITIONER_CONFIGS if c.target_name != "unsqueeze_copy.default"]
    return XnnpackPartitioner(configs)


def trace_method(graph: GraphSpec) -> torch.export.ExportedProgram:
    require_head_multiple(graph.module, 8, "the attention kernel")
    use_forms(graph.module, FORMS)
    return trace(
        graph,
        buffers=[*graph.uses, *graph.fills],
        more_outputs=lambda: () if graph.outputs else (torch.zeros(1),),  # a method needs one
    )


def write(
    programs: Mapping[str, torch.export.ExportedProgram],
    partitioners: Mapping[str, Sequence[Any]],
    folder: Path,
) -> dict[str, Lowered]:
    _share_tables(programs.values())
    # In two steps, since to_edge_transform_and_lower traces each method three more times.
    whole = [torch.ops.aten.linear.default, torch.ops.aten.scaled_dot_product_attention.default]
    edge = exir.to_edge(
        dict(programs),
        compile_config=exir.EdgeCompileConfig(
            _check_ir_validity=False, _skip_dim_order=True, preserve_ops=whole
        ),
    )
    for name, own in partitioners.items():  # one at a time, since each copies its weights
        for partitioner in own:
            edge = edge.to_backend({name: partitioner})
    lowered = {name: Lowered(FILE, _shares(edge.exported_program(name))) for name in programs}
    # The backend brings the memory for inputs, outputs and state, so that none is ever copied.
    planning = MemoryPlanningPass(
        alloc_graph_input=False, alloc_graph_output=False, alloc_mutable_buffers=False
    )
    config = exir.ExecutorchBackendConfig(
        memory_planning_pass=planning,
        emit_mutable_buffer_names=True,
        external_constants=lambda node: node.meta.get("custom", {}).get(_TAG),
    )
    program = edge.to_executorch(config)
    with (folder / FILE).open("wb") as file:
        program.write_to_file(file)
    program.write_tensor_data_to_file(str(folder))
    return lowered


def _share_tables(programs: Iterable[torch.export.ExportedProgram]) -> None:
    """A tied table is read by XNNPACK and by a kernel. A .pte would hold a copy for each, so it
    goes into a .ptd beside it, which stores equal data once."""
    uses: defaultdict[int, list[Any]] = defaultdict(list)
    for program in programs:
        names = program.graph_signature.inputs_to_parameters
        for node in program.graph.find_nodes(op="placeholder"):
            if node.name in names and (weight := program.state_dict[names[node.name]]).ndim == 2:
                uses[weight.data_ptr()] += [node] * (weight.shape[1] > 1)
    for nodes in uses.values():
        looked_up = {u.target is torch.ops.aten.embedding.default for n in nodes for u in n.users}
        if looked_up == {True, False}:
            for node in nodes:
                node.meta["custom"] = {_TAG: Path(FILE).stem}


def _shares(program: torch.export.ExportedProgram) -> dict[str, int]:
    shares: Counter[str] = Counter()
    for node in _operators(program):
        if node.target is torch.ops.higher_order.executorch_call_delegate:
            delegate = getattr(program.graph_module, node.args[0].target)
            shares[delegate.backend_id] += len(_operators(delegate.original_module))
        else:
            shares[OWN_KERNELS] += 1
    return dict(shares.most_common())


def _operators(program: torch.export.ExportedProgram) -> list[Any]:
    nodes = program.graph.nodes
    return [n for n in nodes if n.op == "call_function" and n.target is not operator.getitem]


TARGET = Target(
    {
        "int8": Scheme(bits=8, activations="row range", int8_memory=True),
        "int4": Scheme(
            bits=4, blocks=True, floats=torch.bfloat16, activations="row range", int8_memory=True
        ),
        "fp32": Scheme(),
    },
    lower,
)
