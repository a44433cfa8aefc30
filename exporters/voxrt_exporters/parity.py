"""The gate that every export must pass. It judges the lowering and the loss apart."""

from functools import partial

from voxrt.arrays import Floats
from voxrt.backends import EngineOptions
from voxrt.backends.engines import open_backend
from voxrt.bundle import Bundle
from voxrt.errors import ExportError, PlatformError
from voxrt.loading import default_threads
from voxrt.manifest import Comparison, Parity, ParityStatus
from voxrt_exporters.distances import LOGITS, Distance
from voxrt_exporters.spec import Family, Target


def check(
    bundle: Bundle, family: Family, target: Target, in_torch: Floats, reference: Floats
) -> Parity:
    """in_torch, reference: the family's probe on the quantized graphs, and on the source model."""
    precision = bundle.manifest.precision
    lowering_limit, loss_limit = family.distance.limits[precision]
    compare = partial(_compare, family.distance)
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


def _compare(
    distance: Distance, found: Floats, expected: Floats, *, against: str, limit: float
) -> Comparison:
    divergence = distance.measure(found, expected)
    if not divergence <= limit:
        raise ExportError(
            f"parity failed: the output differs from {against} by {divergence:.3g} "
            f"{distance.unit}, over the limit of {limit:g}; no bundle was written. "
            "Try a higher --precision, if there is one"
        )
    same = round(float((found.argmax(axis=-1) == expected.argmax(axis=-1)).mean()), 4)
    agreement = same if distance is LOGITS else None
    return Comparison(against, round(max(divergence, 0.0), 8), limit, agreement, distance.unit)
