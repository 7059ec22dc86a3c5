"""What `forward` and `advise` print."""

from bench.analysis.report import ForwardReport
from bench.analysis.units import MISSING, number
from bench.analysis.verdicts.advice import Advice
from bench.output.table import Table, paragraph


def render_forward(report: ForwardReport) -> str:
    found = report.verdict
    keys = ("us_per_call", "us_per_state", "speedup", "served_us", "served_us_per_state")
    rows = [
        [f"{row.batch_size:,}", *(number(getattr(row, key)) for key in keys), number(row.host_us)]
        for row in found.rows
    ]
    headers = [
        "batch",
        "us/call",
        "us/state",
        "speed-up",
        "served us/call",
        "served us/state",
        "host us/call",
    ]
    parts = [Table(found.name, headers, rows, 0).text()]
    if found.out_of_memory_at:
        parts.append(f"Out of memory at batch {found.out_of_memory_at:,}; the table ends there.")
    elif found.too_slow_at:
        size = found.too_slow_at
        parts.append(f"The table ends before batch {size:,}, which needs a higher --timeout_s.")
    elif not report.complete:
        parts.append("INCOMPLETE: the larger sizes were not timed.")
    remarks = [*found.notes, *(f"WARNING: {warning}" for warning in found.warnings)]
    return "\n\n".join([*parts, *map(paragraph, remarks), paragraph(found.text)])


def advice_tables(advice: Advice) -> list[Table]:
    has_loop = any(row.loop_ratio for row in advice.rows)
    headers = ["the model runs", "you change", "states/s", "ratio", "interval", "batch", "runs"]
    rows = []
    for row in advice.rows:
        cells = [row.setup, row.change, number(row.states_per_s), number(row.ratio)]
        cells += [_interval(row.interval), number(row.mean_batch), str(row.repeats)]
        rows.append([*cells, number(row.loop_ratio)] if has_loop else cells)
    title = f"With {advice.observers} workers" if advice.by_observers else ""
    table = Table(title, [*headers, "loop"] if has_loop else headers, rows, 2)
    return [table, _observers_table(advice)] if advice.by_observers else [table]


def _observers_table(advice: Advice) -> Table:
    rows = []
    for each in [*advice.by_observers, advice]:
        by_point = {row.point: row for row in each.rows}
        server, best = by_point[each.server], by_point[each.best]
        figures = [number(best.ratio), number(server.ratio), _interval(server.interval)]
        rows.append([str(each.observers), each.verdict, best.setup, *figures])
    headers = ["workers", "verdict", "fastest", "its ratio", "best server's", "interval"]
    return Table("For each number of workers", headers, rows, 3)


def _interval(bounds: tuple[float, float] | None) -> str:
    if not bounds:
        return MISSING
    return "-".join(map(number, bounds)) if bounds[1] < 100 * bounds[0] else "too wide"


def advice_reasons(advice: Advice) -> list[str]:
    reasons = [f"Why: {advice.why}", f"Assumed: {advice.assumed}"]
    if advice.caution:
        reasons.append(f"Caution, for at least one row: {advice.caution}")
    return [*reasons, f"Not measured: {'; '.join(advice.not_measured)}."]


def server_heading(advice: Advice) -> str:
    if advice.verdict == "server":
        return "To start the best server for the workers as they are:"
    return "If you want a server all the same, this starts the best one that was measured:"


def render_advice(advice: Advice) -> str:
    reasons = [paragraph(reason, "  ") for reason in advice_reasons(advice)]
    reasons.append(f"Best setting: {advice.best_flags}")  # unwrapped, to be copied
    return "\n\n".join(
        [
            paragraph(advice.text),
            *(table.text() for table in advice_tables(advice)),
            "\n".join(reasons),
            f"{server_heading(advice)}\n{advice.server_lines}",
        ]
    )
