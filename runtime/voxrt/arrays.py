"""Array types, and the axis letters that shape notes use throughout voxrt.

B batch rows, N samples, F mel frames, M mel bins, T encoder frames, W model width,
Q new tokens, C cache capacity, H heads, D head size, A alignment heads, V vocabulary.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Tensors: TypeAlias = dict[str, Array]


def log_softmax(logits: Floats) -> Floats:
    """Log-probabilities over the last axis."""
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
