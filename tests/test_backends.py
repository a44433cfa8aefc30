"""The conformance suite: what every backend must do, on seeded weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import voxrt
from exports import load
from material import LIGHTS, RIVER
from voxrt.decoding.cursor import MASKED

# How far logits may differ between two ways to the same result. They reach about 3.
# Where the order of a sum depends on the batch, an activation can round the other way.
SAME_SUMS, REORDERED_SUMS = 1e-4, 0.03
TOLERANCES = {
    "onnx-int8": SAME_SUMS,
    "onnx-int4": REORDERED_SUMS,
    "onnx-fp32": SAME_SUMS,
    "executorch-int8": REORDERED_SUMS,
    "executorch-fp32": SAME_SUMS,
    "coreml-fp16": REORDERED_SUMS,
    "coreml-int4": REORDERED_SUMS,
    "ggml-int8": REORDERED_SUMS,
    "ggml-int4": REORDERED_SUMS,
    "ggml-bf16": REORDERED_SUMS,
    "ggml-fp32": SAME_SUMS,
    "litert-int8": REORDERED_SUMS,
    "qnn-int8": REORDERED_SUMS,
}
TOKENS = [260, 261, 265, 269, 40, 41, 42, 43]


@pytest.fixture(scope="module", params=TOLERANCES)
def name(request, seeded):
    seeded.start(*TOLERANCES)
    return request.param


@pytest.fixture(scope="module")
def loaded(name, seeded):
    return load(seeded[name])


@pytest.fixture(scope="module")
def recognizer(loaded):
    return loaded._speech().recognizer


@pytest.fixture(scope="module")
def memories(recognizer):
    return [recognizer.encode(recognizer.front_end.log_mel(audio)) for audio in (LIGHTS, RIVER)]


@pytest.fixture
def assert_close(name):
    return lambda found, expected: np.testing.assert_allclose(
        found, expected, atol=TOLERANCES[name]
    )


def at_once(recognizer, memory, tokens=TOKENS):
    cursor = recognizer.new_cursor(1)
    cursor.start(0, memory)
    return cursor.step(0, [tokens], range(len(tokens))).logits[0]


def one_by_one(recognizer, memory):
    cursor = recognizer.new_cursor(1)
    cursor.start(0, memory)
    return [cursor.step(0, [[token]]).logits[0, 0] for token in TOKENS]


def test_the_output_depends_on_the_audio_and_on_earlier_tokens(recognizer, memories):
    logits = at_once(recognizer, memories[0])[-1]
    assert np.abs(logits - at_once(recognizer, memories[1])[-1]).max() > 0.1
    assert np.abs(logits - at_once(recognizer, memories[0], [7, *TOKENS[1:]])[-1]).max() > 0.1


def test_cached_equals_uncached(recognizer, memories, assert_close):
    afresh = [at_once(recognizer, memories[0], TOKENS[: n + 1])[-1] for n in range(len(TOKENS))]
    assert_close(one_by_one(recognizer, memories[0]), afresh)


def test_one_at_a_time_equals_several_whatever_shares_the_batch(recognizer, memories, assert_close):
    cursor = recognizer.new_cursor(2)
    for row, memory in enumerate(memories):
        cursor.start(row, memory)
    cursor.step(1, [TOKENS[:3]])  # so the rows differ in position, as they do in length
    steps = [cursor.step(0, [[TOKENS[i]], [TOKENS[i + 3]]]).logits[:, 0] for i in range(5)]
    assert_close([step[0] for step in steps], at_once(recognizer, memories[0])[:5])
    assert_close([step[1] for step in steps], at_once(recognizer, memories[1])[3:])


def test_rewind_and_reset_leave_no_trace(recognizer, memories, assert_close):
    cursor = recognizer.new_cursor(1)
    cursor.start(0, memories[1])
    cursor.step(0, [[7] * 20])
    cursor.start(0, memories[0])
    cursor.step(0, [[*TOKENS[:4], 9, 9, 9]])
    cursor.rewind(0, 3)
    found = cursor.step(0, [TOKENS[4:]], range(4)).logits[0]
    assert_close(found, at_once(recognizer, memories[0])[4:])


def test_a_copied_row_goes_on_as_its_source_would(recognizer, memories, assert_close):
    cursor = recognizer.new_cursor(2)
    for row, memory in enumerate(memories):
        cursor.start(row, memory)
    cursor.step(1, [TOKENS[:-1]])
    cursor.copy_row(1, 0)
    assert_close(cursor.step(0, [TOKENS[-1:]]).logits[0, 0], at_once(recognizer, memories[1])[-1])


def test_interleaved_streams_stay_independent(recognizer, memories, assert_close):
    cursors = [recognizer.new_cursor(1) for _ in memories]
    for cursor, memory in zip(cursors, memories, strict=True):
        cursor.start(0, memory)
    steps = [[cursor.step(0, [[token]]).logits[0, 0] for cursor in cursors] for token in TOKENS]
    for index, memory in enumerate(memories):
        assert_close([step[index] for step in steps], at_once(recognizer, memory))


def test_streams_on_several_threads_give_what_they_would_alone(recognizer, memories):
    alone = [one_by_one(recognizer, memory) for memory in memories]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda memory: one_by_one(recognizer, memory), memories * 2))
    np.testing.assert_array_equal(together, alone * 2)


def test_padding_is_inert(recognizer, memories, assert_close):
    memory = memories[0]
    noise = np.random.default_rng(0).standard_normal((1, 37, memory.encoded.shape[2]), np.float32)
    padded = replace(
        memory,
        encoded=np.concatenate([memory.encoded, 3 * noise], axis=1),
        bias=np.concatenate([memory.bias, np.full(37, MASKED, np.float32)]),
    )
    assert_close(at_once(recognizer, padded), at_once(recognizer, memory))


def test_attention_weights_are_a_distribution_over_each_rows_own_frames(recognizer, memories):
    cursor = recognizer.new_cursor(2)
    for row, memory in enumerate(memories):
        cursor.start(row, memory)
    attention = cursor.step(0, [TOKENS[:1]] * 2).attention
    for row, memory in enumerate(memories):
        np.testing.assert_allclose(attention[row, ..., : len(memory.bias)].sum(-1), 1, atol=2e-3)


def test_more_tokens_than_frames(recognizer, memories, assert_close):
    tokens = list(range(len(memories[0].bias) + 20))
    for count in (len(tokens) - 20, len(tokens)):
        assert_close(
            at_once(recognizer, memories[0], tokens[:count])[:9],
            at_once(recognizer, memories[0], tokens[:9]),
        )


def test_the_longest_input_runs_and_one_more_raises(recognizer, memories):
    full = recognizer.encode(recognizer.front_end.log_mel(LIGHTS), full=True)
    logits = at_once(recognizer, full, [1] * recognizer.capacity)
    assert len(logits) == recognizer.capacity and np.isfinite(logits).all()
    with pytest.raises(voxrt.ContextFullError):
        at_once(recognizer, memories[0], [1] * (recognizer.capacity + 1))


def step_inputs(**changes):
    inputs = {
        "tokens": np.array([[1, 2]]),
        "positions": np.array([[0, 1]]),
        "wanted": np.array([1]),
        "memory_bias": np.zeros((1, 9), np.float32),
        "memory_lengths": np.array([9]),
    }
    return {name: array for name, array in (inputs | changes).items() if array is not None}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": np.array([[1, 10**6]])}, "tokens has a value outside"),
        ({"tokens": np.array([[1, -1]])}, "tokens has a value outside"),
        ({"tokens": np.array([[1.0, 2.0]])}, "tokens is float64"),
        ({"tokens": np.array([1, 2])}, r"tokens is int64 \[2\]"),
        ({"tokens": np.zeros((1, 0), int)}, r"tokens is int64 \[1, 0\]"),
        ({"positions": np.array([[0, 1, 2]])}, "positions is .* Q = 2"),
        ({"positions": np.array([[447, 448]])}, "positions has a value outside"),
        ({"wanted": np.array([2])}, "wanted has a value outside 0 to 1"),
        ({"memory_bias": np.zeros((1, 1501), np.float32)}, "T <= 1500"),
        ({"memory_bias": None}, "it takes tokens, "),
    ],
)
def test_wrong_inputs_raise_and_do_no_harm(loaded, changes, cause):
    state = loaded.backend.new_state(1)
    before = state.run("decoder", step_inputs(), range(1))["logits"]
    with pytest.raises(voxrt.BackendError, match=cause):
        state.run("decoder", step_inputs(**changes), range(1))
    np.testing.assert_array_equal(state.run("decoder", step_inputs(), range(1))["logits"], before)


def test_wrong_rows_and_graphs_raise(loaded):
    backend, state = loaded.backend, loaded.backend.new_state(2)
    odd = {"features": np.zeros((1, 257, 80), np.float32), "padding_bias": np.zeros(64, np.float32)}
    odd["lengths"] = np.array([2])
    for call, cause in [
        (lambda: state.run("decoder", step_inputs(), range(2)), "1 rows of input came with 2"),
        (lambda: state.run("decoder", step_inputs(), range(2, 3)), "no row 2"),
        (lambda: state.copy_row(0, 2, {"cache": 1}), "no row 2"),
        (lambda: backend.run("decoder", step_inputs()), "no rows of state"),
        (lambda: backend.run("encoder", odd), r"not float32 \[1, 2\*T, 80\]"),
        (lambda: backend.run("other", {}), "no graph 'other'"),
    ]:
        with pytest.raises(voxrt.BackendError, match=cause):
            call()
