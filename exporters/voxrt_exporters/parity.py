"""The gate that every export must pass. It judges the lowering and the loss apart."""

import numpy as np

from voxrt.arrays import Floats, log_softmax
from voxrt.backends import EngineOptions
from voxrt.backends.engines import open_backend
from voxrt.bundle import Bundle
from voxrt.errors import ExportError, PlatformError
from voxrt.loading import default_threads
from voxrt.manifest import Comparison, Parity, ParityStatus
from voxrt_exporters.spec import Family, Target

# The highest mean divergence allowed, in nats: (lowering, loss). Two equally quantized models
# still differ, because a last-digit difference can round an activation the other way.
# The loss includes the short window's.
LIMITS = {
    "fp32": (1e-4, 0.05),
    "fp16": (0.003, 0.05),
    "bf16": (0.02, 0.05),
    "int8": (0.03, 0.1),
    "int4": (0.03, 0.3),
}


def check(
    bundle: Bundle, family: Family, target: Target, in_torch: Floats, reference: Floats
) -> Parity:
    """in_torch, reference: the family's probe on the quantized graphs, and on the source model."""
    precision = bundle.manifest.precision
    lowering_limit, loss_limit = LIMITS[precision]
    status: ParityStatus = "ran"
    try:
        backend = open_backend(bundle, EngineOptions(threads=default_threads()))
    except PlatformError as error:
        if target.evaluator is None:
            loss = compare(in_torch, reference, against="the source model", limit=loss_limit)
            reason = str(error).partition(";")[0]
            return Parity("not run", f"{reason}; only the graphs in torch were checked", None, loss)
        status, backend = "evaluated", target.evaluator(bundle)
    found = family.probe(backend)
    return Parity(
        status,
        f"{family.parity_method}; on {backend.description}",
        compare(found, in_torch, against=f"the {precision} model in torch", limit=lowering_limit),
        compare(found, reference, against="the source model", limit=loss_limit),
    )


def compare(found: Floats, expected: Floats, *, against: str, limit: float) -> Comparison:
    """found, expected: logits [positions, V]."""
    ours, theirs = log_softmax(found), log_softmax(expected)
    divergence = float((np.exp(theirs) * (theirs - ours)).sum(axis=-1, dtype=np.float64).mean())
    if not divergence <= limit:
        raise ExportError(
            f"parity failed: the output differs from {against} by {divergence:.3g} nats, over the "
            f"limit of {limit:g}; no bundle was written. Try a higher --precision, if there is one"
        )
    agreement = float((found.argmax(axis=-1) == expected.argmax(axis=-1)).mean())
    return Comparison(against, round(max(divergence, 0.0), 8), limit, round(agreement, 4))
