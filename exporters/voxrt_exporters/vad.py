"""Copies Silero VAD from its makers' package into a bundle."""

import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import soundfile
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from voxrt.arrays import Floats
from voxrt.audio.vad import VoiceDetector
from voxrt.backends import EngineOptions
from voxrt.backends.onnx import OnnxGraph
from voxrt.catalog import SAMPLE
from voxrt.errors import ExportError
from voxrt.manifest import VadInfo

INFO = VadInfo("vad.onnx", frame_samples=512, context_samples=64, state_size=128)


def packaged_file(name: str) -> Path:
    # Not by importing the package, which limits torch to one thread.
    files = metadata.distribution("silero-vad").files or []
    return Path(next(file for file in files if file.name == name).locate())


def write_vad(bundle: Path) -> VadInfo:
    original = packaged_file("silero_vad_16k_sequence.onnx")
    model = onnx.load(original)
    _convolutions_to_products(model.graph, _convolution_lengths(model))
    onnx.save(model, bundle / INFO.file)
    if not np.allclose(_on_sample(bundle / INFO.file), _on_sample(original), atol=1e-3):
        raise ExportError("this silero-vad has a model of another shape; install silero-vad 6.3")
    shutil.copyfile(packaged_file("LICENSE"), bundle / "vad.LICENSE")
    return INFO


def _on_sample(path: Path) -> Floats:
    detector = VoiceDetector(INFO, OnnxGraph(path, EngineOptions(threads=1)).run)
    return detector.push(soundfile.read(SAMPLE, dtype="float32")[0]).probability


def _convolution_lengths(model: onnx.ModelProto) -> dict[str, int]:
    """How many steps long each convolution's input is."""
    names = [node.input[0] for node in model.graph.node if node.op_type == "Conv"]
    frame = np.zeros((1, INFO.context_samples + INFO.frame_samples), np.float32)
    state = np.zeros((1, 1, INFO.state_size), np.float32)
    values = ReferenceEvaluator(model).run(names, {"input": frame, "h": state, "c": state})
    return {name: np.shape(value)[-1] for name, value in zip(names, values, strict=True)}


def _convolutions_to_products(graph: onnx.GraphProto, lengths: dict[str, int]) -> None:
    """The same arithmetic, several times faster.

    Each 32 ms frame is a batch row only a few steps long, and ONNX Runtime convolves the rows one
    by one. As a matrix product, they all go at once.
    """
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []

    def add(op: str, source: str, *constants: np.ndarray, **attributes: object) -> str:
        name = f"product{len(nodes)}"
        names = [f"{name}_{index}" for index in range(len(constants))]
        graph.initializer.extend(map(numpy_helper.from_array, constants, names))
        nodes.append(helper.make_node(op, [source, *names], [name], **attributes))  # type: ignore[arg-type]
        return name

    for node in graph.node:
        # The last convolution, of width 1, runs along the frames and is fast as it is.
        if node.op_type != "Conv" or weights[node.input[1]].shape[2] == 1:
            nodes.append(node)
            continue
        settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        kernel, (pad, _), (stride,) = weights[node.input[1]], settings["pads"], settings["strides"]
        (outs, ins, width), length = kernel.shape, lengths[node.input[0]]
        starts = np.arange(-pad, length + pad - width + 1, stride)
        if ins == 1:  # the STFT: cut the frame into its windows
            x = add("Gather", node.input[0], starts[:, None] + np.arange(width), axis=2)
            x = add("MatMul", add("Reshape", x, np.array([-1, width])), kernel[:, 0].T.copy())
            add("Transpose", add("Reshape", x, np.array([-1, len(starts), outs])), perm=[0, 2, 1])
        else:  # so few steps that one dense matrix can map them all
            dense = np.zeros((ins, length + 2 * pad, outs, len(starts)), np.float32)
            for step, start in enumerate(starts + pad):
                dense[:, start : start + width, :, step] = kernel.transpose(1, 2, 0)
            matrix = dense[:, pad : pad + length].reshape(ins * length, -1)
            bias = np.repeat(weights[node.input[2]], len(starts))
            x = add("Gemm", add("Flatten", node.input[0]), matrix, bias)
            add("Reshape", x, np.array([-1, outs, len(starts)]))
        nodes[-1].output[0] = node.output[0]

    used = {name for node in nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in used]
    rebuilt = helper.make_graph(nodes, graph.name, graph.input, graph.output, kept)
    graph.CopyFrom(rebuilt)
