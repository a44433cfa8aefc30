"""voxrt's own operators for ONNX Runtime. test_backends.py has the rest."""

import platform

import numpy as np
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
from voxrt_exporters.targets.onnx_functions import define_own_operators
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
        "Int8Attention",
        "Int8Memory",
        "Int8MemoryAttention",
        "CachedAttention",
        "RowProjection",
    }
    # Any difference at all can round a later activation the other way.
    for found, expected in zip(own, standard, strict=True):
        assert np.abs(found - expected).mean() < 0.03 * np.abs(expected).mean()


@pytest.mark.parametrize("fixed", [0, 6])
def test_attention_takes_batches_and_refuses_bad_shapes(fixed, tmp_path, monkeypatch):
    text = """<ir_version: 10, opset_import: ["": 23, "voxrt": 1]>
    graph (float[?,?,?] x, float[?,?,?] k, float[?,?,?] v, float[?,?] b) => (float[?,?,?] y) {
        y = voxrt.Int8Attention <heads = 2> (x, k, v, b)
    }"""
    model = onnx_ir.from_onnx_text(text)
    define_own_operators(model)
    onnx_ir.save(model, path := tmp_path / "graph.onnx")
    q, k, v = np.random.default_rng(0).standard_normal((3, 3, fixed + 70, 2, 8), np.float32)
    k[:, :fixed], v[:, :fixed] = k[0, :fixed], v[0, :fixed]
    weights = np.exp(np.einsum("bqhd,bthd->bhqt", q[:, fixed:], k) / 8**0.5)
    expected = np.einsum("bhqt,bthd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    inputs = {
        "x": np.concatenate([q, k, v], axis=2)[:, fixed:].reshape(3, 70, 48).copy(),
        "k": k[0, :fixed].reshape(1, fixed, 16),
        "v": v[0, :fixed].reshape(1, fixed, 16),
        "b": np.zeros((1, fixed + 70), np.float32),
    }
    own = OnnxGraph(path, EngineOptions(threads=2))
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda *_: None)
    for graph, limit in (own, 0.05), (OnnxGraph(path, EngineOptions(threads=2)), 1e-5):
        found = graph.run(inputs)["y"]
        np.testing.assert_allclose(found, expected.reshape(3, 70, 16), atol=limit)
    for name in inputs:
        with pytest.raises(BackendError, match="wrong shapes"):
            own.run(inputs | {name: inputs[name][..., :5].copy()})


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


def test_a_projection_with_its_gelu_and_what_stands_in_for_it(tmp_path, monkeypatch):
    # Each input passes straight through, so that an error in the GELU cannot hide in a sum.
    levels, scale = round_weights(torch.eye(150), SCHEMES[0])
    times = torch.linspace(0.5, 1, 150)
    panels = Panels(levels, scale, None, SCHEMES[0]).eval()
    panels.forward = lambda x: panels.project(x, times)
    x = torch.linspace(-6, 1, 150)[None]
    x[0, 0] = -1e4
    onnx_ir.save(to_onnx(panels, (x,), {}, ["x"], ["y"]), path := tmp_path / "graph.onnx")
    own = OnnxGraph(path, EngineOptions(threads=2))
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda *_: None)
    expected = torch.nn.functional.gelu(x) * times
    for graph in (own, OnnxGraph(path, EngineOptions(threads=2))):
        found = graph.run({"x": x.numpy()})["y"]
        np.testing.assert_allclose(found, expected, atol=float(expected.max()) / 250)
