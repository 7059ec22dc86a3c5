"""From a run folder to its report: one result for each point that was measured."""

from dataclasses import asdict
from typing import Any

from bench.analysis.findings import catalogue
from bench.analysis.metrics import repeats
from bench.analysis.metrics.profile import summarise_profile
from bench.analysis.metrics.summary import Result, summarise
from bench.analysis.read.events import Events
from bench.analysis.read.group import merge
from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import Report, View
from bench.plan.settings import DEFAULT_PORT, Options
from bench.store.folder import FORMAT, PROFILE_PASS, reading

# With the default --trace_requests, a long sweep shares this many, so that its trace still opens.
_TRACE_BUDGET = 200_000


def analyse(run: SavedRun) -> Report:
    plan, options = run.plan, run.plan.options
    shown = options.trace_requests
    if shown == Options.trace_requests:
        shown = min(shown, _TRACE_BUDGET // len(plan.points))
    settings = [asdict(point) for point in plan.points]
    fixed = {k: v for k, v in settings[0].items() if all(row[k] == v for row in settings)}
    fixed = {name: value for name, value in fixed.items() if name not in plan.swept}
    results, views, profiles = [], [], []
    for index, point in enumerate(plan.points):
        title = f"point {index + 1}" + (f": {plan.label(index)}" if plan.swept else "")
        each = []
        for repeat in range(options.repeats):
            if run.folder.has(index, repeat):
                with reading(run.folder.raw_path(index, repeat)):
                    group, launch = _load(run, index, repeat)
                    each.append(summarise(group, point.rate))
                    if len(each) == 1:
                        views.append(View.of(title, group, shown))
                del group
        if not each:
            continue
        result: Result = repeats.combine(each) | {"profile": None}
        if run.folder.has(index, PROFILE_PASS):
            with reading(run.folder.raw_path(index, PROFILE_PASS)):
                group, _ = _load(run, index, PROFILE_PASS)
                result["profile"] = summarise_profile(group) if group.measured.any() else None
                profiles.append(View.of(f"{title} (profile pass)", group, shown))
        _add_settings(result, run, index, views[-1])
        result["resolved"] |= launch
        result["findings"] = catalogue.find(result, point)
        own = {name: value for name, value in settings[index].items() if name not in fixed}
        results.append({"point": index + 1, **own, **result})

    content: dict[str, Any] = fixed | asdict(options)
    content |= {"master_port": options.master_port or DEFAULT_PORT, "run_dir": str(run.folder.path)}
    if len(plan.swept) == 1:
        content["x_axis_name"] = plan.swept[0]
    content |= {
        "format": FORMAT,
        "command": run.command,
        "swept": list(plan.swept),
        "complete": _is_complete(run),
        "planned_points": len(plan.points),
        **run.about,
        "benchmark_results": results,
    }
    return Report(content, views, profiles)


def _is_complete(run: SavedRun) -> bool:
    plan = run.plan
    missing = run.folder.missing(len(plan.points), plan.options.repeats, plan.options.profile)
    return all(run.is_optional(index) and not run.folder.has(index, 0) for index, _ in missing)


def _load(run: SavedRun, index: int, repeat: int) -> tuple[Events, dict[str, Any]]:
    record = run.folder.load(index, repeat)
    host, port = record.meta["store"]
    launch = {"spare_ranks": record.meta["spare_ranks"], "master_addr": host, "master_port": port}
    return merge(record, run.plan.points[index]), launch


def _add_settings(result: Result, run: SavedRun, index: int, view: View) -> None:
    point = run.plan.points[index]
    result["resolved"]["max_batch"] = point.batch_limit()
    if not point.cuda_graphs or "cuda" not in result["resolved"]["device"]:
        result["padding_share"] = None
    largest = max(view.batch_sizes[0].tolist(), default=0)
    for name in dict.fromkeys(point.device_of(k) for k in range(point.agents)):
        if (curve := run.curves.get(name)) and largest > curve.sizes[-1]:
            result["notes"].append(
                f"Batches of up to {largest:,} ran, but the curve of {curve.name} ends at "
                f"{curve.sizes[-1]:,}; their cost is extrapolated."
            )
