"""When each token was spoken, from where the alignment heads looked."""

import numpy as np

from voxrt.arrays import Floats, Ints


def token_starts(attention: Floats) -> Ints:
    """The first frame of each token, never decreasing. attention: [tokens, A, frames]."""
    # Each head counts equally for each token, and a frame that draws every token's attention
    # says nothing about any of them.
    match = attention / (np.sqrt(np.square(attention).sum(axis=2, keepdims=True)) + 1e-9)
    match = (match - match.mean(axis=0)) / (match.std(axis=0) + 1e-9)
    return _best_path(match.mean(axis=1))


def _best_path(match: Floats) -> Ints:
    """Dynamic time warping: share the frames out among the tokens, in order, for the highest
    total match. A token may get none. match: [tokens, frames]."""
    n_tokens, n_frames = match.shape
    before = np.zeros((n_tokens, n_frames + 1))  # a token's match summed over earlier frames
    np.cumsum(match, axis=1, out=before[:, 1:])
    # gain[i, f]: the best total if token i starts at frame f, less what it would have had before f.
    gain = np.empty_like(before)
    gain[0] = -np.inf
    gain[0, 0] = 0
    for token in range(1, n_tokens):
        gain[token] = np.maximum.accumulate(gain[token - 1]) + before[token - 1] - before[token]
    starts = np.empty(n_tokens, np.int64)
    frame = n_frames
    for token in reversed(range(n_tokens)):
        starts[token] = frame = int(gain[token, : frame + 1].argmax())
    return starts
