"""One graph, built in ggml for particular shapes and particular state."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import ggml
import numpy as np

from voxrt.arrays import Array, Tensors
from voxrt.backends.ggml.graph import Graph, Node, evaluate
from voxrt.backends.ggml.operators import Operators
from voxrt.backends.ggml.tensors import F16, F32, I32, Layouts, Tensor, require
from voxrt.backends.ggml.weights import new_context

TENSORS_PER_NODE = 16  # the most that one operator makes, with its changes of layout
SLOTS_AT_A_TIME = 64  # attention grows by this much, so that a plan serves many steps
_TYPES = {np.dtype(np.float32): F32, np.dtype(np.float16): F16, np.dtype(np.int32): I32}

# ggml-python 0.0.45 declares this result in a way that cuts it to 32 bits.
ggml.ggml_backend_cpu_buffer_from_ptr.restype = ggml.ggml_backend_buffer_t_ctypes


def graph_size(graph: Graph) -> int:
    return TENSORS_PER_NODE * (len(graph.nodes) + len(graph.outputs)) + 1


def sources(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op in ("input", "visible")]


def feed(node: Node, inputs: Tensors) -> Array:
    """The array for one of a graph's `sources`."""
    array = inputs[node.names[0]]
    if node.op == "input":
        return array.astype(np.int32) if array.dtype == np.int64 else array
    # A mask [B, 1, Q, slots] from the slots that the new tokens take, and any bias of the caller's.
    used = int(array.max()) + 1
    slots = min(-(-used // SLOTS_AT_A_TIME) * SLOTS_AT_A_TIME, evaluate(node.sizes[0], {}))
    mask = np.where(np.arange(slots) <= array[:, None, :, None], np.float32(0), -np.inf)
    for name in node.names[1:]:
        mask[..., :used] += inputs[name][..., :used]
    return mask.astype(np.float16)


class Plan:
    def __init__(
        self,
        graph: Graph,
        lengths: Mapping[str, int],
        fed: list[Array],
        weights: Mapping[str, Tensor],
        state: Tensors,
    ) -> None:
        self.owned = ExitStack()
        with ExitStack() as owned:
            size = graph_size(graph)
            context = new_context(size, owned, ggml.ggml_graph_overhead_custom(size, False))
            self._layouts, self._weights = Layouts(context), weights
            self._operators = Operators(self._layouts)
            self._state = {name: self._wrap(array, owned) for name, array in state.items()}
            self._inputs: list[Tensor] = []
            self.handle = ggml.ggml_new_graph_custom(context, size, False)
            self._build(graph, lengths, fed)
            self.owned = owned.pop_all()

    def _build(self, graph: Graph, lengths: Mapping[str, int], fed: list[Array]) -> None:
        values: list[Tensor] = []
        for node in graph.nodes:
            sizes = [evaluate(size, lengths) for size in node.sizes]
            if node.op in ("input", "visible"):
                values.append(self._input(node, fed[len(self._inputs)]))
            elif node.op == "weight":
                values.append(self._layouts.reshaped(self._weights[node.names[0]], tuple(sizes)))
            elif node.op == "state":
                values.append(self._state[node.names[0]])
            else:
                operator = None if node.op.startswith("_") else vars(Operators).get(node.op)
                require(operator, f"there is no operator {node.op}")
                operands = [values[index] for index in node.inputs]
                arguments = *operands, *sizes, *node.numbers, *node.names
                values.append(getattr(self._operators, node.op)(*arguments))
        # Copies, since ggml keeps a result only if it owns its memory.
        self._outputs = {
            name: self._layouts.call(
                "cont", values[index].shape, self._layouts.dense(values[index])
            )
            for name, index in graph.outputs.items()
        }
        for output in self._outputs.values():
            ggml.ggml_set_output(output.handle)
        for tensor in (*self._inputs, *self._outputs.values(), *(values[i] for i in graph.writes)):
            ggml.ggml_build_forward_expand(self.handle, tensor.handle)

    def _input(self, node: Node, array: Array) -> Tensor:
        new = self._layouts.new(array.shape, _TYPES[array.dtype])
        ggml.ggml_set_input(new.handle)
        ggml.ggml_set_output(new.handle)
        self._inputs.append(Tensor(new.handle, new.shape, new.type, node.names[0]))
        return self._inputs[-1]

    def _wrap(self, array: Array, owned: ExitStack) -> Tensor:
        """State stays in the stream's own memory. In half precision, ggml would also add up a
        single token's attention in that."""
        require(array.dtype == np.float32 and array.ctypes.data % 32 == 0, "misfit state")
        tensor = self._layouts.new(array.shape, F32)
        buffer = ggml.ggml_backend_cpu_buffer_from_ptr(array.ctypes.data, array.nbytes)
        owned.callback(ggml.ggml_backend_buffer_free, buffer)
        ggml.ggml_backend_tensor_alloc(buffer, tensor.handle, array.ctypes.data)
        return tensor

    def run(self, scheduler: Any, fed: list[Array]) -> Tensors:
        for tensor, array in zip(self._inputs, fed, strict=True):
            if tensor.type == I32 and (stop := self._operators.index_limits.get(tensor.source)):
                require(array.min() >= 0 and array.max() < stop, f"{tensor.source} is out of range")
            ggml.ggml_backend_tensor_set(tensor.handle, array.ctypes.data, 0, array.nbytes)
        status = ggml.ggml_backend_sched_graph_compute(scheduler, self.handle)
        require(status == ggml.GGML_STATUS_SUCCESS, f"it failed with status {status}")
        results = {name: np.empty(x.shape, np.float32) for name, x in self._outputs.items()}
        for tensor, array in zip(self._outputs.values(), results.values(), strict=True):
            ggml.ggml_backend_tensor_get(tensor.handle, array.ctypes.data, 0, array.nbytes)
        return results
