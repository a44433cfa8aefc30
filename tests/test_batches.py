"""Recordings that share batches, on one thread or two."""

import gc
import itertools
import threading
import weakref

import pytest
import soundfile

import voxrt
from material import LIBRARY, LIGHTS, RATE, RIVER, RIVER_WORDS, clip, join, silence, words
from voxrt import timing
from voxrt.pipelines.batch import Batch

LONG = join(*[RIVER, silence(3), LIGHTS, silence(3)] * 6)
MIXED = [LIGHTS, clip("05-es.opus")[0], silence(2), LONG, clip("05-es.opus")[0][RATE:], LIBRARY]


def lanes():
    return [thread for thread in threading.enumerate() if thread.name.startswith("voxrt_")]


@pytest.mark.parametrize("options", [{"word_times": True}, {"beam_size": 2}])
def test_each_gives_what_it_would_alone_on_one_thread(model, options):
    alone = voxrt.load(model.bundle.folder, threads=1)
    with timing.record() as spans:
        found = [job.result() for job in model.transcribe_each(iter(MIXED), **options)]
    assert found == [alone.transcribe(audio, **options) for audio in MIXED]
    assert [result.language for result in found] == ["en", "es", None, "en", "es", "en"]
    assert len({span.thread for span in spans if span.stage == "step"}) == 2
    assert not lanes()


def test_results_can_be_taken_in_any_order_and_a_bad_file_stops_no_other(model, tmp_path):
    soundfile.write(good := tmp_path / "good.wav", RIVER, RATE)
    first, missing, skipped, last = model.transcribe_each([good, tmp_path / "no.wav", LIGHTS, good])
    assert words(last.result().text) == words(first.result().text) == RIVER_WORDS
    with pytest.raises(voxrt.AudioError, match=r"no\.wav: no such file"):
        missing.result()
    assert skipped.result() == model.transcribe(LIGHTS)
    with pytest.raises(voxrt.OptionError, match="a list of recordings"):
        model.transcribe_each(str(good))


def test_an_endless_supply_is_read_only_a_little_ahead(model):
    taken = itertools.count()
    jobs = model.transcribe_each((RIVER for _ in taken), language="en")
    assert words(next(jobs).result().text) == RIVER_WORDS
    assert next(taken) < 40
    del jobs
    assert not lanes()


def test_a_failure_in_a_lane_is_raised_and_no_later_result_looks_whole(model, monkeypatch):
    def fail(*_):
        raise voxrt.BackendError("out of order")

    monkeypatch.setattr(Batch, "_judge", fail)
    first, second = model.transcribe_each([LONG, LIGHTS])
    with pytest.raises(voxrt.BackendError, match="out of order"):
        first.result()
    with pytest.raises(voxrt.VoxrtError, match="an earlier error"):
        second.result()
    assert not lanes()


def test_a_cancel_frees_the_batches_without_a_garbage_collection(model, monkeypatch):
    cancel, batches, judge = voxrt.Cancel(), [], Batch._judge

    def judge_and_cancel(batch, *found):
        batches.append(weakref.ref(batch))
        judge(batch, *found)
        cancel.set()

    monkeypatch.setattr(Batch, "_judge", judge_and_cancel)
    gc.disable()
    try:
        assert model.transcribe(LONG, cancel=cancel).cancelled
        assert batches and not any(batch() for batch in batches) and not lanes()
    finally:
        gc.enable()


def test_clips_share_one_state_and_leave_no_trace_in_it(model, monkeypatch):
    expected = voxrt.load(model.bundle.folder).transcribe(LIGHTS, word_times=True)
    model, made = voxrt.load(model.bundle.folder), []
    new_state = model.backend.new_state
    monkeypatch.setattr(model.backend, "new_state", lambda n: made.append(n) or new_state(n))
    model.transcribe(LIBRARY)
    assert model.transcribe(LIGHTS, word_times=True) == expected and len(made) == 1

    model.transcribe(LIGHTS, beam_size=2)  # which makes it too large to keep
    monkeypatch.setattr(Batch, "_judge", None)
    for count in (2, 3):  # nor is it kept after a failure
        with pytest.raises(TypeError):
            model.transcribe(LIGHTS)
        assert len(made) == count
