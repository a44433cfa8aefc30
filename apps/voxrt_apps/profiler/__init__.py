"""Latency profiling, as `voxrt profile` does it, for your own scripts."""

from voxrt_apps.profiler.compare import Change, Comparison, compare
from voxrt_apps.profiler.measure import profile, profile_call
from voxrt_apps.profiler.page import to_html
from voxrt_apps.profiler.report import Report, Stats
from voxrt_apps.profiler.tables import to_text
from voxrt_apps.profiler.trace import to_trace

__all__ = [
    "Change",
    "Comparison",
    "Report",
    "Stats",
    "compare",
    "profile",
    "profile_call",
    "to_html",
    "to_text",
    "to_trace",
]
