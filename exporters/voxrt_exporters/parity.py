"""The gate that every export must pass. It judges the lowering and the loss apart."""

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.errors import ExportError
from voxrt.manifest import Comparison

# The highest mean divergence allowed, in nats: (lowering, loss). Two equally quantized models
# still differ, because a last-digit difference can round an activation the other way.
# The loss includes the short window's.
LIMITS = {"fp32": (1e-4, 0.05), "int8": (0.03, 0.1)}


def compare(found: Floats, expected: Floats, *, against: str, limit: float) -> Comparison:
    """found, expected: logits [positions, V]."""
    ours, theirs = log_softmax(found), log_softmax(expected)
    divergence = float((np.exp(theirs) * (theirs - ours)).sum(axis=-1, dtype=np.float64).mean())
    if not divergence <= limit:
        raise ExportError(
            f"parity failed: the output differs from {against} by {divergence:.3g} nats, over the "
            f"limit of {limit:g}; no bundle was written. If it was int8, try --precision fp32"
        )
    agreement = float((found.argmax(axis=-1) == expected.argmax(axis=-1)).mean())
    return Comparison(against, round(max(divergence, 0.0), 8), limit, round(agreement, 4))
