"""The parity gate, and that nothing half-made replaces anything."""

import dataclasses
import errno
import shutil

import pytest

import voxrt
import voxrt_exporters
from material import assert_refused, run
from voxrt import ExportError
from voxrt.bundle import Bundle
from voxrt_exporters.families import whisper_graphs
from voxrt_exporters.publish import staging
from voxrt_exporters.targets import onnx, onnx_layers


@pytest.fixture
def existing(seeded_bundle, tmp_path):
    """A good bundle at the destination, which must come through whole and alone."""
    folder = shutil.copytree(seeded_bundle, tmp_path / "out")
    yield folder
    assert Bundle.open(folder).manifest == voxrt.load(seeded_bundle).bundle.manifest
    Bundle.open(folder).verify()
    assert list(tmp_path.iterdir()) == [folder]


def test_parity_is_recorded_and_no_local_path_is(seeded_bundle):
    parity = Bundle.open(seeded_bundle).manifest.parity
    assert parity.status == "ran"
    assert 0 < parity.loss.divergence < parity.loss.limit
    for path in seeded_bundle.iterdir():
        data = path.read_bytes()
        assert (
            b"site-packages" not in data and str(seeded_bundle.parent.parent).encode() not in data
        )


def test_a_cache_that_is_lowered_wrongly_fails(seeded_checkpoint, existing, monkeypatch):
    right = onnx_layers.CachedAttention.forward

    def forgetful(self, qkv, positions):  # right for a prefill, wrong for every cached step
        return right(self, qkv, positions - positions[:, :1])

    monkeypatch.setattr(onnx_layers.CachedAttention, "forward", forgetful)
    with pytest.raises(ExportError, match=r"parity failed.*fp32 model in torch"):
        voxrt_exporters.export(seeded_checkpoint, existing, precision="fp32")


def test_a_family_that_differs_from_its_source_fails(seeded_checkpoint, existing, monkeypatch):
    monkeypatch.setattr(
        whisper_graphs.EncoderBlock, "forward", lambda self, x, bias: -x + bias[0, 0, 0, 0] * 0
    )
    with pytest.raises(ExportError, match=r"parity failed.*source model"):
        voxrt_exporters.export(seeded_checkpoint, existing, precision="fp32")


def test_a_full_disk(seeded_checkpoint, existing, monkeypatch):
    def lower(graphs, folder, scheme):
        (folder / "encoder.onnx").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(onnx, "TARGET", dataclasses.replace(onnx.TARGET, lower=lower))
    with pytest.raises(ExportError, match=r"No space left.*free some space"):
        voxrt_exporters.export(seeded_checkpoint, existing)


def test_a_finished_bundle_replaces_the_old(seeded_bundle, tmp_path):
    with staging(shutil.copytree(seeded_bundle, tmp_path / "out")) as folder:
        (folder / "new").touch()
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["out", "out/new"]


def test_other_files_are_never_replaced(seeded_checkpoint, existing):
    (existing / "notes.txt").write_text("mine")
    for destination in (existing, existing / "notes.txt", seeded_checkpoint):
        with pytest.raises(ExportError, match="choose a"):
            voxrt_exporters.export(seeded_checkpoint, destination)
    assert (existing / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("whisper-base", {"target": "tensorrt"}, "unknown target"),
        ("whisper-base", {"precision": "int2"}, "no 'int2'"),
        ("./no/such/folder", {}, "not a checkpoint folder"),
    ],
)
def test_bad_arguments(tmp_path, source, options, cause):
    with pytest.raises(ExportError, match=cause):
        voxrt_exporters.export(source, tmp_path / "out", **options)


def test_no_network_on_first_use(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "VOXRT_CACHE": str(tmp_path / "c")}
    done = run("transcribe", "--sample", env=offline | {"HF_HUB_CACHE": str(tmp_path)})
    done.stderr = done.stderr.splitlines()[-1]
    assert_refused(done, 1, "could not download openai/whisper-base")
    assert not [path for path in (tmp_path / "c").iterdir() if path.suffix != ".lock"]
