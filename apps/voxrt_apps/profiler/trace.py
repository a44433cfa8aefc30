"""A profile's timeline in the Chrome trace format, which Perfetto opens."""

import json

from voxrt_apps.profiler.report import Report


def to_trace(report: Report) -> str:
    threads = list(dict.fromkeys(span.thread for span in report.timeline))
    events = [
        {
            "name": span.stage,
            "cat": "voxrt",
            "ph": "X",
            "ts": round(span.start_s * 1e6, 1),
            "dur": round(span.duration_s * 1e6, 1),
            "pid": 1,
            "tid": threads.index(span.thread) + 1,
            "args": {"tokens": span.tokens} if span.tokens else {},
        }
        for span in sorted(report.timeline, key=lambda span: span.start_s)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
