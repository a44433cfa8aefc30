"""Reads a GGUF file's weights onto a device, and its graphs."""

import ctypes
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ggml
import msgspec
import numpy as np

from voxrt.backends.ggml.graph import GRAPHS_KEY, Graph
from voxrt.backends.ggml.tensors import F16, F32, Layouts, Tensor, require

_TYPES = (F32, F16, ggml.GGML_TYPE_BF16, ggml.GGML_TYPE_Q8_0, ggml.GGML_TYPE_Q4_0)


def new_context(tensors: int, owned: ExitStack, more_bytes: int = 0) -> Any:
    """Room to describe this many tensors. Their data goes in buffers."""
    size = tensors * ggml.ggml_tensor_overhead() + more_bytes
    context = ggml.ggml_init(ggml.ggml_init_params(size, None, True))
    owned.callback(ggml.ggml_free, context)
    return context


def read_model(
    path: Path, device: Any, owned: ExitStack
) -> tuple[dict[str, Graph], dict[str, Tensor]]:
    with ExitStack() as reading:
        described = ggml.ggml_context_p_ctypes()
        settings = ggml.gguf_init_params(no_alloc=True, ctx=ctypes.pointer(described))
        file = ggml.gguf_init_from_file(bytes(path), settings)
        require(file, "it is not a whole GGUF file")
        reading.callback(ggml.gguf_free, file)
        reading.callback(ggml.ggml_free, described.value)
        key = ggml.gguf_find_key(file, GRAPHS_KEY.encode())
        require(key >= 0 and ggml.gguf_get_kv_type(file, key) == ggml.GGUF_TYPE_STRING, "no graphs")
        graphs = msgspec.json.decode(ggml.gguf_get_val_str(file, key), type=dict[str, Graph])

        stored, offsets = {}, {}
        for index in range(ggml.gguf_get_n_tensors(file)):
            name = ggml.gguf_get_tensor_name(file, index).decode()
            handle = ggml.ggml_get_tensor(described.value, name.encode())
            offsets[name] = ggml.gguf_get_data_offset(file) + ggml.gguf_get_tensor_offset(
                file, index
            )
            require(
                offsets[name] + ggml.ggml_nbytes(handle) <= path.stat().st_size, "it is cut short"
            )
            require(handle.contents.type in _TYPES, f"{name} has an unknown type")
            shape = tuple(reversed(handle.contents.ne[: ggml.ggml_n_dims(handle)]))
            stored[name] = Tensor(handle, shape, handle.contents.type)
        weights = _allocate(stored, _only_multiplied(graphs), device, owned)

    for name, weight in weights.items():
        data = np.fromfile(path, np.uint8, ggml.ggml_nbytes(weight.handle), offset=offsets[name])
        ggml.ggml_backend_tensor_set(weight.handle, data.ctypes.data, 0, data.nbytes)
    return graphs, weights


def _only_multiplied(graphs: Mapping[str, Graph]) -> set[str]:
    """The weights that no operator but `project` reads, and whose layout is therefore free."""
    multiplied: set[str] = set()
    other: set[str] = set()
    for graph in graphs.values():
        names = {i: node.names for i, node in enumerate(graph.nodes) if node.op == "weight"}
        other.update(*(names.get(i, ()) for i in (*graph.outputs.values(), *graph.writes)))
        for node in graph.nodes:
            for place, source in enumerate(node.inputs):
                (multiplied if (node.op, place) == ("project", 1) else other).update(
                    names.get(source, ())
                )
    return multiplied - other


def _allocate(
    stored: Mapping[str, Tensor], free: set[str], device: Any, owned: ExitStack
) -> dict[str, Tensor]:
    """A processor may offer kinds of buffer that interleave weights for faster products."""
    usual, packing = ggml.ggml_backend_dev_buffer_type(device), _packing_buffer_types(device)
    layouts = {kind: Layouts(new_context(len(stored) + 1, owned)) for kind in (*packing, usual)}
    weights, kinds = {}, set()
    for name, tensor in stored.items():
        kind = next((k for k in packing if name in free and _suits(device, k, tensor)), usual)
        weights[name] = layouts[kind].new(tensor.shape, tensor.type)
        kinds.add(kind)
    for kind in kinds:
        buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(layouts[kind].context, kind)
        if not buffer:
            raise MemoryError("the weights do not fit the device")
        owned.callback(ggml.ggml_backend_buffer_free, buffer)
        ggml.ggml_backend_buffer_set_usage(buffer, ggml.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    return weights


def _packing_buffer_types(device: Any) -> list[int]:
    registry = ggml.ggml_backend_dev_backend_reg(device)
    address = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    kinds: list[int] = []
    if address:
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(device)
        while kind := listed[len(kinds)]:
            kinds.append(kind)
    return kinds


def _suits(device: Any, kind: int, stored: Tensor) -> bool:
    """ggml answers this only of a product whose weight is in such a buffer, if an empty one."""
    if len(stored.shape) != 2:
        return False
    with ExitStack() as trial:
        layouts = Layouts(new_context(3, trial))
        weight, x = layouts.new(stored.shape, stored.type), layouts.new(stored.shape[1:], F32)
        buffer = ggml.ggml_backend_buft_alloc_buffer(kind, 0)
        trial.callback(ggml.ggml_backend_buffer_free, buffer)
        weight.handle.contents.buffer = buffer
        product = layouts.call("mul_mat", stored.shape[:1], weight, x)
        return bool(ggml.ggml_backend_dev_supports_op(device, product.handle))
