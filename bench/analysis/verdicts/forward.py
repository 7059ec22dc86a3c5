"""Is batching worth anything for this model? From the timings that `forward` saved."""

from dataclasses import asdict
from typing import Any

from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import Report
from bench.analysis.units import duration, number
from bench.plan.curve import Curve
from bench.plan.settings import Point
from bench.store.folder import FORMAT, reading

LEVEL = 1.25  # the gain has levelled off where a state costs at most this many times the least


def analyse_forward(run: SavedRun) -> Report:
    point = run.plan.points[0]
    record = run.folder.load(0, 0)
    with reading(run.folder.raw_path(0, 0)):
        meta, timings = record.meta, record.tables["timings"].tolist()
        first_us = timings[0][2] / 1e3 / timings[0][0]
        rows = [
            {
                "batch_size": size,
                "calls": calls,
                "us_per_call": call_ns / 1e3,
                "us_per_state": call_ns / 1e3 / size,
                "speedup": first_us / (call_ns / 1e3 / size),
                "served_us": served_ns / 1e3,
                "served_us_per_state": served_ns / 1e3 / size,
            }
            for size, calls, call_ns, served_ns in timings
        ]
        how = point.precision + (", CUDA graphs" if point.cuda_graphs else "")
        model = point.model.rpartition("/")[2]
        name = f"{meta['device_description']}, {model} on {meta['state']}, {how}"
        resolved = {"device": meta["device"], "device_name": meta["device_description"]}
        ends = {"out_of_memory_at": meta["out_of_memory"], "too_slow_at": meta.get("too_slow")}
    content: dict[str, Any] = asdict(point) | {
        "format": FORMAT,
        "command": "forward",
        "run_dir": str(run.folder.path),
        "complete": any(ends.values()) or len(rows) == len(run.extra.get("sizes", [])),
        **run.about,
        "resolved": resolved,
        "forward": {"name": name, "rows": rows, **ends},
    }
    content["forward"] |= judge(curve_of(content), point)
    return Report(content)


def curve_of(content: dict[str, Any]) -> Curve:
    rows = content["forward"]["rows"]
    sizes, costs = ([row[key] for row in rows] for key in ("batch_size", "served_us"))
    return Curve(content["forward"]["name"], sizes, costs)


def judge(curve: Curve, point: Point) -> dict[str, Any]:
    each = {size: cost / size for size, cost in zip(curve.sizes, curve.forward_us)}
    level = next(size for size, cost in each.items() if cost <= LEVEL * min(each.values()))
    first, supply = curve.sizes[0], point.supply()
    gain = (
        f"a served state costs {duration(each[level] / 1e6)}, "
        f"{number(each[first] / each[level])} times less than at batch {first:,}"
    )
    if len(each) == 1:
        verdict = f"Only batch {first:,} was timed, which cannot show whether batching gains."
    elif level == first:
        verdict = (
            f"Batching gains little or nothing here: at batch {first:,}, a state already costs at "
            f"most {LEVEL} times the least."
        )
    elif level == curve.sizes[-1]:
        verdict = f"The gain still grows at the largest size, {level:,}, where {gain}."
    else:
        verdict = f"The gain levels off at batch {level:,}, where {gain}."
    observers = len(point.observers_of(0))
    verdict += f" {observers} observer(s) can have {supply:,} state(s) in flight, which "
    if supply >= level:
        verdict += f"reaches batch {level:,}."
    else:
        cost = curve.cost_us(supply) / supply
        needed = -(-level // (observers * point.states_per_request))
        verdict += (
            f"does not reach it: at that size a state costs about {duration(cost / 1e6)}. To reach "
            f"it, each needs {needed:,} requests in flight (--in_flight), or larger requests."
        )
    return {
        "levels_off_at": level,
        "still_growing": len(each) > 1 and level == curve.sizes[-1],
        "supply": supply,
        "supply_reaches_it": supply >= level,
        "text": verdict,
    }
