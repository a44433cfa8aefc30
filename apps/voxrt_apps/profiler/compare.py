"""Two profiles side by side."""

import math
from dataclasses import dataclass

from voxrt import OptionError
from voxrt_apps.profiler.report import Report


@dataclass(frozen=True, slots=True)
class Change:
    """One figure in both profiles. For all of them, lower is better."""

    name: str
    baseline: float
    current: float
    gated: bool
    """Whether a threshold applies. The rest are too noisy, or parts of a gated figure."""

    @property
    def percent(self) -> float:
        if self.baseline == 0:
            return math.copysign(math.inf, self.current) if self.current else 0.0
        return 100 * (self.current - self.baseline) / abs(self.baseline)


@dataclass(frozen=True, slots=True)
class Comparison:
    changes: list[Change]
    caveats: list[str]
    """Differences other than the model that may explain the changes."""

    def regressions(self, threshold_percent: float) -> list[Change]:
        return [c for c in self.changes if c.gated and c.percent > threshold_percent]


def compare(baseline: Report, current: Report) -> Comparison:
    if (baseline.live is None) != (current.live is None):
        raise OptionError("one profile is live and the other is not; measure both the same way")
    if abs((baseline.audio_s or 0) - (current.audio_s or 0)) > 0.1:
        raise OptionError(
            f"the profiles are of different audio ({baseline.input} and {current.input}); "
            "measure both on the same"
        )
    before, after = _figures(baseline), _figures(current)
    changes = []
    for name, (old, gated) in before.items():
        new = after.get(name, (None, False))[0]
        if old is not None and new is not None:
            changes.append(Change(name, old, new, gated))
        elif gated and old is not None:  # such as a live run that gave no words at all
            changes.append(Change(name, old, math.inf, gated))
    caveats = []
    if baseline.machine.cpu != current.machine.cpu:
        caveats.append(f"the CPUs differ: {baseline.machine.cpu} and {current.machine.cpu}")
    if baseline.model and current.model and baseline.model.threads != current.model.threads:
        caveats.append(f"the threads differ: {baseline.model.threads} and {current.model.threads}")
    return Comparison(changes, caveats)


def _figures(report: Report) -> dict[str, tuple[float | None, bool]]:
    figures: dict[str, tuple[float | None, bool]] = {}
    if live := report.live:
        figures["until shown p50, ms"] = (live.shown.p50 if live.shown else None, False)
        figures["until committed p50, ms"] = (live.committed.p50 if live.committed else None, True)
        figures["until committed p90, ms"] = (live.committed.p90 if live.committed else None, False)
        figures["cores while speaking"] = (live.cores_speaking, False)
    else:
        figures["total p50, ms"] = (report.total.p50, True)
        figures["total p90, ms"] = (report.total.p90, False)
    for stage, stats in report.stages.items():
        figures[f"{stage} p50, ms"] = (stats.p50, False)
    return figures | {
        "cold start, ms": (report.startup.cold_start, False),
        "load, ms": (report.startup.load, False),
        "peak memory, MB": (report.peak_memory_mb, False),
        "WER, %": (report.wer, False),
    }
