"""What only a user's own program has: the tables of its spans, and what its figures cover."""

from msgspec import structs

from bench.analysis.metrics.spans import NamedSpans, Spans, SpanTimes
from bench.analysis.report import RecordingReport, ResultsReport
from bench.analysis.units import duration, percent
from bench.output.table import Table


def tables(spans: Spans) -> list[Table]:
    durations = [_cells(row, row.duration_s) for row in spans.names if row.duration_s]
    gaps = [_cells(row, row.gap_s) for row in spans.names if row.gap_s]
    iterations = [
        [
            row.process,
            f"{row.iterations:,}",
            duration(row.mean_s),
            duration(row.active_s),
            duration(row.idle_s),
            percent(row.idle_s / row.mean_s if row.mean_s else None),
        ]
        for row in spans.iterations
    ]
    by_name = ["process", "name", "count", *SpanTimes.__struct_fields__]
    by_process = ["process", "iterations", "length", "active", "idle", "idle share"]
    found = [
        Table("Durations", by_name, durations, 2),
        Table("Gaps since the thread's event before", by_name, gaps, 2),
        Table("The mean iteration", by_process, iterations),
    ]
    return [table for table in found if table.rows]


def sources(report: ResultsReport) -> list[str]:
    if not isinstance(report, RecordingReport):
        return []
    lines = []
    if window := report.results[0].window:
        lines.append(
            f"Window: {duration(window.end_s - window.start_s)}, from the first "
            f"{window.starts_with} (at {window.start_s:.3f} s) to the end of the last "
            f"{window.ends_with} (at {window.end_s:.3f} s)."
        )
    for result, trace in zip(report.results, report.profiler_traces):
        assert result.profile
        which = f" {result.point}" if len(report.results) > 1 else ""
        devices = f" on {', '.join(dict.fromkeys(trace.devices))}" if trace.devices else ""
        lines.append(
            f"Profile{which}: {trace.file}, {duration(result.profile.window_s)} with "
            f"{result.profile.kernel_calls:,} kernel(s){devices}."
        )
    return lines


def _cells(row: NamedSpans, times: SpanTimes) -> list[str]:
    return [row.process, row.name, f"{row.count:,}", *map(duration, structs.astuple(times))]
