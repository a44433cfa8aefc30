import numpy as np
import pytest

from material import SAMPLE
from voxrt import AudioError
from voxrt.audio.samples import Converter


def convert(audio):
    return Converter(16000, 16000).push(audio)


@pytest.mark.parametrize(
    ("audio", "tolerance"),
    [
        (SAMPLE.astype(np.float64), 0),
        (SAMPLE.astype(">f4"), 0),
        (np.repeat(SAMPLE, 2)[::2], 0),
        (SAMPLE.tolist(), 0),
        ((SAMPLE * 2**15).astype(np.int16), 2**-15),
        ((SAMPLE * 2**31).astype(np.int32), 1e-7),
        ((SAMPLE * 128 + 128).astype(np.uint8), 2**-7),
        (np.stack([SAMPLE, SAMPLE], 1), 0),
        (np.stack([SAMPLE, -SAMPLE], 1), 0),
        (np.stack([0 * SAMPLE, 2 * SAMPLE], 1), 0),
    ],
)
def test_every_form_gives_the_same_samples(audio, tolerance):
    samples = convert(audio)
    assert samples.dtype == np.float32
    assert np.abs(samples - SAMPLE).max() <= tolerance


def test_two_speakers_on_two_channels_are_both_kept():
    other = SAMPLE[::-1]
    np.testing.assert_allclose(
        convert(np.stack([SAMPLE, other], 1)), (SAMPLE + other) / 2, atol=1e-7
    )


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (np.array([0, np.nan]), "NaN"),
        (np.array([0, -np.inf]), "inf"),
        (np.zeros(9, np.int64), "int64"),
        (np.zeros(9, complex), "complex"),
        (np.zeros((2, 16000)), "transpose"),
        (np.zeros((2, 2, 2)), r"\[N, channels\]"),
    ],
)
def test_bad_samples_are_refused_by_name(audio, cause):
    with pytest.raises(AudioError, match=cause):
        convert(audio)


@pytest.mark.parametrize("rate", [0, -1, 16, 10**9, float("nan")])
def test_bad_rates_are_refused(rate):
    with pytest.raises(AudioError, match="sample rate"):
        Converter(rate, 16000)
