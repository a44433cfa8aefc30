"""Which tokens a speech decoder may choose next, and when it is going round in circles."""

from collections.abc import Sequence

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.manifest import TimestampsInfo, TokensInfo

_MAX_PERIOD = 40


class SpeechRules:
    """Suppresses control and non-speech tokens, and keeps timestamps well formed."""

    def __init__(
        self, ids: TokensInfo, *, timestamp_frames: int | None = None, continuing: bool = False
    ) -> None:
        """
        timestamp_frames: the latest time that a timestamp may give; None allows no timestamps.
        continuing: the prompt ends in text, so the first token chosen is not the text's first.
        """
        self._ids = ids
        self._suppress = np.array(ids.suppress, np.int64)
        self._suppress_first = np.array([] if continuing else ids.suppress_first, np.int64)
        self._timestamp_frames = timestamp_frames

    def __call__(self, logits: Floats, tokens: Sequence[int]) -> None:
        ids = self._ids
        logits[self._suppress] = -np.inf
        ending = logits[[ids.end, *ids.other_ends]].max()
        first, stop = ids.text
        logits[:first] = -np.inf
        if self._timestamp_frames is None or ids.timestamps is None:
            logits[stop:] = -np.inf
        else:
            logits[stop : ids.timestamps.first] = -np.inf
            logits[ids.timestamps.first + self._timestamp_frames + 1 :] = -np.inf
        logits[ids.end] = ending
        if not tokens:
            logits[self._suppress_first] = -np.inf
        if self._timestamp_frames is not None and ids.timestamps:
            self._order_timestamps(logits, tokens, ids.timestamps)

    def _order_timestamps(
        self, logits: Floats, tokens: Sequence[int], info: TimestampsInfo
    ) -> None:
        """Text comes as <start> text <end>, and time never runs backwards."""
        end, first = self._ids.end, info.first
        if not tokens:
            logits[:first] = -np.inf
            logits[first + info.max_initial + 1 :] = -np.inf
            return
        stamps = [token for token in tokens if token >= first]
        if tokens[-1] < first:  # inside a segment, which must have some length
            logits[first : stamps[-1] + 1] = -np.inf
        elif len(stamps) % 2:  # a segment has just started
            logits[first:] = -np.inf
        else:  # one has just ended; the next may start at the same time
            logits[:end] = logits[first : stamps[-1]] = -np.inf
        # Probability is spread over neighbouring times, so they compete with text as one.
        logprobs = log_softmax(logits)
        if np.exp(logprobs[first:]).sum() > np.exp(logprobs[:first].max()):
            logits[:first] = -np.inf


def repeated_tail(tokens: Sequence[int], *, times: int, length: int) -> tuple[int, int] | None:
    """The period and length of a phrase that ends the tokens at least `times` times over and
    fills at least `length` of them, if there is one."""
    for period in range(1, min(_MAX_PERIOD, len(tokens) // times) + 1):
        run = period
        while run < len(tokens) and tokens[-1 - run] == tokens[-1 - run + period]:
            run += 1
        if run >= max(times * period, length):
            return period, run
    return None
