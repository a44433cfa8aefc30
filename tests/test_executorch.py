"""ExecuTorch: the binding, its kernels, and the Core ML delegate. test_backends.py has the rest."""

import json
import sys
import threading

import numpy as np
import pytest

import voxrt
from material import SAMPLE, SAMPLE_WORDS, assert_refused, run, words
from voxrt.bundle import Bundle


@pytest.fixture(scope="module")
def bundle(seeded):
    seeded.start("executorch-int8", "executorch-coreml-fp16")
    return seeded["executorch-int8"]


def method(bundle, name, path=None):
    voxrt.load(bundle)  # which loads the libraries
    from voxrt._executorch import Method

    graph = Bundle.open(bundle).manifest.graphs[name]
    data = list(map(str, bundle.glob("*.ptd")))
    return Method(str(path or bundle / graph.file), data, name, graph.uses + graph.fills, 1, False)


def encoder_inputs(frames):
    return [np.ones((1, frames, 80), np.float32), np.array([frames]), np.zeros(64, np.float32)]


def test_real_weights_transcribe_a_file_and_a_stream(tiny):
    tiny.start("executorch-int8", "coreml-fp16")
    done = run("transcribe", "--sample", "--model", tiny["executorch-int8"])
    assert (words(done.stdout), done.stderr) == (SAMPLE_WORDS, "")
    with voxrt.load(tiny["executorch-int8"]).stream(language="en") as stream:
        updates = [update for chunk in np.array_split(SAMPLE, 25) for update in stream.feed(chunk)]
        assert words("".join(u.committed for u in updates + stream.finish())) == SAMPLE_WORDS


def test_the_profile_has_each_operator(bundle):
    done = run("profile", "--model", bundle, "--runs", 1, "--ops", "--json", "-")
    ops = {(op["graph"], op["op"]): op["total_ms"] for op in json.loads(done.stdout)["ops"]}
    assert ops["encoder", "attention"] > 0 and ops["decoder", "cached_attention"] > 0
    assert any(graph == "decoder" and op.startswith("Fully Connected") for graph, op in ops)


def test_results_are_not_copied_and_outlive_later_runs(bundle):
    encoder = method(bundle, "encoder")
    (first,) = encoder.run(encoder_inputs(300), [])
    kept = first.copy()
    for frames in (2, 400, 300, 100):
        assert encoder.run(encoder_inputs(frames), [])[0].shape == (1, frames // 2, 64)
    del encoder
    assert not first.flags.owndata
    np.testing.assert_array_equal(first, kept)


def test_other_threads_run_during_inference(bundle):
    encoder, ticks, done = method(bundle, "encoder"), [], threading.Event()

    def tick():
        while not done.wait(0):
            ticks.append(None)
            done.wait(1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so a thread gives the GIL up only of its own accord
    try:
        (thread := threading.Thread(target=tick)).start()
        inputs, before = encoder_inputs(3000), len(ticks)
        for _ in range(5):
            encoder.run(inputs, [])
        during = len(ticks) - before
    finally:
        sys.setswitchinterval(interval)
        done.set()
        thread.join()
    assert during > 0


def test_the_binding_itself_refuses_what_would_overrun(bundle, tmp_path, capfd):
    decoder, layout = method(bundle, "decoder"), Bundle.open(bundle).manifest
    infos = [layout.state[name] for name in layout.graphs["decoder"].uses]
    state = [np.zeros((1, s.heads, s.capacity, s.head_size), s.dtype) for s in infos]

    def step(rows=1, first=0, length=9, state=state):
        tokens = np.ones((rows, 2), np.int64)
        memory = np.zeros((rows, 9), np.float32), np.full(rows, length)
        return decoder.run([tokens, tokens * first, np.array([0]), *memory], state)

    for call, cause in [
        (lambda: step(rows=2), "not bound for every row"),
        (lambda: step(first=447), "do not fit the cache"),
        (lambda: step(length=10), "length is out of range"),
        (lambda: step(state=[s[:, :, :5].copy() for s in state]), "wrong type or shape"),
        (lambda: method(bundle, "encoder").run(encoder_inputs(3002), []), "resize"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            call()
    assert step()[0].shape[:2] == (1, 1)
    (cut := tmp_path / "cut.pte").write_bytes((bundle / "model.pte").read_bytes()[:50_000])
    with pytest.raises(RuntimeError):
        method(bundle, "encoder", cut)
    assert capfd.readouterr() == ("", "")


def test_the_core_ml_delegate_reports_its_share(bundle, seeded):
    folder = seeded["executorch-coreml-fp16"]
    manifest = Bundle.open(folder).manifest
    assert list(manifest.graphs["encoder"].delegates) == ["CoreMLBackend"]
    assert "XnnpackBackend" in manifest.graphs["decoder"].delegates
    assert "(100%)" in run("inspect", folder).stdout
    if sys.platform == "darwin":
        assert manifest.parity.status == "ran"
    else:
        assert (manifest.parity.status, manifest.parity.lowering) == ("not run", None)
        assert_refused(run("transcribe", "--sample", "--model", folder), 1, "only on macOS 15")


def test_a_provider_that_the_bundle_lacks_is_refused(bundle):
    with pytest.raises(voxrt.BackendError, match="no 'cuda' provider"):
        voxrt.load(bundle, provider="cuda")
