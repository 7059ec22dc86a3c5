"""What `run` and `report` print, and the sentences that the HTML shares."""

import itertools
import shlex
from collections.abc import Sequence

from bench.analysis.findings.catalogue import without_repetition
from bench.analysis.findings.target import OF_A_SWEEP
from bench.analysis.report import RecordingReport, ResultsReport, SweepReport, TuneReport
from bench.analysis.result import Finding, Result, emulation_of, simulated_devices, warnings_of
from bench.analysis.units import duration, number
from bench.analysis.verdicts.ranking import USUAL_STARVED, Budget, best_of
from bench.output import sweep_tables
from bench.output.table import Table, paragraph

_SPEAKS = {
    "msgpack": "openpi",
    "binary": "the Open Inference Protocol with binary tensors",
    "json": "the Open Inference Protocol with JSON, as it takes no binary tensors",
}
_CHECKED = {
    "answers": "Its answers are those of --model.",
    "samples": "The model samples, so only the shapes of its answers were checked.",
    "shapes": "Only the shapes of its answers were checked.",
    "nothing": "Its answers were not checked; for that, give your own --model.",
}


def tables(report: ResultsReport, narrow: bool) -> tuple[list[Table], list[Table]]:
    """The headline, and the rest."""
    spans = []
    if isinstance(report, RecordingReport) and report.spans:
        spans = sweep_tables.span_tables(report.spans)
    if not any(result.requests or result.batches for result in report.results):
        return [], spans + sweep_tables.details(report)
    headline = sweep_tables.robots(report) + sweep_tables.headline(report, narrow)
    headline += sweep_tables.training(report)
    return headline, sweep_tables.details(report) + spans


def render(report: ResultsReport, is_verbose: bool) -> tuple[str, str]:
    """The details, and the answer: the summary and the findings."""
    headline, rest = tables(report, narrow=True)
    details = [table.text() for table in rest if is_verbose or not table.is_for_experts]
    details.append("\n".join(paragraph(line) for line in footnotes(report) + conditions(report)))
    answer = [table.text() for table in headline]
    answer.append("\n".join(map(paragraph, filter(None, [best_line(report), *warnings(report)]))))
    if found := findings(report):
        lines = [paragraph(f"- {each.code}{where}: {each.text}", "  ") for each, where in found]
        answer.append("\n".join(["Findings", *lines]))
    return "\n\n".join(filter(None, details)), "\n\n".join(filter(None, answer))


def main_results(report: ResultsReport) -> Sequence[Result]:
    """The results to show in detail: all of them, or only a search's best."""
    if isinstance(report, TuneReport) and report.tuned:
        return [result for result in report.results if result.point == report.tuned.best_point]
    return report.results


def findings(report: ResultsReport) -> list[tuple[Finding, str]]:
    """Most important first, each with its points as text.

    Points share a finding, in the first one's words, only if their remedy is the same.
    """
    alike: dict[object, tuple[int, Finding, list[int]]] = {}
    for result in main_results(report):
        for rank, finding in enumerate(without_repetition(result.findings)):
            target = result.values_of(["target"]).get("target")
            rank = -1 if finding.code in OF_A_SWEEP else rank
            key = (
                finding.code,
                _kind_of(finding, result),
                target,
                *sorted(finding.changes.items()),
            )
            alike.setdefault(key, (rank, finding, []))[2].append(result.point)
    found = []
    for _, finding, points in sorted(alike.values(), key=lambda entry: entry[0]):
        where = f" (point {points[0]})" if len(report.results) > 1 else ""
        if finding.code in OF_A_SWEEP:
            where = f" (up to point {points[0]})"
        elif len(points) > 1:
            where = f" (points {_ranges(points)}; figures from point {points[0]})"
        found.append((finding, where))
    return found


def _kind_of(finding: Finding, result: Result) -> str:
    """What else sets a finding apart. A learner limits the rate in two ways, with other words."""
    if finding.code in OF_A_SWEEP:
        return finding.text
    if finding.code == "starved":
        return "too late" if finding.changes.keys() == {"refill"} else "supply"
    if finding.code == "server_time" and result.server_s:
        return "mostly queueing" if result.server_s.mean < result.mean_latency_s / 2 else ""
    return finding.text.partition(":")[0] if finding.code == "learner_bound" else ""


def best_line(report: ResultsReport) -> str:
    if (
        not isinstance(report, SweepReport)
        or isinstance(report, TuneReport)
        or len(report.results) < 2
    ):
        return ""
    if (best := best_of(report.results)).invalid:
        return ""
    figures = (
        f"{number(best.rate)} {best.rate_unit} at a p95 of {duration(best.observer_latency.p95)}"
    )
    if best.learner:
        figures += f", and a mean policy lag of {best.learner.lag.mean:.1f}"
    if best.control:
        if not Budget(starved=USUAL_STARVED).seems_kept(best):
            return f"No point keeps every robot within {USUAL_STARVED:.0%} starved ticks."
        figures = f"{best.control.robots:,} robot(s), each within {USUAL_STARVED:.0%} starved ticks"
    return f"Best: point {best.point} ({report.run.plan.label(best.point - 1)}), with {figures}."


def warnings(report: ResultsReport) -> list[str]:
    """Why the headline may not be what the reader takes it for."""
    lines = [f"WARNING: {warning}" for warning in warnings_of(report.results)]
    if not isinstance(report, SweepReport):
        return lines
    servers = {result.settings.target for result in report.results}
    if len(servers) > 1 and any(r.target and r.target.checked == "nothing" for r in report.results):
        lines.append("WARNING: Without your own --model, these servers may not do the same work.")
    lines += [f"WARNING: {caution}" for caution in report.run.header.cautions]
    return lines if report.complete else [_incomplete(report), *lines]


def _incomplete(report: SweepReport) -> str:
    run = report.run
    done = f"INCOMPLETE: {len(report.results)} of {len(run.plan.points)} point(s) have results."
    if isinstance(report, TuneReport):
        done = "INCOMPLETE: the search was cut short."
    elif len(report.results) == len(run.plan.points):
        done = "INCOMPLETE: every point has results, but not from all of its runs."
    if cause := run.header.lasting_failure:
        return f"{done} It ended because {cause}{'' if cause.endswith(('.', '?')) else '.'}"
    if run.header.files is None:  # `--resume` could not tell whether the user's files have changed
        return done
    return f"{done} `run --resume {shlex.quote(str(run.folder.path))}` measures what is missing."


def simulation_notes(report: ResultsReport) -> list[str]:
    """Sentences that name the simulated devices and emulated workers."""
    lines = [f"Simulated device: {name}." for name in simulated_devices(report.results)]
    return lines + emulation_of(report.results)


def conditions(report: ResultsReport) -> list[str]:
    """Sentences that say what ran: the transport and device, or the recording's window."""
    lines = simulation_notes(report)
    if isinstance(report, RecordingReport):
        return lines + _sources(report)
    lines += dict.fromkeys(_on_its_target(result) for result in report.results if result.target)
    if resolved := [result.resolved for result in report.results if not result.target]:
        transports = dict.fromkeys(str(each.transport) for each in resolved)
        real = (each for each in resolved if not each.simulated)
        devices = dict.fromkeys(f"{each.device} ({each.device_name})" for each in real)
        line = f"Transport: {', '.join(transports)}."
        lines.append(line + (f" Device: {', '.join(devices)}." if devices else ""))
        learners = [result.learner for result in report.results if result.learner]
        for device in dict.fromkeys(each.device for each in learners):
            steps = "trains nothing: each step waits as long as --train_ms says"
            if device:
                steps = f"trains on {device}, with made-up states"
            lines.append(f"The learner {steps}.")
        for uses in dict.fromkeys(" and ".join(each.tf32) for each in resolved if each.tf32):
            lines.append(f"Where they are float32, {uses} may run as tf32.")
    return lines


def _on_its_target(result: Result) -> str:
    target, url = result.target, result.values_of(["target"])["target"]
    assert target
    return (
        f"Target: {url} speaks {_SPEAKS[target.encoding]}. It takes {result.resolved.state}, and "
        f"gives {result.resolved.reply}. {_CHECKED[target.checked]}"
    )


def _sources(report: RecordingReport) -> list[str]:
    lines = []
    if window := report.results[0].window:
        lines.append(
            f"Window: {duration(window.end_s - window.start_s)}, from the first "
            f"{window.starts_with} (at {window.start_s:.3f} s) to the end of the last "
            f"{window.ends_with} (at {window.end_s:.3f} s)."
        )
    if age := report.results[0].weights_age_s:
        lines.append(
            f"Weights: those behind a reply were published {duration(age.p50)} earlier at p50, and "
            f"{duration(age.p95)} at p95."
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


def footnotes(report: ResultsReport) -> list[str]:
    if not report.results:
        return []
    clocks = [result.clock for result in report.results]
    bound_s = max(clock.worst_bound_s for clock in clocks)
    offsets = [offset for clock in clocks for offset in clock.offsets_s.values()]
    line = "Clocks: all processes read the same one, so none needs correcting."
    if None in offsets:
        line = "Clocks: some are uncorrected."
    elif bound_s:
        largest = duration(max(abs(offset or 0) for offset in offsets))
        line = f"Clocks: offsets of up to {largest} are corrected to within {duration(bound_s)}."
    if late := sum(clock.out_of_order for clock in clocks):
        beyond = sum(clock.out_of_order_beyond_bound for clock in clocks)
        line += f" {late:,} requests have a negative stage, {beyond:,} of them beyond the bound."
    notes = dict.fromkeys(note for result in report.results for note in result.notes)
    is_only_profiles = isinstance(report, RecordingReport) and not report.recordings
    return [*([] if is_only_profiles else [line]), *(f"Note: {note}" for note in notes)]


def _ranges(points: list[int]) -> str:
    adjacent = itertools.groupby(enumerate(points), key=lambda pair: pair[1] - pair[0])
    runs = [[str(point) for _, point in run] for _, run in adjacent]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)
