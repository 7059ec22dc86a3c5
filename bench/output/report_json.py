"""report.json: a report as plain dicts, with the keys that users' programs rely on."""

import json
from dataclasses import asdict

from bench.analysis.report import (
    AdviceReport,
    ComparisonReport,
    ForwardReport,
    RecordingReport,
    Report,
    SweepReport,
    TuneReport,
)
from bench.analysis.result import emulation_of
from bench.analysis.verdicts.ranking import best_of
from bench.host.network import DEFAULT_PORT
from bench.store import codec
from bench.store.codec import JsonObject
from bench.store.headers import MeasuringHeader
from bench.store.upgrade import FORMAT


def render_json(report: Report) -> str:
    if isinstance(report, SweepReport):
        content = _sweep(report)
    elif isinstance(report, RecordingReport):
        content = _recording(report)
    elif isinstance(report, ForwardReport):
        content = _forward(report)
    else:
        content = _comparison(report)
    return codec.encode(content, indent=1)


def to_content(report: Report) -> JsonObject:
    """Exactly what reading report.json gives."""
    content: JsonObject = json.loads(render_json(report))
    return content


def shared_settings(report: SweepReport) -> JsonObject:
    """The settings that all points have in common, and those of the run as a whole."""
    plan = report.run.plan
    shared = {
        name: value
        for name, value in asdict(plan.points[0]).items()
        if name not in plan.swept and all(getattr(point, name) == value for point in plan.points)
    }
    port, run_dir = plan.options.master_port or DEFAULT_PORT, str(report.run.folder.path)
    return shared | asdict(plan.options) | {"master_port": port, "run_dir": run_dir}


def _sweep(report: SweepReport) -> JsonObject:
    plan, header = report.run.plan, report.run.header
    content = shared_settings(report)
    results = []
    for result in report.results:
        figures = codec.to_json(result)
        own = {
            name: value for name, value in figures.pop("settings").items() if name not in content
        }
        results.append({"point": result.point, **own, **figures})
    if len(plan.swept) == 1:
        content["x_axis_name"] = plan.swept[0]
    content |= {
        "format": FORMAT,
        "command": header.command,
        "swept": plan.swept,
        "complete": report.complete,
        "planned_points": len(plan.points),
        "emulated": " ".join(emulation_of(report.results)) or None,
        "cautions": header.cautions,
        "best_point": best_of(report.results).point if report.results else None,
        **_about(header),
        "benchmark_results": results,
    }
    if isinstance(report, AdviceReport):
        content["advice"] = report.advice
    if isinstance(report, TuneReport):
        content |= {"tune": report.tuned, "best_point": report.tuned and report.tuned.best_point}
    return content


def _recording(report: RecordingReport) -> JsonObject:
    return {
        "format": FORMAT,
        "command": "report",
        "swept": [],
        "complete": True,
        "started": report.started,
        "skip": report.skip,
        "recordings": report.recordings,
        "profiler_traces": report.profiler_traces,
        "spans": report.spans,
        "benchmark_results": report.results,
    }


def _forward(report: ForwardReport) -> JsonObject:
    return {
        **asdict(report.run.plan.points[0]),
        "format": FORMAT,
        "command": "forward",
        "run_dir": str(report.run.folder.path),
        "complete": report.complete,
        **_about(report.run.header),
        "resolved": {"device": report.device, "device_name": report.device_name},
        "forward": report.verdict,
    }


def _comparison(report: ComparisonReport) -> JsonObject:
    figures = codec.to_json(report.comparison)
    return {"format": FORMAT, "command": "compare", **figures, "run_dir": str(report.folder)}


def _about(header: MeasuringHeader) -> JsonObject:
    return {"started": header.started, "machine": header.machine, "versions": header.versions}
