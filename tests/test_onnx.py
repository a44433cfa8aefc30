"""voxrt's own operators for ONNX Runtime. test_backends.py has the rest."""

import platform

import numpy as np
import onnx
import onnx_ir
import pytest
import torch

import voxrt
from material import SAMPLE
from voxrt import BackendError
from voxrt.backends import EngineOptions
from voxrt.backends.onnx import OnnxGraph, ort
from voxrt_exporters.rounding import Scheme, restore, round_weights
from voxrt_exporters.targets.onnx import to_onnx
from voxrt_exporters.targets.onnx_panels import Panels

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for x86")


def test_a_bundle_gives_the_same_without_the_operators(seeded_bundle, monkeypatch):
    def results():
        model = voxrt.load(seeded_bundle, threads=2, time_ops=True)
        recognizer = model._speech().recognizer
        cursor = recognizer.new_cursor(2)
        for row, samples in enumerate([SAMPLE, SAMPLE[:30000]]):
            cursor.start(row, recognizer.encode(recognizer.front_end.log_mel(samples)))
            cursor.step(row, [[5, 6, 7]])
        step = cursor.step(0, [[8], [9]])
        return {time.op for time in model.backend.op_times()}, step.logits, step.attention

    operators, *own = results()
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda *_: None)
    others, *standard = results()
    assert operators - others >= {
        "Int16Attention",
        "Int8MemoryAttention",
        "CachedAttention",
        "RowProjection",
    }
    # Any difference at all can round a later activation the other way.
    for found, expected in zip(own, standard, strict=True):
        assert np.abs(found - expected).mean() < 0.03 * np.abs(expected).mean()


def test_the_operator_takes_batches_and_refuses_bad_shapes(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 23, "voxrt": 1]>
    graph (float[?,?,?] q, float[?,?,?] k, float[?,?,?] v, float[?,?] b) => (float[?,?,?] y) {
        y = voxrt.Int16Attention <heads = 2> (q, k, v, b)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "graph.onnx")
    graph = OnnxGraph(tmp_path / "graph.onnx", EngineOptions(threads=2))
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, 70, 2, 8), np.float32)
    weights = np.exp(np.einsum("bqhd,bthd->bhqt", q, k) / 8**0.5)
    expected = np.einsum("bhqt,bthd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    inputs = {name: x.reshape(3, 70, 16) for name, x in zip("qkv", (q, k, v), strict=True)}
    inputs["b"] = np.zeros((1, 70), np.float32)
    np.testing.assert_allclose(graph.run(inputs)["y"], expected.reshape(3, 70, 16), atol=2e-3)
    for name in "kvb":
        with pytest.raises(BackendError, match="wrong shapes"):
            graph.run(inputs | {name: inputs[name][:, :5].copy()})


SCHEMES = [
    Scheme(bits=8, paired=True, activations="tensor"),
    Scheme(bits=8, paired=True, activations="row"),
    Scheme(bits=8, activations="block", activation_block=128),
    Scheme(bits=8, blocks=True, activations="block"),
    Scheme(bits=4, blocks=True, activations="block"),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: f"{s.activations}-{s.bits}-{s.blocks}")
def test_a_projection_of_odd_sizes_and_what_stands_in_for_it(scheme, tmp_path, monkeypatch):
    random, width = torch.Generator().manual_seed(0), 160 if scheme.blocks else 150
    shapes = (70, width), (70,), (2, 7, width)
    weight, bias, x = (torch.randn(shape, generator=random) for shape in shapes)
    x[0, 0] = 0
    levels, scale = round_weights(weight, scheme)
    panels = Panels(levels, scale, bias, scheme).eval()
    if scheme.bits == 8:
        assert torch.equal(panels.rows(torch.arange(70)), restore(levels, scale))
    panels.forward = panels.project
    onnx_ir.save(to_onnx(panels, (x,), {}, ["x"], ["y"]), path := tmp_path / "graph.onnx")

    own = OnnxGraph(path, EngineOptions(threads=2))
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda *_: None)
    for graph in (own, OnnxGraph(path, EngineOptions(threads=2))):
        error = graph.run({"x": x.numpy()})["y"] - (x @ restore(levels, scale).T + bias).numpy()
        assert np.abs(error).max() < 0.5  # of outputs that reach 40
    if scheme.activations != "tensor":  # whose kernel a CPU with AMX leaves out
        x[1, 2, 3] = torch.nan
        unknown = np.isnan(own.run({"x": x.numpy()})["y"])
        assert unknown[1, 2].all() and unknown.sum() == 70
