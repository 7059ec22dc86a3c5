"""Pair the points of two reports, and say what else differs between the runs."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from msgspec import structs

from bench.analysis.read.saved_run import SavedReport
from bench.analysis.result import PointResult, simulated_devices
from bench.errors import BadInput
from bench.plan.settings import SETTINGS
from bench.plan.sweep import describe
from bench.plan.values import split_devices

Pair = tuple[PointResult, PointResult]  # OLD's and NEW's
Key = tuple[tuple[str, Any], ...]  # the settings that two points must share
_SWEEPABLE = [name for name, setting in SETTINGS.items() if setting.sweeps]
_RESOLVED = ("transport", "device", "device_name", "state", "reply", "max_batch", "tf32")


def label(report: SavedReport, result: PointResult) -> str:
    return describe(result.settings, report.swept) or f"point {result.point}"


def match(old: SavedReport, new: SavedReport) -> tuple[list[Pair], list[str], int]:
    """The pairs in NEW's order, the labels of the other points, and how many of OLD's NEW lacks."""
    before, after = _by_key(old), _by_key(new)
    pairs = [pair for key in after for pair in zip(before.get(key, []), after[key])]
    is_old_simulated = bool(simulated_devices(old.results))
    if not pairs and before and after and is_old_simulated != bool(simulated_devices(new.results)):
        side = "OLD" if is_old_simulated else "NEW"
        raise BadInput(f"{side} ran on a simulated device and the other on a real one")
    if not pairs:
        raise BadInput(f"the two runs have no point in common{_nearest(before, after)}")
    lacking = len(old.results) - len(pairs)
    repeated = [pair for pair in pairs if not (_was_cut(old, pair[0]) or _was_cut(new, pair[1]))]
    pairs = repeated or pairs
    alone = [
        f"{side} {label(report, result)}"
        for index, (side, report) in enumerate((("OLD", old), ("NEW", new)))
        for result in report.results
        if not any(result is pair[index] for pair in pairs)
    ]
    return sorted(pairs, key=lambda pair: pair[1].point), alone, lacking


def _was_cut(report: SavedReport, result: PointResult) -> bool:
    """Whether `advise` stopped this row before it had enough repeats for a comparison."""
    return (
        report.stops_early and report.complete and result.repeats < min(report.options.repeats, 3)
    )


def differences(old: SavedReport, new: SavedReport, pairs: list[Pair]) -> list[str]:
    compared: list[tuple[object, object, list[str]]] = [
        (old.versions, new.versions, sorted(structs.asdict(new.versions))),
        (old.machine, new.machine, sorted(structs.asdict(new.machine))),
        (old.options, new.options, ["model_args", "clock_skew_s"]),
    ]
    for before, after in pairs:
        if before.target and after.target:
            compared.append((before.settings, after.settings, ["target"]))
            compared.append((before.target, after.target, ["encoding"]))
    compared += [(before.resolved, after.resolved, list(_RESOLVED)) for before, after in pairs]
    found = (
        f"{name}: {getattr(before, name)} -> {getattr(after, name)}"
        for before, after, names in compared
        for name in names
        if getattr(before, name) != getattr(after, name)
    )
    return list(dict.fromkeys(found))


def _by_key(report: SavedReport) -> dict[Key, list[PointResult]]:
    found = defaultdict(list)

    def name_of(result: PointResult) -> str:
        """Points that differ only in their target or simulated device pair up in this order."""
        return result.settings.target or os.path.basename(result.settings.device)

    for result in sorted(report.results, key=name_of):
        settings = result.values_of(_SWEEPABLE)
        found[tuple((name, _general(name, value)) for name, value in settings.items())].append(
            result
        )
    return found


def _general(name: str, value: Any) -> Any:
    if name in ("model", "worker", "env", "example", "think_from") and value:
        return Path(value).name
    if name == "target":  # another address may be the same server, upgraded or started again
        return "a target" if value else None
    if name == "device" and value:
        return "+".join("sim" if part.startswith("sim:") else part for part in split_devices(value))
    return value


def _nearest(before: dict[Key, list[PointResult]], after: dict[Key, list[PointResult]]) -> str:
    if not (before and after):
        return f": {'NEW' if before else 'OLD'} has no finished point"
    first = next(iter(after))
    gaps = [
        [f"{name} ({a} against {b})" for (name, a), (_, b) in zip(key, first) if a != b]
        for key in before
    ]
    return f"; the nearest differ in {', '.join(sorted(gaps, key=len)[0])}"
