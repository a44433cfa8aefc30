"""Turns a .tflite file's weight inputs into constants."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from torch import Tensor

from voxrt.arrays import Array
from voxrt.errors import ExportError
from voxrt_exporters.rounding import BLOCK

MAX_BYTES = 2**31 - 2**26  # a flatbuffer's, less room for the graphs


@dataclass(frozen=True)
class Weight:
    values: Tensor
    """Floats, or levels."""
    scale: Tensor | None = None
    bits: int | None = None
    as_stored: bool = False
    """The graph takes it in its own type, and not as the floats that it stands for."""

    def example(self) -> Tensor:
        return torch.empty(self.values.shape, dtype=self.values.dtype if self.as_stored else None)


def fill_in(path: Path, weights: Mapping[str, Weight]) -> None:
    model = flatbuffer_utils.read_model(str(path))
    editor = _Editor(model)
    for signature in model.signatureDefs:
        graph = model.subgraphs[signature.subgraphIndex]
        lent = {
            x.tensorIndex: weights[x.name.decode()]
            for x in signature.inputs
            if x.name.decode() in weights
        }
        signature.inputs = [x for x in signature.inputs if x.tensorIndex not in lent]
        graph.inputs = [index for index in graph.inputs if index not in lent]
        read = {index for operator in graph.operators for index in operator.inputs}
        for index in lent.keys() & read:
            editor.fill(graph, index, lent[index])
    if sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None) > MAX_BYTES:
        raise ExportError("a .tflite file holds at most 2 GB; choose a lower --precision")
    flatbuffer_utils.write_model(model, str(path))


class _Editor:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._buffers: dict[tuple[int, str], int] = {}

    def fill(self, graph: Any, index: int, weight: Weight) -> None:
        tensor, values = graph.tensors[index], weight.values
        if values.dtype == torch.float16:
            widening = schema.OperatorT()
            widening.opcodeIndex = self._code(schema.BuiltinOperator.DEQUANTIZE, version=3)
            widening.inputs, widening.outputs = [self._half(graph, tensor, values)], [index]
            graph.operators.insert(0, widening)
            return
        tensor.buffer = self._buffer(values, "int4" if weight.bits == 4 else str(values.dtype))
        if weight.scale is None:
            return
        tensor.type = schema.TensorType.INT4 if weight.bits == 4 else schema.TensorType.INT8
        tensor.quantization = rounding = schema.QuantizationParametersT()
        if weight.bits == 8:
            rounding.scale, rounding.zeroPoint = (
                weight.scale[:, 0].numpy(),
                np.zeros(len(values), np.int64),
            )
        else:
            rounding.detailsType = schema.QuantizationDetails.BlockwiseQuantization
            rounding.details = blocks = schema.BlockwiseQuantizationT()
            blocks.scales, blocks.zeroPoints = self._half(graph, tensor, weight.scale), -1
            blocks.blockSize = BLOCK
        for operator in graph.operators:
            if index in operator.inputs:
                if not isinstance(operator.builtinOptions, schema.FullyConnectedOptionsT):
                    raise ExportError("LiteRT did not keep a projection whole; choose fp16 or fp32")
                operator.builtinOptions.asymmetricQuantizeInputs = True
                operator.opcodeIndex = self._code(
                    schema.BuiltinOperator.FULLY_CONNECTED, version=12
                )

    def _half(self, graph: Any, owner: Any, values: Tensor) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.type = owner.name + b"_half", schema.TensorType.FLOAT16
        tensor.shape, tensor.buffer = list(values.shape), self._buffer(values, "torch.float16")
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def _buffer(self, values: Tensor, kind: str) -> int:
        if (key := (values.data_ptr(), kind)) not in self._buffers:
            data: Array = (
                (values.half() if kind == "torch.float16" else values).contiguous().numpy()
            )
            data = data.reshape(-1).view(np.uint8)
            self._buffers[key] = len(self._model.buffers)
            self._model.buffers.append(buffer := schema.BufferT())
            buffer.data = data[0::2] & 15 | data[1::2] << 4 if kind == "int4" else data
        return self._buffers[key]

    def _code(self, builtin: int, version: int) -> int:
        codes = self._model.operatorCodes
        for index, code in enumerate(codes):
            if (code.builtinCode, code.version) == (builtin, version):
                return index
        codes.append(code := schema.OperatorCodeT())
        code.builtinCode = code.deprecatedBuiltinCode = builtin
        code.version = version
        return len(codes) - 1
