"""QNN, on Qualcomm's x86 emulator. test_backends.py and test_causal_lm.py have the rest."""

import pytest

import voxrt
import voxrt_exporters
from material import run
from seeded_text import save_language_model

pytest.importorskip("onnxruntime_qnn")


def test_each_graph_is_one_context_binary(seeded):
    import onnx

    folder = seeded["qnn-int8"]
    assert len(list(folder.glob("*_qnn.bin"))) == 6
    for path in set(folder.glob("*.onnx")) - {folder / "vad.onnx"}:
        assert [node.op_type for node in onnx.load(path).graph.node] == ["EPContext"]
    assert "emulated on x86" in run("inspect", folder).stdout
    with pytest.raises(voxrt.BackendError, match="no 'cpu' provider here, only htp"):
        voxrt.load(folder, provider="cpu")


def test_a_named_soc_and_the_users_own_text(tmp_path):
    save_language_model(tmp_path / "in")
    (text := tmp_path / "mine.txt").write_bytes(
        "\ufeffSome text of my own.\r\n\r\nAnd more, ça va?".encode() * 9
    )
    out = voxrt_exporters.export(
        tmp_path / "in", tmp_path / "out", target="qnn", soc="sm8550", calibration=[text]
    )
    assert voxrt.load(out).bundle.manifest.target_settings["htp_arch"] == "73"
    done = run("generate", "--model", out, "--max-tokens", 3, "Hello")
    assert (done.returncode, done.stderr) == (0, "")
    text.write_bytes("é".encode("utf-16"))
    for options, cause in [
        ({"soc": "A17"}, "unknown SoC"),
        ({"qnn_back_end": "dsp"}, "no 'dsp' back end"),
        ({"calibration": [text]}, "not UTF-8"),
    ]:
        with pytest.raises(voxrt.ExportError, match=cause):
            voxrt_exporters.export(tmp_path / "in", tmp_path / "other", target="qnn", **options)


def test_an_operator_that_would_fall_back_on_the_cpu_is_named(tmp_path):
    import torch

    class Determinant(torch.nn.Module):
        def forward(self, x):
            return torch.linalg.det(x.relu())

    with pytest.raises(voxrt.ExportError, match="QNN cannot run Det"):
        voxrt_exporters.export(
            Determinant(), tmp_path / "out", example_inputs=torch.rand(2, 3, 3), target="qnn"
        )
