"""Compressed audio and the sound of video files, through FFmpeg. Local data only."""

import io
from collections.abc import Iterator
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer

from voxrt.arrays import Array
from voxrt.audio.files import SLACK_S, AudioSource, Blocks, block_frames, check_length, cut_short
from voxrt.audio.samples import to_float
from voxrt.errors import AudioError

# Formats that hold their own media. Playlists and the like could name other files or hosts.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,"
    "mxf,nistsphere,ogg,tta,w64,wav,wv"
)
_MAX_GAP_S = 3600.0  # a longer jump in the timestamps is a new clock, not silence


class _Unnamed:
    """Hides a file's name, so that FFmpeg judges it by content and not by its extension."""

    def __init__(self, file: BinaryIO, head: bytes) -> None:
        self.seekable = file.seekable
        self._read = getattr(file, "read1", file.read)  # on a pipe, what has arrived so far
        self._head = io.BytesIO(b"" if file.seekable() else head)
        if file.seekable():
            file.seek(-len(head), io.SEEK_CUR)
            self._file = file
            self.seek, self.tell = self._seek, file.tell

    def read(self, size: int) -> bytes:
        return self._head.read(size) or self._read(size)

    def _seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # a damaged index can point anywhere
            return -1


def open_container(
    file: BinaryIO, head: bytes, *, block_s: float, unsized_wav: bool
) -> AudioSource:
    """head: what has just been read from the file."""
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    if unsized_wav:  # for any other format, PyAV prints that the option was not used
        options["ignore_length"] = "1"
    if block_s < 1:  # live input: start at once
        options |= {"probesize": "4096", "analyzeduration": "1"}
    try:
        container = av.open(_Unnamed(file, head), "r", container_options=options)
    except av.FFmpegError as error:
        raise AudioError(
            "this is not audio in a known format, or its header is damaged; "
            "give a wav, flac, mp3, ogg, opus, m4a, webm or video file"
        ) from error
    stream = container.streams.best("audio")
    if not isinstance(stream, av.AudioStream):
        container.close()
        raise AudioError("the file has no audio track; give one that has")
    stated_s = None
    if stream.duration and stream.time_base:
        stated_s = float(stream.duration * stream.time_base)
    elif container.duration:
        stated_s = container.duration / av.time_base
    reader = _Reader(container, stream, block_s, piped=not file.seekable())
    return AudioSource(reader.blocks(stated_s), stated_s)


class _Reader:
    def __init__(
        self, container: InputContainer, stream: av.AudioStream, block_s: float, piped: bool
    ) -> None:
        self._piped = piped
        self._joined = False
        self._container = container
        self._stream = stream
        self._block_s = block_s
        self._read_s = 0.0
        self._damage: AudioError | None = None

    def blocks(self, stated_s: float | None) -> Blocks:
        held: list[Array] = []
        held_frames, layout = 0, (0, 0)
        with self._container:
            for samples, rate in self._on_clock():
                full = held and held_frames >= block_frames(self._block_s, *layout)
                if held and (full or layout != (rate, samples.shape[1])):
                    yield np.concatenate(held), layout[0]
                    held, held_frames = [], 0
                held.append(samples)
                held_frames, layout = held_frames + len(samples), (rate, samples.shape[1])
            if held:
                yield np.concatenate(held), layout[0]
            if self._damage:
                raise self._damage
            if stated_s and self._length_is_exact():
                check_length(self._read_s, stated_s)

    def _length_is_exact(self) -> bool:
        """Other formats guess their length from the bit rate, or give the video's."""
        name = self._container.format.name
        if name == "mp3":  # only a file with an Info header has its encoder delay taken out
            return bool(self._stream.start_time) and not self._joined
        if name.startswith("matroska"):
            return len(self._container.streams) == 1
        return name == "flac" or name.startswith("mov")

    def _on_clock(self) -> Iterator[tuple[Array, int]]:
        """The decoded samples, with silence where the timestamps skip, so times stay true."""
        origin_s = (self._container.start_time or 0) / av.time_base
        for frame in self._frames():
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            gap_s = 0.0 if frame.time is None else frame.time - origin_s - self._read_s
            if SLACK_S < gap_s < _MAX_GAP_S:
                for _ in range(round(gap_s * 10)):
                    self._read_s += (rate // 10) / rate
                    yield np.zeros((rate // 10, channels), np.float32), rate
            self._read_s += frame.samples / rate
            yield _samples(frame), rate

    def _frames(self) -> Iterator[av.AudioFrame]:
        """Reads on past a bad packet, and keeps the first damage to report at the end."""
        suspect = None
        try:
            for packet in self._container.demux(self._stream):
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    if b"ID3" in bytes(packet):  # the tags between MP3 files that were joined
                        self._joined = True
                    elif self._read_s > 0:  # padding at either end does not decode either
                        suspect = suspect or cut_short(self._read_s, "a part does not decode")
                    continue
                if frames and packet.size:
                    self._damage = self._damage or suspect
                yield from frames
        except av.FFmpegError as error:
            self._damage = self._damage or cut_short(self._read_s, str(error.strerror))
        name = self._container.format.name
        if self._read_s == 0 and name.startswith("mov") and self._piped:
            self._damage = AudioError("this MP4 has its index at the end; give it as a file")
        elif self._read_s == 0 and name != "wav":
            self._damage = cut_short(0, "none of it decodes")


def _samples(frame: av.AudioFrame) -> Array:
    """[N, channels] float32"""
    data = frame.to_ndarray()
    return to_float(data.T if frame.format.is_planar else data.reshape(frame.samples, -1))
