import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from voxrt.audio.vad import Frames, VoiceDetector
from voxrt.audio.windows import CUT_RANGE_S, SHORTEST_TAIL_S, WindowCutter
from voxrt.manifest import VadInfo

FRAME_S = 0.032


def cut(speech, splits=()):
    """Each window as (first frame, frames)."""
    numbered = np.arange(len(speech), dtype=np.float32)[:, None] * 1e-6 + 0.1
    frames = Frames(numbered, speech.astype(np.float32), speech)
    cutter = WindowCutter(VoiceDetector(VadInfo("", 1, 1, 1), None), 1 / FRAME_S, 30.0)
    edges = [0, *sorted(splits), None]
    windows = [w for a, b in itertools.pairwise(edges) for w in cutter.push(frames[a:b])]
    windows += cutter.push(frames[:0], last=True)
    for window in windows:  # the clock and the audio stay together
        assert window.samples[0] == numbered[round(window.start_s / FRAME_S), 0]
    return [(round(w.start_s / FRAME_S), len(w.frames)) for w in windows]


@given(
    st.lists(st.integers(0, 40) | st.integers(0, 1500), max_size=25),
    st.lists(st.integers(0, 6000), max_size=40),
)
def test_all_speech_is_in_exactly_one_window_however_it_arrives(runs, splits):
    speech = np.repeat(np.arange(len(runs)) % 2 == 1, np.array(runs, int))
    windows = cut(speech)
    covered = np.zeros(len(speech), int)
    for first, count in windows:
        covered[first : first + count] += 1
        assert count * FRAME_S <= CUT_RANGE_S[1] + SHORTEST_TAIL_S + FRAME_S
        assert speech[first : first + count].any()
    assert covered.max(initial=0) <= 1
    assert covered[speech].all()
    assert cut(speech, splits) == windows


def test_the_cut_falls_in_the_longest_pause():
    speech = np.ones(1000, bool)
    speech[300:304] = speech[400:415] = speech[470:476] = False
    assert 403 <= cut(speech)[0][1] <= 412
