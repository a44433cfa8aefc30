import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from material import RIVER, SAMPLE
from references import run_reference
from voxrt._native import MelStream
from voxrt.audio.mel import FrontEnd
from voxrt.audio.samples import Converter
from voxrt_exporters.families.whisper import _write_front_end


def make_front_end(folder, mels):
    extractor = transformers.WhisperFeatureExtractor(mels)
    info = _write_front_end(extractor, folder)
    return FrontEnd(info, folder / info.file), extractor


@pytest.fixture(scope="module")
def front_end(tmp_path_factory):
    return make_front_end(tmp_path_factory.mktemp("mel"), 80)[0]


@given(length=st.integers(0, 5000), cuts=st.lists(st.integers(0, 5000), max_size=30))
def test_any_split_gives_the_same_frames(front_end, length, cuts):
    audio = SAMPLE[8000 : 8000 + length]
    stream = front_end.stream()
    parts = [stream.push(part) for part in np.split(audio, sorted(cuts))]
    assert np.array_equal(np.concatenate([*parts, stream.finish()]), front_end.log_mel(audio))


def test_one_sample_at_a_time_and_reuse_after_finish(front_end):
    audio, stream = SAMPLE[8000:9000], front_end.stream()
    for _ in range(2):
        parts = [stream.push(sample[None]) for sample in audio]
        assert np.array_equal(np.concatenate([*parts, stream.finish()]), front_end.log_mel(audio))


@pytest.mark.parametrize("mels", [80, 128])
@pytest.mark.parametrize("audio", [RIVER, SAMPLE[9000:30001], SAMPLE[9000:9150], SAMPLE * 0.012])
def test_features_match_transformers(tmp_path, mels, audio):
    front_end, extractor = make_front_end(tmp_path, mels)
    expected = extractor(audio, sampling_rate=16000).input_features[0].T
    assert np.abs(front_end.features(front_end.log_mel(audio), 3000) - expected).max() < 2e-4


@pytest.mark.parametrize("n_fft", [2, 14, 400, 512])
def test_any_even_fft_size(n_fft):
    audio = np.random.default_rng(0).standard_normal(40 * n_fft).astype(np.float32)
    power = MelStream(np.ones(n_fft), np.eye(n_fft // 2 + 1), n_fft).push(audio)
    frames = np.pad(audio, (n_fft // 2, 0), "reflect")[: len(power) * n_fft].reshape(-1, n_fft)
    assert len(power) == 40
    np.testing.assert_allclose(power, np.abs(np.fft.rfft(frames)) ** 2, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("n_fft", "bins", "hop"), [(400, 200, 1), (401, 201, 1), (4, 3, 0), (4, 3, 5)]
)
def test_bad_settings_are_refused(n_fft, bins, hop):
    with pytest.raises(ValueError, match="must"):
        MelStream(np.ones(n_fft), np.ones((201, bins)), hop)


TORCHAUDIO = """
import numpy, torch, torchaudio
audio = torch.from_numpy(numpy.load("audio.npy"))
mel = torchaudio.transforms.MelSpectrogram(
    16000, 400, hop_length=160, n_mels=80, norm="slaney", mel_scale="slaney")
numpy.savez("found.npz", mel=mel(audio).T, **{
    str(rate): torchaudio.functional.resample(audio, rate, 16000, 64, 0.95, "sinc_interp_kaiser")
    for rate in (44100, 48000)})
"""


def test_mel_and_resampling_match_torchaudio(front_end, tmp_path):
    # Speech with its top frequencies weakened, where resamplers' filters differ by design.
    audio = np.convolve(RIVER, np.hanning(13) / 6, "same").astype(np.float32)
    np.save(tmp_path / "audio.npy", audio)
    run_reference("torchaudio", TORCHAUDIO, cwd=tmp_path)
    expected = np.load(tmp_path / "found.npz")

    ours = 10 ** front_end.stream().push(audio)
    np.testing.assert_allclose(ours, expected["mel"][: len(ours)], rtol=2e-3, atol=1e-7)
    for rate in (44100, 48000):
        converter = Converter(rate, 16000)
        ours = np.concatenate([*map(converter.push, np.array_split(audio, 7)), converter.finish()])
        theirs = expected[str(rate)]
        assert abs(len(ours) - len(theirs)) <= 1
        error = ours[:-1] - theirs[: len(ours) - 1]
        assert np.linalg.norm(error) < 0.01 * np.linalg.norm(theirs)
