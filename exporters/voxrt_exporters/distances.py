"""Ways to say how far two sets of results are apart, and how far they may be at each precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from voxrt.arrays import Floats, log_softmax


@dataclass(frozen=True)
class Distance:
    unit: str
    measure: Callable[[Floats, Floats], float]
    """Of what was found and what was expected."""
    limits: Mapping[str, tuple[float, float]]
    """By precision: for the lowering, and for the loss. Two equally quantized models still differ,
    because a last-digit difference can round an activation the other way."""


def _divergence(found: Floats, expected: Floats) -> float:
    ours, theirs = log_softmax(found), log_softmax(expected)
    return float((np.exp(theirs) * (theirs - ours)).sum(axis=-1, dtype=np.float64).mean())


def _cosine_distance(found: Floats, expected: Floats) -> float:
    a, b = found.astype(np.float64), expected.astype(np.float64)
    return float(
        1 - ((a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)).min()
    )


def _relative_error(found: Floats, expected: Floats) -> float:
    """Each output has been divided by its size in the source model."""
    return float(np.sqrt(np.square(found - expected, dtype=np.float64).mean()))


LOGITS = Distance(
    "nats",
    _divergence,
    # For Whisper, the loss includes the short window's.
    {
        "fp32": (1e-4, 0.05),
        "fp16": (0.003, 0.05),
        "bf16": (0.02, 0.05),
        "int8": (0.03, 0.1),
        "int4": (0.03, 0.3),
    },
)
COSINE = Distance(
    "in cosine",
    _cosine_distance,
    {
        "fp32": (1e-4, 1e-4),
        "fp16": (1e-3, 1e-3),
        "bf16": (0.005, 0.005),
        "int8": (0.01, 0.01),
        "int4": (0.01, 0.05),
    },
)
RELATIVE = Distance(
    "of the outputs' size",
    _relative_error,
    {
        "fp32": (1e-3, 1e-3),
        "fp16": (0.02, 0.02),
        "bf16": (0.05, 0.05),
        "int8": (0.05, 0.1),
        "int4": (0.05, 0.3),
    },
)
