"""The GGML target: one GGUF file, with the weights and, as metadata, the graphs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
import torch
from torch.fx.node import map_arg

from voxrt.arrays import Array
from voxrt.backends.ggml.graph import GRAPHS_KEY, Graph
from voxrt.errors import ExportError
from voxrt_exporters.rounding import Scheme
from voxrt_exporters.spec import Graphs, GraphSpec, Lowered, Target
from voxrt_exporters.targets.ggml_layers import FORMS, NODE, Matrix
from voxrt_exporters.targets.ggml_nodes import Nodes, Value, expression
from voxrt_exporters.targets.ggml_operators import Operators
from voxrt_exporters.targets.tracing import require_head_multiple, trace, use_forms

FILE = "model.gguf"


def lower(graphs: Graphs, folder: Path, scheme: Scheme) -> dict[str, Lowered]:
    constants: dict[str, Array] = {}
    matrices: dict[Matrix, None] = {}
    for graph in graphs.values():
        require_head_multiple(graph.module, 8, "ggml")
        use_forms(graph.module, FORMS)
        matrices |= dict.fromkeys(x for x in graph.module.modules() if isinstance(x, Matrix))
    for number, matrix in enumerate(matrices):
        matrix.key = f"matrix{number}"
    built = {name: _convert(graph, constants) for name, graph in graphs.items()}
    _write(folder / FILE, built, constants, list(matrices), scheme.floats)
    return dict.fromkeys(graphs, Lowered(FILE))


def _name(target: Any) -> str:
    return str(getattr(target, "overloadpacket", target).__name__)


def _convert(graph: GraphSpec, constants: dict[str, Array]) -> Graph:
    state = [*graph.uses, *graph.fills]
    program = trace(graph, buffers=state, more_outputs=lambda: [s.value for s in graph.fills])
    known = Operators(Nodes({}, {})).find
    tensors = [n for n in program.graph.nodes if isinstance(n.meta.get("val"), torch.Tensor)]
    if any(
        n.op == "call_function" and n.target != NODE and not known(_name(n.target)) for n in tensors
    ):
        table = torch.export.default_decompositions()
        program = program.run_decompositions(
            {op: table[op] for op in table if not known(_name(op))}
        )

    signature = program.graph_signature
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = {
        name: placeholders[own]
        for name, own in zip(graph.inputs, signature.user_inputs, strict=True)
    }
    axes = {
        expression(inputs[name].meta["val"].shape[index]) / axis.multiple: axis.name
        for name, x in graph.inputs.items()
        for index, axis in x.axes.items()
    }
    nodes = Nodes(axes, constants)
    values: dict[Any, Any] = {
        node: nodes.add("input", names=[name]) for name, node in inputs.items()
    }
    stored = {**program.state_dict, **program.constants}
    for given in signature.input_specs:
        if (node := placeholders[given.arg.name]) not in values and node.users:
            is_state = any(given.target == tensor.name for tensor in state)
            name = str(given.target)
            values[node] = (
                nodes.add("state", names=[name]) if is_state else nodes.constant(stored[name])
            )

    def value_of(node: Any) -> Any:
        result = node.meta["val"]
        return (
            replace(values[node], shape=result.shape)
            if isinstance(result, torch.Tensor)
            else values.get(node, result)
        )

    operators = Operators(nodes)
    for node in program.graph.nodes:
        if node.op == "call_function" and isinstance(
            node.meta.get("val"), torch.Tensor | list | tuple
        ):
            arguments, keywords = map_arg((node.args, node.kwargs), value_of)
            operators.result = node.meta["val"]
            values[node] = _apply(nodes, operators, node.target, arguments, keywords)
    results = [values[node] for node in program.graph.output_node().args[0]]
    return nodes.graph(
        dict(zip(graph.outputs, results, strict=False)), results[len(graph.outputs) :]
    )


def _apply(nodes: Nodes, operators: Operators, target: Any, arguments: Any, keywords: Any) -> Any:
    if target == NODE:
        return _own_node(nodes, *arguments[:4])
    try:
        if (method := operators.find(_name(target))) is None:
            raise NotImplementedError("it has no such operator")
        return method(*arguments, **keywords)
    except (NotImplementedError, TypeError) as error:
        raise ExportError(f"ggml cannot run {target} ({error}); choose another target") from error


def _own_node(nodes: Nodes, op: str, inputs: list[Value], sizes: list[Any], name: str) -> Value:
    if op == "weight":
        return nodes.add(op, sizes=sizes, names=[name])
    if op == "visible":
        return nodes.add(op, sizes=sizes, names=list(map(nodes.input_name, inputs)))
    return nodes.add(op, *inputs, sizes=sizes)


def _write(
    path: Path,
    graphs: dict[str, Graph],
    constants: dict[str, Array],
    matrices: list[Matrix],
    floats: torch.dtype,
) -> None:
    writer = gguf.GGUFWriter(path, "voxrt")
    writer.add_string(GRAPHS_KEY, msgspec.json.encode(graphs).decode())
    for name, array in constants.items():
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    for matrix in matrices:
        kind = matrix.file_type(floats)
        shape = gguf.quants.quant_shape_to_byte_shape((matrix.outputs, matrix.inputs), kind)
        writer.add_tensor_info(matrix.key, shape, np.dtype(np.uint8), shape[0] * shape[1], kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for array in constants.values():
            writer.write_tensor_data(array)
        for matrix in matrices:
            writer.write_tensor_data(matrix.encoded(floats))
    finally:
        writer.close()


_BLOCKS = Scheme(bits=8, blocks=True, floats=torch.float16, activations="block")
TARGET = Target(
    {
        "int8": _BLOCKS,
        "int4": replace(_BLOCKS, bits=4, for_spiky=_BLOCKS),
        "fp16": Scheme(floats=torch.float16),
        "bf16": Scheme(floats=torch.bfloat16),
        "fp32": Scheme(),
    },
    lower,
)
