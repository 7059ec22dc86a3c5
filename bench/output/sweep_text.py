"""What `run` and `report` print, and the sentences that the HTML shares."""

from typing import Any

from bench.analysis.report import distinct_findings, simulated_devices
from bench.analysis.units import duration
from bench.output import span_tables, sweep_tables
from bench.output.table import Table, paragraph

Content = dict[str, Any]


def tables(content: Content, narrow: bool) -> tuple[list[Table], list[Table]]:
    """The headline, and the rest."""
    results = content["benchmark_results"]
    has_serving = any(result["requests"] or result["batches"] for result in results)
    spans = span_tables.tables(content["spans"]) if content.get("spans") else []
    if not has_serving:
        return [], spans
    return sweep_tables.headline(content, narrow), sweep_tables.details(content) + spans


def render(content: Content) -> str:
    headline, details = tables(content, narrow=True)
    parts = [table.text() for table in headline]
    parts.append("\n".join(paragraph(line) for line in conditions(content)))
    parts += [table.text() for table in details]
    parts.append("\n".join(paragraph(line) for line in footnotes(content)))
    if found := findings(content):
        lines = [paragraph(f"- {code}{where}: {text}", "  ") for code, where, text in found]
        parts.append("\n".join(["Findings", *lines]))
    return "\n\n".join(filter(None, parts))


def findings(content: Content) -> list[tuple[str, str, str]]:
    """Code, the points that it concerns, and text."""
    results, found = content["benchmark_results"], []
    for finding, points in distinct_findings(results):
        where = f" (point {points[0]})" if len(results) > 1 else ""
        if len(points) > 1:
            where = f" (points {_ranges(points)}; figures from point {points[0]})"
        found.append((finding["code"], where, finding["text"]))
    return found


def conditions(content: Content) -> list[str]:
    """What a reader must know before trusting the first table."""
    results, lines = content["benchmark_results"], []
    if not content["complete"]:
        lines.append(
            f"INCOMPLETE: {len(results)} of {content['planned_points']} point(s) have results. "
            f"`run --resume {content['run_dir']}` measures what is missing."
        )
    lines += [f"Simulated device: {name}." for name in simulated_devices(results)]
    resolved = [result["resolved"] for result in results if result["resolved"]["transport"]]
    if resolved:
        transports = dict.fromkeys(each["transport"] for each in resolved)
        real = (each for each in resolved if not each["simulated"])
        devices = dict.fromkeys(f"{each['device']} ({each['device_name']})" for each in real)
        line = f"Transport: {', '.join(transports)}."
        lines.append(line + (f" Device: {', '.join(devices)}." if devices else ""))
    return lines


def footnotes(content: Content) -> list[str]:
    results = content["benchmark_results"]
    if not results:
        return []
    clocks = [result["clock"] for result in results]
    bound_s = max(clock["worst_bound_s"] for clock in clocks)
    offsets = [offset for clock in clocks for offset in clock["offsets_s"].values()]
    line = "Clocks: every process shares one, so the bound is 0."
    if None in offsets:
        line = "Clocks: some are uncorrected."
    elif bound_s:
        largest = duration(max(map(abs, offsets)))
        line = f"Clocks: offsets of up to {largest} are corrected to within {duration(bound_s)}."
    if late := sum(clock["out_of_order"] for clock in clocks):
        beyond = sum(clock["out_of_order_beyond_bound"] for clock in clocks)
        line += f" {late:,} requests have a negative stage, {beyond:,} of them beyond the bound."
    notes = dict.fromkeys(note for result in results for note in result["notes"])
    return [line, *(f"Note: {note}" for note in notes)]


def _ranges(points: list[int]) -> str:
    runs: list[list[int]] = []
    for point in points:
        if runs and point == runs[-1][-1] + 1:
            runs[-1].append(point)
        else:
            runs.append([point])
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
