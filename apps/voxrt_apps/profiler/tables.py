"""A profile as tables, which the terminal and the web page both show."""

from dataclasses import dataclass

from voxrt_apps.profiler.compare import Comparison
from voxrt_apps.profiler.report import Report, Stats
from voxrt_apps.terminal import format_table

_TOP_OPS = 15


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[list[str]]
    numbers_from: int | None = None
    """The first column of numbers. A table that has some also has a header row."""


def number(value: float) -> str:
    return f"{value:.{(abs(value) < 100) + (abs(value) < 10)}f}"


def tables(report: Report, comparison: Comparison | None = None) -> list[Table]:
    found = [Table("Setup", _setup(report)), Table("Summary", _summary(report))]
    if live := report.live:
        delays = {
            "word end to first shown": live.shown,
            "word end to committed": live.committed,
            "speech end to final text": live.final,
        }
        rows = [[name, *_percentiles(stats)] for name, stats in delays.items() if stats]
        found.append(Table("Delays", [["ms", "count", "p50", "p90", "p99"], *rows], 1))
    stages = report.stages | ({} if report.live else {"whole run": report.total})
    rows = [
        [name, *_percentiles(stats), f"{stats.total / max(report.total.total, 1e-9):.1%}"]
        for name, stats in stages.items()
    ]
    found.append(Table("Stages", [["ms", "count", "p50", "p90", "p99", "share"], *rows], 1))
    if report.ops:
        all_ms = sum(op.total_ms for op in report.ops) or 1
        rows = [
            [op.graph, op.op, str(op.calls), number(op.total_ms), f"{op.total_ms / all_ms:.1%}"]
            for op in report.ops[:_TOP_OPS]
        ]
        header = ["graph", "operator", "calls", "ms", "share"]
        found.append(Table("Slowest operators, in one run with tracing on", [header, *rows], 2))
    if comparison:
        rows = [
            [c.name + " *" * c.gated, number(c.baseline), number(c.current), f"{c.percent:+.1f}%"]
            for c in comparison.changes
        ]
        header = ["* has the threshold", "baseline", "this run", "change"]
        found.append(Table("Against the baseline", [header, *rows], 1))
    return found


def to_text(report: Report, comparison: Comparison | None = None) -> str:
    return "\n".join(
        f"{table.title}\n{format_table(table.rows, numbers_from=table.numbers_from, indent=2)}"
        for table in tables(report, comparison)
    )


def _percentiles(stats: Stats) -> list[str]:
    return [str(stats.count), *map(number, (stats.p50, stats.p90, stats.p99))]


def _setup(report: Report) -> list[list[str]]:
    machine = report.machine
    rows = [["input", report.input + (f", {report.audio_s:.1f} s" if report.audio_s else "")]]
    if model := report.model:
        rows.append(["model", f"{model.source}, {model.target} {model.precision}"])
        rows.append(["engine", f"{model.backend}, {model.threads} threads"])
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    rows.append(["machine", f"{machine.cpu}, {machine.cpus} CPUs, {machine.system}"])
    return [*rows, ["versions", versions]]


def _summary(report: Report) -> list[list[str]]:
    factor, live = report.real_time_factor, report.live
    figures: list[tuple[str, float | None, str]] = [
        ("cold start", report.startup.cold_start, "{:.0f} ms from launch to a first result"),
        ("load", report.startup.load, "{:.0f} ms"),
        ("warm-up", report.startup.warm_up, "{:.0f} ms"),
        ("real-time factor", factor, f"{{:.4f}} ({1 / (factor or 1):.1f}x real time)"),
        ("decoder", report.tokens_per_s, "{:.0f} tokens a second"),
        ("peak memory", report.peak_memory_mb, "{:.0f} MB"),
        ("word error rate", report.wer, "{:.1f}%"),
    ]
    if live:
        figures += [
            ("CPU, speaking", live.cores_speaking, "{:.0%} of one core"),
            ("CPU, silent", live.cores_silent, "{:.1%} of one core"),
            ("audio lost", live.dropped_s or None, "{:.1f} s"),
        ]
    return [[name, form.format(value)] for name, value, form in figures if value is not None]
