"""The decode loop, over a stand-in decoder whose logits are a hash of all that a row has seen."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxrt import ContextFullError
from voxrt.arrays import log_softmax
from voxrt.decoding.alignment import _best_path
from voxrt.decoding.cursor import Cursor, Memory
from voxrt.decoding.loop import decode_one, decode_steps
from voxrt.decoding.rules import SpeechRules, repeated_tail
from voxrt.decoding.search import Search
from voxrt.manifest import TimestampsInfo, TokensInfo

VOCABULARY, END, CAPACITY = 9, 0, 32


def logits_after(audio, tokens):
    random = np.random.default_rng(zlib.crc32(bytes([audio, *tokens])))
    return 2 * random.standard_normal(VOCABULARY, np.float32)


class HashState:
    def __init__(self, rows):
        self.audio, self.cache, self.steps = [0] * rows, np.zeros((rows, CAPACITY), int), 0

    def run(self, graph, inputs, rows):
        if graph == "cross_kv":
            self.audio[rows.start] = int(inputs["encoded"].item())
            return {}
        self.steps += 1
        logits = []
        for row, tokens, positions in zip(rows, inputs["tokens"], inputs["positions"], strict=True):
            self.cache[row, positions] = tokens
            seen = [self.cache[row, : p + 1].tolist() for p in positions[inputs["wanted"]]]
            logits.append([logits_after(self.audio[row], each) for each in seen])
        attention = np.zeros((len(rows), 1, inputs["tokens"].shape[1], 1), np.float32)
        return {"logits": np.array(logits), "attention": attention}

    def copy_row(self, source, target, slots):
        self.cache[target, : slots["cache"]] = self.cache[source, : slots["cache"]]
        if slots["memory"]:
            self.audio[target] = self.audio[source]


def cursor(rows):
    return Cursor(HashState(rows), rows, CAPACITY)


def search(audio, **options):
    memory = Memory(np.float32([[[audio]]]), np.zeros(1, np.float32), 1)
    options = {
        "prompt": [3] * (1 + audio % 3),
        "max_tokens": 12,
        "rules": lambda *_: None,
    } | options
    return Search(memory=memory, end=END, **options)


def greedy(audio):
    prompt, tokens = search(audio).prompt, []
    while len(tokens) < 12 and END not in tokens:
        tokens.append(int(logits_after(audio, [*prompt, *tokens]).argmax()))
    return tuple(tokens)


@given(st.lists(st.integers(0, 255), max_size=12), st.integers(1, 9), st.integers(1, 3))
def test_a_search_is_the_same_in_any_company(audios, rows, beam_size):
    searches = [search(audio, beam_size=beam_size) for audio in audios]
    queue = iter(searches)
    wide = cursor(max(rows, beam_size))
    steps = decode_steps(wide, lambda _: next(queue, None), beam_size=beam_size)
    done = [search for finished in steps for search in finished]
    assert set(done) == set(searches)
    for audio, found in zip(audios, searches, strict=True):
        best = found.best
        if beam_size == 1:
            assert best.tokens == greedy(audio)
        assert best.tokens == decode_one(cursor(3), search(audio, beam_size=beam_size)).best.tokens
        # Each score is the model's for this very history, so no cache rows were mixed up.
        for index, token in enumerate(best.tokens):
            logits = logits_after(audio, [*found.prompt, *best.tokens[:index]])
            assert best.logprobs[index] == pytest.approx(log_softmax(logits)[token])


@given(st.integers(0, 255), st.integers(0, 12), st.lists(st.integers(0, 8), max_size=20))
def test_a_draft_saves_steps_and_changes_nothing(audio, right, rest):
    state = HashState(1)
    draft = [*greedy(audio)[:right], *rest]
    found = decode_one(Cursor(state, 1, CAPACITY), search(audio, draft=draft))
    assert found.best.tokens == greedy(audio)
    assert state.steps <= max(len(greedy(audio)) - right, 1)


def test_a_beam_finds_likelier_text_than_greedy_search():
    def score(beam_size):
        found = [decode_one(cursor(5), search(audio, beam_size=beam_size)) for audio in range(60)]
        return sum(each.best.mean_logprob for each in found)

    assert score(5) > score(1)


def test_sampling_follows_the_tempered_distribution_and_its_seed():
    def draw(seed):
        return decode_one(cursor(1), search(0, temperature=2, seed=seed, max_tokens=1)).best.tokens[
            0
        ]

    draws = [draw(seed) for seed in range(2000)]
    expected = np.exp(log_softmax(logits_after(0, [3]) / 2))
    assert np.abs(np.bincount(draws, minlength=VOCABULARY) / 2000 - expected).max() < 0.03
    assert draws[:20] == [draw(seed) for seed in range(20)]


def test_a_full_cache_raises():
    with pytest.raises(ContextFullError, match="33 tokens"):
        decode_one(cursor(1), search(0, prompt=[1] * 33))


IDS = TokensInfo(
    "",
    (0, 10),
    10,
    [],
    {},
    {},
    {},
    suppress=[2],
    suppress_first=[5, 10],
    timestamps=TimestampsInfo(13, 14, 3),
)


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 20]))
def test_rules_allow_only_well_formed_text(seed, frames):
    random, rules, tokens = (
        np.random.default_rng(seed),
        SpeechRules(IDS, timestamp_frames=frames),
        [],
    )
    while len(tokens) < 30 and IDS.end not in tokens:
        logits = 3 * random.standard_normal(50, np.float32)
        rules(logits, tokens)
        assert np.isfinite(logits).any()
        tokens.append(int(logits.argmax()))
    assert not {2, 11, 12, 13} & set(tokens)
    assert tokens[0] not in (5, 10)
    stamps = [token - 14 for token in tokens if token >= 14]
    if frames is None:
        assert not stamps
        return
    assert tokens[0] - 14 == stamps[0] <= 3
    assert stamps == sorted(stamps) and stamps[-1] <= frames
    assert all(start < end for start, end in zip(stamps[::2], stamps[1::2], strict=False))
    opened = np.cumsum([token >= 14 for token in tokens]) % 2
    assert all(inside for token, inside in zip(tokens, opened, strict=True) if token < 10)


@pytest.mark.parametrize(
    ("tokens", "found"),
    [
        ([9, 1, 2, 1, 2, 1, 2], (2, 6)),
        ([9, 2, 1, 2, 1, 2, 1, 2], (2, 7)),
        ([1, 2, 3, 1, 2, 3], None),
        ([7] * 5, None),
        ([7] * 6, (1, 6)),
        ([1, 2, 1, 2, 1, 2, 9], None),
    ],
)
def test_repeated_tail(tokens, found):
    assert repeated_tail(tokens, times=3, length=6) == found


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 6))
def test_the_alignment_is_the_best_there_is(seed, n_tokens, n_frames):
    match = np.random.default_rng(seed).standard_normal((n_tokens, n_frames), np.float32)

    def total(starts):
        edges = itertools.pairwise([*starts, n_frames])
        return sum(match[token, a:b].sum() for token, (a, b) in enumerate(edges))

    choices = itertools.combinations_with_replacement(range(n_frames + 1), n_tokens - 1)
    assert total(_best_path(match)) == pytest.approx(max(total([0, *c]) for c in choices), abs=1e-5)
