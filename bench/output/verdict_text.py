"""What `forward`, `advise` and `compare` print."""

import re
from typing import Any

from bench.analysis.units import MISSING, duration, number
from bench.output.table import Table, paragraph

Content = dict[str, Any]


def render_forward(content: Content) -> str:
    found = content["forward"]
    keys = ("us_per_call", "us_per_state", "speedup", "served_us", "served_us_per_state")
    rows = [
        [f"{row['batch_size']:,}", *(number(row[key]) for key in keys)] for row in found["rows"]
    ]
    headers = ["batch", "us/call", "us/state", "speed-up", "served us/call", "served us/state"]
    parts = [Table(found["name"], headers, rows, 0).text()]
    if found["out_of_memory_at"]:
        parts.append(f"Out of memory at batch {found['out_of_memory_at']:,}; the table ends there.")
    elif found["too_slow_at"]:
        size = found["too_slow_at"]
        parts.append(f"The table ends before batch {size:,}, which needs a higher --timeout_s.")
    elif not content["complete"]:
        parts.append("INCOMPLETE: the larger sizes were not timed.")
    return "\n\n".join([*parts, paragraph(found["text"])])


def advice_table(advice: Content) -> Table:
    rows = [
        [
            *(row["setup"], row["change"], number(row["states_per_s"]), number(row["ratio"])),
            _interval(row["interval"]),
            number(row["mean_batch"]),
        ]
        for row in advice["rows"]
    ]
    return Table(
        "", ["the model runs", "you change", "states/s", "ratio", "interval", "batch"], rows, 2
    )


def _interval(bounds: list[float] | None) -> str:
    if not bounds:
        return MISSING
    return "-".join(map(number, bounds)) if bounds[1] < 100 * bounds[0] else "too wide"


def advice_reasons(advice: Content) -> list[str]:
    return [
        f"Why: {advice['why']}",
        f"Assumed: {advice['assumed']}",
        *[f"Caution, for at least one row: {advice['caution']}"] * bool(advice["caution"]),
        f"Not measured: {'; '.join(advice['not_measured'])}.",
    ]


def render_advice(advice: Content) -> str:
    reasons = [paragraph(reason, "  ") for reason in advice_reasons(advice)]
    reasons.append(f"Best setting: {advice['best_flags']}")  # unwrapped, to be copied
    return "\n\n".join([paragraph(advice["text"]), advice_table(advice).text(), "\n".join(reasons)])


def render_comparison(content: Content, markdown: bool = False) -> str:
    rows = []
    for point in content["points"]:
        for key, title, show in (
            ("requests_per_s", "requests/s", number),
            ("observer_p95_s", "p95", duration),
        ):
            found = point[key]
            rows.append(
                [
                    *(point["label"], title, show(found["old"]), show(found["new"])),
                    f"{found['ratio'] - 1:+.1%}",
                    " to ".join(f"{bound - 1:+.0%}" for bound in found["interval"] or [])
                    or MISSING,
                    found["verdict"],
                ]
            )
    headers = ["point", "metric", "old", "new", "change", "interval", "verdict"]
    notes = [f"Simulated device: {name}." for name in content["simulated"]]
    notes += [
        f"At {point['label']}, {grew['stage']} grew from {duration(grew['old_s'])} to "
        f"{duration(grew['new_s'])}."
        for point in content["points"]
        if (grew := point["grew"])
        and any(point[key]["verdict"] != "ok" for key in ("requests_per_s", "observer_p95_s"))
        and (len(content["points"]) > 1 or content["verdict"] != "regression")
    ]
    notes += [f"Differs: {difference}" for difference in content["differences"]]
    notes += [f"Not compared: {label}" for label in content["unmatched"]]
    if markdown:
        table = Table("", headers, [[_escape(cell) for cell in row] for row in rows], 2).markdown()
        verdict, _, rest = _escape(content["text"]).partition(":")
        parts = [f"**{verdict}**:{rest}", table, "\n".join(f"- {_escape(note)}" for note in notes)]
    else:
        listed = "\n".join(paragraph(note, "  ") for note in notes)
        parts = [paragraph(content["text"]), Table("", headers, rows, 2).text(), listed]
    return "\n\n".join(filter(None, parts))


def _escape(text: str) -> str:
    return re.sub(r"([\\|*<\[])", r"\\\1", text)
