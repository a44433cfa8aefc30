"""What every backend must do, on seeded weights."""

import numpy as np
import pytest

import voxrt
import voxrt_exporters
from material import LIGHTS, RIVER


@pytest.fixture(scope="module", params=["onnx-int8", "onnx-fp32"])
def recognizer(request, seeded_checkpoint, seeded_bundle, tmp_path_factory):
    target, precision = request.param.split("-")
    bundle = seeded_bundle
    if request.param != "onnx-int8":
        out = tmp_path_factory.mktemp("bundle")
        bundle = voxrt_exporters.export(seeded_checkpoint, out, target=target, precision=precision)
    return voxrt.load(bundle)._recognizer


@pytest.fixture(scope="module")
def memories(recognizer):
    return [recognizer.encode(recognizer.front_end.log_mel(audio)) for audio in (LIGHTS, RIVER)]


TOKENS = [260, 261, 265, 269, 40, 41, 42, 43]


def at_once(recognizer, memory, tokens=TOKENS):
    cursor = recognizer.new_cursor(1)
    cursor.start(0, memory)
    return cursor.step(0, [tokens], range(len(tokens))).logits[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_output_depends_on_the_audio(recognizer, memories):
    assert np.abs(at_once(recognizer, memories[0]) - at_once(recognizer, memories[1])).max() > 0.1


def test_one_at_a_time_equals_several_at_once_whatever_shares_the_batch(recognizer, memories):
    cursor = recognizer.new_cursor(2)
    for row, memory in enumerate(memories):
        cursor.start(row, memory)
    cursor.step(1, [TOKENS[:3]])  # so the rows differ in position, as they do in length
    steps = [cursor.step(0, [[TOKENS[i]], [TOKENS[i + 3]]]).logits[:, 0] for i in range(5)]
    assert_close([step[0] for step in steps], at_once(recognizer, memories[0])[:5])
    assert_close([step[1] for step in steps], at_once(recognizer, memories[1])[3:])


def test_rewind_and_restart_leave_no_trace(recognizer, memories):
    cursor = recognizer.new_cursor(1)
    cursor.start(0, memories[1])
    cursor.step(0, [[7] * 20])
    cursor.start(0, memories[0])
    cursor.step(0, [[*TOKENS[:4], 9, 9, 9]])
    cursor.rewind(0, 3)
    found = cursor.step(0, [TOKENS[4:]], range(4)).logits[0]
    assert_close(found, at_once(recognizer, memories[0])[4:])


def test_a_copied_row_goes_on_as_its_source_would(recognizer, memories):
    cursor = recognizer.new_cursor(2)
    for row, memory in enumerate(memories):
        cursor.start(row, memory)
    cursor.step(1, [TOKENS[:-1]])
    cursor.copy_row(1, 0)
    assert_close(cursor.step(0, [TOKENS[-1:]]).logits[0, 0], at_once(recognizer, memories[1])[-1])


def test_interleaved_streams_stay_independent(recognizer, memories):
    cursors = [recognizer.new_cursor(1) for _ in memories]
    for cursor, memory in zip(cursors, memories, strict=True):
        cursor.start(0, memory)
    steps = [[cursor.step(0, [[token]]).logits[0, 0] for cursor in cursors] for token in TOKENS]
    for index, memory in enumerate(memories):
        assert_close([step[index] for step in steps], at_once(recognizer, memory))


def test_more_tokens_than_frames(recognizer, memories):
    tokens = list(range(len(memories[0].bias) + 20))
    for count in (len(tokens) - 20, len(tokens)):
        assert_close(
            at_once(recognizer, memories[0], tokens[:count])[:9],
            at_once(recognizer, memories[0], tokens[:9]),
        )


def test_overflow_and_bad_tokens_raise(recognizer, memories):
    assert (
        at_once(recognizer, memories[0], [1] * recognizer.capacity).shape[0] == recognizer.capacity
    )
    with pytest.raises(voxrt.ContextFullError):
        at_once(recognizer, memories[0], [1] * (recognizer.capacity + 1))
    with pytest.raises(voxrt.BackendError, match=r"decoder\.onnx"):
        at_once(recognizer, memories[0], [10**6])
