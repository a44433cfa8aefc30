"""Reads audio files, pipes and arrays a block at a time.

libsndfile reads plain PCM and FLAC, including layouts that FFmpeg misreads (big-endian WAV).
FFmpeg, through PyAV, reads everything compressed, and whatever does not state its length.
"""

import io
import os
import struct
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from voxrt.arrays import Array
from voxrt.audio.samples import check_layout, check_rate
from voxrt.errors import AudioError

BLOCK_S = 10.0
MAX_BLOCK_VALUES = 2**21
SLACK_S = 0.5  # encoders pad, so stated and decoded lengths differ a little
RAW_ENCODINGS = {"s16le": "<i2", "s32le": "<i4", "f32le": "<f4"}

Blocks: TypeAlias = Generator[tuple[Array, int], None, None]
"""[N, channels] samples, each block with its sample rate."""

_BYTE_ORDER = {b"RIFF": "<", b"RIFX": ">", b"FORM": ">"}
_SNDFILE_MAGIC = (*_BYTE_ORDER, b"RF64", b"fLaC")
# Programs that write WAV to a pipe cannot go back to fill in its size. They leave 0, or a value
# just under 2 or 4 GiB.
_PLACEHOLDERS = (range(0, 81), range(0x7F000000, 0x80001000), range(0xFFFF0000, 2**32))
_MAX_OGG_PAGE_BYTES = 65_307
_TAG_BYTES = 2**20  # this much after the stated end may be tags and cover art, not audio


@dataclass(frozen=True)
class AudioSource:
    blocks: Blocks
    """Raises AudioError where the audio is damaged, after yielding all that came before."""
    duration_s: float | None = None
    """As far as it is known in advance."""
    name: str = ""
    """For messages."""


def open_path(path: str | os.PathLike[str]) -> AudioSource:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(Path(path).open("rb"))
        except FileNotFoundError:
            raise AudioError("no such file; check the path") from None
        except IsADirectoryError:
            raise AudioError("this is a folder; name the files in it") from None
        except OSError as error:
            raise AudioError(f"cannot open it ({error.strerror}); check the path") from error
        source = open_stream(file)
        return AudioSource(_closing(source.blocks, stack.pop_all()), source.duration_s)


def open_stream(stream: BinaryIO, *, block_s: float = BLOCK_S) -> AudioSource:
    """Audio in any container, from a pipe or another open binary file."""
    if stream.seekable() and stream.tell() == 0:
        return _open_file(stream, block_s)
    head = b"".join(stream.read(1) for _ in range(4))  # a raw pipe may give less than is asked for
    if head == b"RIFX":
        raise AudioError("big-endian WAV cannot be read from a pipe; give it as a file")
    from voxrt.audio.containers import open_container

    return open_container(stream, head, block_s=block_s, unsized_wav=head in (b"RIFF", b"RF64"))


def open_raw(
    stream: BinaryIO,
    rate: int,
    channels: int = 1,
    encoding: str = "s16le",
    *,
    block_s: float = BLOCK_S,
) -> AudioSource:
    """Headerless interleaved PCM."""
    dtype = np.dtype(RAW_ENCODINGS[encoding])
    frame_bytes = dtype.itemsize * channels

    def blocks() -> Blocks:
        data = b""
        while more := stream.read(block_frames(block_s, rate, channels) * frame_bytes):
            data += more
            whole = len(data) // frame_bytes * frame_bytes
            yield np.frombuffer(data[:whole], dtype).reshape(-1, channels), rate
            data = data[whole:]

    return AudioSource(blocks())


def open_array(samples: ArrayLike, rate: int) -> AudioSource:
    """samples: [N] or [N, channels], float (-1..1) or integer PCM."""
    array = check_layout(samples)
    size = block_frames(BLOCK_S, check_rate(rate), array.shape[1])
    blocks = ((array[start : start + size], rate) for start in range(0, len(array), size))
    return AudioSource(blocks, len(array) / rate)


def block_frames(block_s: float, rate: int, channels: int) -> int:
    return max(1, min(int(block_s * rate), MAX_BLOCK_VALUES // channels))


def cut_short(read_s: float, cause: str) -> AudioError:
    return AudioError(f"the audio is damaged after {read_s:.1f} s ({cause}); get a whole copy")


def check_length(read_s: float, stated_s: float) -> None:
    if read_s < stated_s - SLACK_S:
        raise cut_short(read_s, f"it should last {stated_s:.1f} s")


def _open_file(file: BinaryIO, block_s: float) -> AudioSource:
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise AudioError("the file is empty; record or copy it again")
    file.seek(max(size - _MAX_OGG_PAGE_BYTES, 0))
    tail = file.read()
    file.seek(0)
    head = file.read(28).ljust(28, b"\0")
    file.seek(0)
    stated, unsized_wav = _stated_size(head, size)
    # A FLAC encoder that wrote to a pipe left the 36-bit sample count at zero.
    unsized_flac = head[:4] == b"fLaC" and int.from_bytes(head[21:26]) % 2**36 == 0
    source = None
    if head[:4] in _SNDFILE_MAGIC and not (unsized_wav or unsized_flac):
        source = _open_sndfile(file, block_s)
    if source is None:
        from voxrt.audio.containers import open_container

        file.seek(0)
        source = open_container(file, b"", block_s=block_s, unsized_wav=unsized_wav)
    # Some writers count the header's first 8 bytes, or a padding byte that they leave out.
    if stated > size + 9:
        cause = f"the file has {size} of its {stated} bytes"
    elif head[:4] == b"OggS" and _ends_inside_ogg_page(tail):
        cause = "the file ends inside a page"
    else:
        return source
    return AudioSource(_then_fail(source.blocks, cause), source.duration_s)


def _ends_inside_ogg_page(tail: bytes) -> bool:
    """Ogg states no total length. A page has 27 bytes of header, the last of which counts the
    segment sizes that follow (RFC 3533)."""
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _stated_size(head: bytes, actual: int) -> tuple[int, bool]:
    """The file size that a chunked format's header gives, and whether audio goes on past it."""
    if head[:4] == b"RF64":
        return int.from_bytes(head[20:28], "little") + 8, False
    if head[:4] not in _BYTE_ORDER:
        return 0, False
    (size,) = struct.unpack(_BYTE_ORDER[head[:4]] + "I", head[4:8])
    if size + 8 != actual and any(size in values for values in _PLACEHOLDERS):
        return 0, head[:4] == b"RIFF"
    # Past 4 GiB the size wraps round, and a recorder that crashed leaves an old one.
    return size + 8, head[:4] == b"RIFF" and actual > size + 8 + _TAG_BYTES


def _open_sndfile(file: BinaryIO, block_s: float) -> AudioSource | None:
    """None if the container holds something that libsndfile does not read, such as video."""
    import soundfile

    # A real file goes by its descriptor: Ctrl-C inside a Python read callback would be swallowed.
    direct = isinstance(getattr(file, "raw", None), io.FileIO)
    position = os.lseek(file.fileno(), 0, os.SEEK_CUR) if direct else 0
    try:
        if direct:
            os.lseek(file.fileno(), 0, os.SEEK_SET)
        sound = soundfile.SoundFile(os.dup(file.fileno()) if direct else file)
    except soundfile.LibsndfileError:
        if direct:  # back to where the file's own buffer believes it is
            os.lseek(file.fileno(), position, os.SEEK_SET)
        return None

    def blocks() -> Blocks:
        size, done = block_frames(block_s, sound.samplerate, sound.channels), 0
        with sound:
            while done < sound.frames:
                # A failed read does not say how far it got; the marker does.
                block = np.full((min(size, sound.frames - done), sound.channels), np.nan, "f")
                try:
                    count = len(sound.read(out=block))
                except soundfile.LibsndfileError as error:
                    block = block[~np.isnan(block[:, -1])]
                    yield block, sound.samplerate
                    cause = error.error_string.removeprefix("Error : ").rstrip(".")
                    raise cut_short((done + len(block)) / sound.samplerate, cause) from error
                yield block[:count], sound.samplerate
                done += count
                if count < len(block):
                    break
            check_length(done / sound.samplerate, sound.frames / sound.samplerate)

    return AudioSource(blocks(), sound.frames / sound.samplerate)


def _then_fail(blocks: Iterator[tuple[Array, int]], cause: str) -> Blocks:
    read_s = 0.0
    for block, rate in blocks:
        read_s += len(block) / rate
        yield block, rate
    raise cut_short(read_s, cause)


def _closing(blocks: Blocks, stack: ExitStack) -> Blocks:
    with stack:
        yield from blocks
