"""Pair the points of two reports, and say what else differs between the runs."""

import os
from collections import defaultdict
from typing import Any

from bench.analysis.metrics.summary import Result
from bench.analysis.report import simulated_devices
from bench.errors import BadInput
from bench.plan.settings import SETTINGS
from bench.plan.values import split_devices, to_text

Content = dict[str, Any]
Key = tuple[tuple[str, Any], ...]
_SWEEPABLE = [name for name, setting in SETTINGS.items() if setting.sweeps]
_RESOLVED = ("transport", "device", "device_name", "state", "reply", "max_batch")


def label(content: Content, result: Result) -> str:
    swept = " ".join(f"{name}={to_text(result[name])}" for name in content["swept"])
    return swept or f"point {result['point']}"


def match(old: Content, new: Content) -> tuple[list[tuple[Result, Result]], list[str]]:
    """The pairs, in NEW's order, and the labels of points that have no partner."""
    before, after = _by_key(old), _by_key(new)
    pairs = [pair for key in after for pair in zip(before.get(key, []), after[key])]
    kinds = [bool(simulated_devices(each["benchmark_results"])) for each in (old, new)]
    if not pairs and before and after and kinds[0] != kinds[1]:
        side = "OLD" if kinds[0] else "NEW"
        raise BadInput(f"{side} ran on a simulated device and the other on a real one")
    if not pairs:
        raise BadInput(f"the two runs have no point in common{_nearest(before, after)}")
    alone = [
        f"{side} {label(content, result)}"
        for place, (side, content) in enumerate((("OLD", old), ("NEW", new)))
        for result in content["benchmark_results"]
        if not any(result is pair[place] for pair in pairs)
    ]
    return sorted(pairs, key=lambda pair: pair[1]["point"]), alone


def differences(old: Content, new: Content, pairs: list[tuple[Result, Result]]) -> list[str]:
    sides = [(old[part], new[part], sorted(new[part])) for part in ("versions", "machine")]
    sides.append((old, new, ["model_args", "clock_skew_s"]))
    sides += [(before["resolved"], after["resolved"], list(_RESOLVED)) for before, after in pairs]
    found = (
        f"{key}: {before.get(key)} -> {after.get(key)}"
        for before, after, keys in sides
        for key in keys
        if before.get(key) != after.get(key)
    )
    return list(dict.fromkeys(found))


def _by_key(content: Content) -> dict[Key, list[Result]]:
    found = defaultdict(list)
    # Points that differ only in their simulated device pair up in the order of its name.
    by_device = sorted(
        content["benchmark_results"], key=lambda r: os.path.basename((content | r)["device"])
    )
    for result in by_device:
        settings = content | result
        found[tuple((name, _general(name, settings[name])) for name in _SWEEPABLE)].append(result)
    return found


def _general(name: str, value: Any) -> Any:
    if name in ("model", "worker") and value:
        return os.path.basename(value)
    if name == "device":
        return "+".join("sim" if part.startswith("sim:") else part for part in split_devices(value))
    return value


def _nearest(before: dict[Key, list[Result]], after: dict[Key, list[Result]]) -> str:
    if not (before and after):
        return f": {'NEW' if before else 'OLD'} has no finished point"
    first = next(iter(after))
    gaps = [
        [f"{name} ({a} against {b})" for (name, a), (_, b) in zip(key, first) if a != b]
        for key in before
    ]
    return f"; the nearest differ in {', '.join(sorted(gaps, key=len)[0])}"
