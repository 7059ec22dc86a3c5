"""A sweep's report.json read back into types, as `compare` needs it."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from bench.analysis.result import PointResult
from bench.errors import BadInput
from bench.host.machine import Machine
from bench.plan.saved import restore_options, restore_point, restore_swept
from bench.plan.settings import SETTINGS, Options
from bench.store import codec
from bench.store.codec import JsonObject
from bench.store.headers import Versions


@dataclass(frozen=True, kw_only=True)
class SavedReport:
    options: Options
    swept: tuple[str, ...]
    complete: bool
    machine: Machine
    versions: Versions
    stops_early: bool = False  # as `advise` does with a row that is settled
    results: list[PointResult]


class _Outline(Struct, frozen=True):
    swept: list[str]
    complete: bool
    machine: Machine
    versions: Versions
    benchmark_results: list[JsonObject]


def read_saved_report(content: JsonObject, path: Path) -> SavedReport:
    if content.get("command") not in ("run", "advise"):
        raise BadInput(f"{path} holds no results of `run` or `advise`")
    outline = codec.convert(content, _Outline, path)
    results = []
    for result in outline.benchmark_results:
        point = restore_point(_settings(content | result, sweeps=True), path)
        results.append(codec.convert(result | {"settings": point}, PointResult, path))
    return SavedReport(
        options=restore_options(_settings(content, sweeps=False), path),
        swept=restore_swept(outline.swept, path),
        complete=outline.complete,
        machine=outline.machine,
        versions=outline.versions,
        stops_early=content["command"] == "advise",
        results=results,
    )


def _settings(content: JsonObject, sweeps: bool) -> JsonObject:
    names = [name for name, setting in SETTINGS.items() if setting.sweeps == sweeps]
    return {name: content[name] for name in names if name in content}
