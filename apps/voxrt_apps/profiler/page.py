"""A profile as one self-contained web page, with no scripts."""

from html import escape
from pathlib import Path
from string import Template

from voxrt_apps.profiler import plots
from voxrt_apps.profiler.compare import Comparison
from voxrt_apps.profiler.report import Report
from voxrt_apps.profiler.tables import Table, tables


def to_html(report: Report, comparison: Comparison | None = None) -> str:
    setup, summary, *details = map(_table, tables(report, comparison))
    parts = [setup, summary]
    if report.live and (words := report.live.words):
        shown = [(word.end_s, word.shown_s * 1e3, word.word) for word in words]
        committed = [(word.end_s, word.committed_s * 1e3, word.word) for word in words]
        plot = plots.scatter([shown, committed], "s into the audio")
        parts.append(_section("Delay after each word", _legend("first shown", "committed") + plot))
    if report.timeline:
        hint = "<p>The last run. Point at a mark for its time.</p>"
        parts.append(_section("Timeline", hint + plots.timeline(report.timeline)))
    if report.stages:
        plot = plots.percentiles(report.stages)
        parts.append(_section("Latency of each stage", _legend("p50", "p90", "p99") + plot))
    if report.runs_ms and not report.live:
        runs = [(float(run), ms, f"run {run}") for run, ms in enumerate(report.runs_ms, 1)]
        plot = plots.scatter([runs, [(0.0, report.startup.warm_up, "warm-up")]], "run")
        parts.append(_section("Latency of each run", _legend("steady state", "warm-up") + plot))
    parts += details
    if report.text:
        parts.append(_section("Text", f'<p dir="auto">{escape(report.text)}</p>'))
    template = Template(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.substitute(
        title=escape(f"voxrt profile: {report.input}"), body="\n".join(parts)
    )


def _section(title: str, content: str) -> str:
    return f"<section><h2>{title}</h2>{content}</section>"


def _legend(*names: str) -> str:
    keys = (
        f'<span class="{kind}">●</span> {name}' for kind, name in zip("abc", names, strict=False)
    )
    return f"<p>{' &nbsp; '.join(keys)}</p>"


def _table(table: Table) -> str:
    rows = []
    for index, row in enumerate(table.rows):
        tag = "th" if index == 0 and table.numbers_from else "td"
        kinds = [
            ' class="number"' * (i >= (table.numbers_from or len(row))) for i in range(len(row))
        ]
        cells = (
            f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in zip(kinds, row, strict=True)
        )
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return _section(table.title, f"<table>{''.join(rows)}</table>")
