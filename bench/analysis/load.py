"""From any folder that actorbench wrote, or a trace of torch.profiler, to its report."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.analysis.read.recording_files import OnProgress, unobserved
from bench.analysis.read.recordings import read_recordings
from bench.analysis.read.saved_run import open_run, read_saved_report
from bench.analysis.recording import analyse_program
from bench.analysis.report import ComparisonReport, ForwardReport, Report
from bench.analysis.sweep import Sweep, SweepAnalysis
from bench.analysis.verdicts.compare import compare
from bench.analysis.verdicts.forward import curve_of, judge_timings
from bench.errors import BadInput, Damaged
from bench.store import chunks, codec, tail
from bench.store.folder import RunFolder, is_run_folder, read_json
from bench.store.headers import ComparisonHeader, ForwardHeader, SweepHeader
from bench.store.profiler_trace import read_profiler_trace

# The commands that measure a sweep, and how each one's folder becomes a report.
SWEEP_REPORTS: dict[str, Callable[[SweepAnalysis, Sweep], Report]] = {
    "run": SweepAnalysis.sweep_report,
    "advise": SweepAnalysis.advice_report,
    "tune": SweepAnalysis.tune_report,
}


def load(
    paths: list[Path],
    skip: int = 0,
    trace_requests: int | None = None,
    progress: OnProgress = unobserved,
) -> Report:
    """One run folder, or any number of folders with recordings and of torch.profiler's traces."""
    if not any(map(is_run_folder, paths)):
        return _load_program(paths, skip, trace_requests, progress)
    if len(paths) > 1:
        raise BadInput("report takes one run folder; only recordings merge. Did you mean compare?")
    if skip:
        raise BadInput("--skip is for recordings; a run leaves out its own --warmup_s")
    return load_report(paths[0], trace_requests)


def _load_program(
    paths: list[Path], skip: int, trace_requests: int | None, progress: OnProgress
) -> Report:
    for path in paths:
        if not os.path.exists(path):
            raise BadInput(f"{path} is no folder or file")
        if path.suffix in (chunks.SUFFIX, tail.SUFFIX) and not path.is_dir():
            raise BadInput(f"{path} is part of a recording; name its folder")
    folders = [path for path in paths if path.is_dir()]
    if skip and not folders:
        raise BadInput("--skip is for recordings; a profile has a row for each step")
    traces = [
        read_profiler_trace(path, partial(progress, f"reading {path.name}"))
        for path in dict.fromkeys(paths)
        if not path.is_dir()
    ]
    found = read_recordings(folders, progress) if folders else None
    progress("analysing", 0)
    return analyse_program(found, traces, skip, trace_requests)


def load_report(path: Path, trace_requests: int | None = None) -> Report:
    folder = RunFolder(path)
    command = str(folder.read_header().get("command"))
    if command == "forward":
        return _forward_report(folder)
    if command == "compare":
        return _comparison_report(folder)
    if command not in SWEEP_REPORTS:
        raise Damaged(folder.header_path, f"it names the unknown command {command!r}")
    run = open_run(folder, SweepHeader)
    if trace_requests is not None:
        options = replace(run.plan.options, trace_requests=trace_requests)
        run = replace(run, plan=replace(run.plan, options=options))
    return SWEEP_REPORTS[command](SweepAnalysis(), run)


def _forward_report(folder: RunFolder) -> ForwardReport:
    run, timings = open_run(folder, ForwardHeader), folder.load_timings()
    verdict = judge_timings(timings, run.plan.points[0])
    had_to_stop = bool(verdict.out_of_memory_at or verdict.too_slow_at)
    return ForwardReport(
        run=run,
        complete=had_to_stop
        or {row.batch_size for row in verdict.rows} >= set(run.header.extra.sizes),
        device=timings.header.device,
        device_name=timings.header.device_description,
        verdict=verdict,
        curve=curve_of(verdict.name, verdict.rows, timings.header),
    )


def _comparison_report(folder: RunFolder) -> ComparisonReport:
    header = codec.convert(folder.read_header(), ComparisonHeader, folder.header_path)
    paths = folder.compared_path("old"), folder.compared_path("new")
    old, new = (read_saved_report(read_json(path), path) for path in paths)
    return ComparisonReport(folder.path, compare(old, new, header.tolerance))
