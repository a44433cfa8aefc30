import itertools
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxrt import OptionError, Segment, Transcript, Word, format_transcript
from voxrt.text.words import SEGMENT_CHARACTERS, group_segments, split_words


@given(st.text("ab é語の😀कि,。", max_size=20), st.sets(st.integers(1, 80)))
def test_words_never_split_a_character(text, cuts):
    data = text.encode()
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]
    pieces = [data[a:b] for a, b in itertools.pairwise(edges)]
    found = split_words(pieces)
    assert "".join(word for word, _ in found).rstrip() == text.rstrip()
    for word, tokens in found:
        assert b"".join(pieces[tokens.start : tokens.stop]).decode() == word


def test_what_makes_a_word():
    pieces = [" Don", "'t", " stop", ",", " 今日", "は", "。"]
    found = split_words([*(piece.encode() for piece in pieces), b"\xe8\xaa"])
    assert [word for word, _ in found] == [" Don't", " stop,", " 今日", "は。"]


def timed(text):
    return [Word(f" {word}", i * 0.3, i * 0.3 + 0.25, 1.0) for i, word in enumerate(text.split())]


def test_segments_are_sentences():
    segments = group_segments(timed('Ask Dr. J. Watson. "Now?" Yes'), keep_words=False)
    assert [s.text for s in segments] == [" Ask Dr. J. Watson.", ' "Now?"', " Yes"]


@given(
    st.lists(st.sampled_from(["a", "longish", "comma,", "extraordinarily", "end."]), max_size=90)
)
def test_segments_keep_every_word_and_fit_a_subtitle(texts):
    words = timed(" ".join(texts))
    segments = group_segments(words, keep_words=True)
    assert [word for segment in segments for word in segment.words] == words
    assert all(len(segment.text.strip()) <= SEGMENT_CHARACTERS for segment in segments)


TRANSCRIPT = Transcript(
    (Segment(" One,", 0.5, 1.25), Segment(" two.", 1.25, 2.0), Segment(" 三", 3599.9996, 3601.0)),
    "en",
    3602.0,
)


def test_each_format():
    assert format_transcript(TRANSCRIPT, "text") == "One, two.\n三\n"
    assert format_transcript(TRANSCRIPT, "srt") == (
        "1\n00:00:00,500 --> 00:00:01,250\nOne,\n\n2\n00:00:01,250 --> 00:00:02,000\ntwo.\n\n"
        "3\n01:00:00,000 --> 01:00:01,000\n三\n\n"
    )
    assert format_transcript(TRANSCRIPT, "vtt").startswith(
        "WEBVTT\n\n00:00:00.500 --> 00:00:01.250\nOne,\n\n"
    )
    record = json.loads(format_transcript(TRANSCRIPT, "json"))
    assert (record["text"], record["language"], record["duration"]) == ("One, two. 三", "en", 3602)
    assert record["segments"][1] == {"start": 1.25, "end": 2.0, "text": " two."}
    lines = format_transcript(TRANSCRIPT, "jsonl").splitlines()
    assert [json.loads(line)["text"] for line in lines] == [" One,", " two.", " 三"]
    with pytest.raises(OptionError, match="docx"):
        format_transcript(TRANSCRIPT, "docx")


@pytest.mark.parametrize("with_words", [False, True])
def test_text_stays_text(with_words):
    text = " <b>a</b> & {\\an8}\n\n9\n00:00:01,000 --> 00:00:02,000\x1b[2J\x9b\u2028"
    words = (Word(text, 0, 1, 1),) * with_words
    transcript = Transcript((Segment(text, 0, 1, words),), "en", 1)
    for name in ("text", "json", "jsonl", "srt", "vtt"):
        assert not re.search("[\x1b\x9b\u2028]", format_transcript(transcript, name))
    for name in ("srt", "vtt"):
        cues = format_transcript(transcript, name).removeprefix("WEBVTT\n\n")
        assert (cues.count("-->"), cues.count("\n\n"), cues.count("<b>")) == (1, 1, 0)
    assert "{\\an8" not in format_transcript(transcript, "srt")
    assert json.loads(format_transcript(transcript, "jsonl"))["text"] == text
