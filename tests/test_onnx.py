"""voxrt's own operator for ONNX Runtime. test_backends.py has the rest."""

import platform

import numpy as np
import onnx
import pytest

from voxrt import BackendError
from voxrt.backends import EngineOptions
from voxrt.backends.onnx import OnnxGraph, ort

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for x86")


def test_a_bundle_gives_the_same_without_the_operator(seeded_bundle):
    features = np.random.default_rng(0).standard_normal((1, 700, 80), np.float32)
    inputs = {"features": features, "lengths": np.array([651]), "padding_bias": np.zeros(64, "f")}
    own = OnnxGraph(seeded_bundle / "encoder.onnx", EngineOptions(threads=2, time_ops=True))
    found = own.run(inputs)["encoded"]
    assert "Int16Attention" in {time.op for time in own.op_times("encoder")}
    (standard,) = ort.InferenceSession(seeded_bundle / "encoder.onnx").run(None, inputs)
    # Any difference at all can round a later activation the other way.
    assert np.abs(found - standard).mean() < 0.01 * np.abs(standard).mean()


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
