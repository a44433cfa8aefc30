import csv
import io
import struct

import av
import numpy as np
import pytest
import soundfile

from material import RATE, RIVER, shared
from voxrt import AudioError
from voxrt.audio import files
from voxrt.audio.samples import Converter


def drain(source):
    """The mono 16 kHz samples that could be read, and the error that ended them, if any."""
    parts, converter, error = [np.zeros(0, np.float32)], None, None
    try:
        for block, rate in source.blocks:
            converter = converter or Converter(rate, RATE)
            parts.append(converter.push(block))
    except AudioError as caught:
        error = caught
    return np.concatenate([*parts, *([converter.finish()] if converter else [])]), error


def assert_is_river(source):
    samples, error = drain(source)
    assert error is None
    assert abs(len(samples) - len(RIVER)) < 0.1 * RATE
    # Loudness over time, which a codec's delay and phase leave alone.
    ours, theirs = (np.abs(x[: 9 * RATE]).reshape(-1, 8000).mean(1) for x in (samples, RIVER))
    assert np.corrcoef(ours, theirs)[0, 1] > 0.85


def encode(path, codec, *, video=False, audio=True, **options):
    with av.open(path, "w", options=options) as container:
        picture = container.add_stream("mpeg4", 5, width=32, height=32) if video else None
        if audio:
            sound = container.add_stream(codec, 48000, layout="stereo")
            frame = av.AudioFrame.from_ndarray(RIVER[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux([*sound.encode(frame), *sound.encode()])
        if picture:  # outlasts the sound, which is no damage
            for _ in range(75):
                container.mux(
                    picture.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), "B")))
                )
            container.mux(picture.encode())
    return path


def wav_bytes(subtype="PCM_16", format="WAV", **more):
    buffer = io.BytesIO()
    soundfile.write(buffer, RIVER, RATE, subtype, format=format, **more)
    return buffer.getvalue()


def saved(folder, data, name="a.wav"):
    (folder / name).write_bytes(data)
    return folder / name


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *[("a.mp3", "mp3"), ("a.opus", "libopus"), ("a.webm", "libopus"), ("a.m4a", "aac")],
        *[
            ("a.aac", "aac"),
            ("a.wav", "mp3"),
            ("a.mp4", "aac"),
            ("a.mkv", "flac"),
            ("a.avi", "mp3"),
        ],
    ],
)
def test_containers_whatever_their_extension(tmp_path, name, codec):
    path = encode(tmp_path / name, codec, video=name.endswith(("mp4", "mkv", "avi")))
    assert_is_river(files.open_path(path))
    assert_is_river(files.open_path(path.rename(tmp_path / "ünï 语音.txt")))


@pytest.mark.parametrize(
    "data",
    [
        *(wav_bytes(subtype) for subtype in ("PCM_24", "FLOAT", "ULAW", "PCM_U8", "GSM610")),
        *(wav_bytes(format=name) for name in ("WAVEX", "RF64", "W64", "AIFF", "FLAC", "CAF")),
        wav_bytes("PCM_24", endian="BIG"),
        wav_bytes("VORBIS", "OGG"),
        wav_bytes() + b"ID3" + bytes(500),
    ],
    ids=lambda data: f"{data[:4].decode()}-{len(data)}",
)
def test_headers(tmp_path, data):
    assert_is_river(files.open_path(saved(tmp_path, data)))
    assert_is_river(files.open_stream(io.BytesIO(data)))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF - 36, 0xFFFFFFFF - 36])
def test_placeholder_sizes_from_a_pipe(tmp_path, size):
    data = bytearray(wav_bytes())
    data[4:8], data[40:44] = struct.pack("<I", size + 36), struct.pack("<I", size)
    assert_is_river(files.open_path(saved(tmp_path, data)))
    assert_is_river(files.open_stream(io.BytesIO(data)))


def test_audio_past_a_stale_size_is_read(tmp_path):
    data = wav_bytes() + wav_bytes()[44:] * 4
    assert len(drain(files.open_path(saved(tmp_path, data)))[0]) == 5 * len(RIVER)


def test_joined_mp3_files_are_whole(tmp_path):
    data = encode(tmp_path / "a.mp3", "mp3").read_bytes()
    samples, error = drain(files.open_path(saved(tmp_path, data * 2)))
    assert error is None and len(samples) == pytest.approx(2 * len(RIVER), rel=0.02)


def test_an_mp4_that_a_pipe_cannot_carry_is_named(tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    data = encode(tmp_path / "a.m4a", "aac").read_bytes()
    assert "give it as a file" in str(drain(files.open_stream(Pipe(data)))[1])


def test_flac_of_unknown_length(tmp_path):
    data = bytearray(wav_bytes(format="FLAC"))
    data[22:26] = bytes(4)
    assert_is_river(files.open_path(saved(tmp_path, data)))


@pytest.mark.parametrize("kind", ["WAV", "RF64", "AIFF", "FLAC", "mp3", "webm", "m4a", "opus"])
def test_a_truncated_file_is_read_and_then_named(tmp_path, kind):
    if kind.isupper():
        data = wav_bytes(format=kind)
    else:
        codec = {"mp3": "mp3", "m4a": "aac"}.get(kind, "libopus")
        options = {"movflags": "faststart"} if kind == "m4a" else {}
        data = encode(tmp_path / f"a.{kind}", codec, **options).read_bytes()
    samples, error = drain(files.open_path(saved(tmp_path, data[: len(data) * 3 // 4])))
    assert 0.6 < len(samples) / len(RIVER) < 0.85
    assert "damaged after" in str(error)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"just some text\n" * 50, "not audio"),
        (b"RIFF\x10\x27\0\0WAVEjunk", "not audio"),
        (b"ffconcat version 1.0\nfile other.wav\n", "not audio"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nother.wav\n#EXT-X-ENDLIST\n", "not audio"),
    ],
)
def test_what_is_not_audio(tmp_path, monkeypatch, data, cause):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, wav_bytes(), "other.wav")
    with pytest.raises(AudioError, match=cause):
        files.open_path(saved(tmp_path, data, "a.m3u8"))


def test_missing_folder_and_silent_video(tmp_path):
    video = encode(tmp_path / "a.mp4", None, video=True, audio=False)
    for path, cause in ((tmp_path / "x", "no such"), (tmp_path, "folder"), (video, "no audio")):
        with pytest.raises(AudioError, match=cause):
            files.open_path(path)


def test_raw_pcm_split_inside_a_sample():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 1001))

    stereo = np.stack([RIVER, RIVER], 1).astype("<f4")
    assert np.array_equal(
        drain(files.open_raw(Trickle(stereo.tobytes()), RATE, 2, "f32le"))[0], RIVER
    )


def test_real_files_have_their_stated_shape():
    folder = shared("formats")
    with (folder / "formats.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert rows
    for row in rows:
        blocks, rates = zip(*files.open_path(folder / row["path"]).blocks, strict=True)
        frames, channels = np.concatenate(blocks).shape
        assert (set(rates), channels) == ({int(row["rate"])}, int(row["channels"])), row["path"]
        slack = 0 if row["frames_exact"] == "yes" else 2400
        assert abs(frames - int(row["frames"])) <= slack, row["path"]
