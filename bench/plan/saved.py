"""Settings as they are saved in JSON. One that an older release lacked takes its default."""

from pathlib import Path

from bench.errors import BadInput, Damaged
from bench.plan.search_space import SERVER_SETTINGS, Space
from bench.plan.settings import SETTINGS, Options, Point
from bench.plan.sweep import Plan
from bench.plan.values import split_devices, to_text
from bench.store.codec import JsonObject
from bench.store.headers import Tuning


def restore_plan(
    points: list[JsonObject], swept: list[str], options: JsonObject, path: Path
) -> Plan:
    if not points:
        raise Damaged(path, "it names no points")
    restored = tuple(restore_point(point, path) for point in points)
    return Plan(restored, restore_swept(swept, path), restore_options(options, path))


def restore_space(tuning: Tuning, first: JsonObject, options: Options, path: Path) -> Space:
    given = tuple(restore_point(first | differences, path) for differences in tuning.given)
    if not given or not set(tuning.free) <= {*SERVER_SETTINGS, "refill"}:
        raise Damaged(path, "it does not say which settings may be searched")
    direct = tuning.direct if tuning.direct in ("shm", "tcp") else None
    return Space(given, restore_swept(list(tuning.listed), path), tuning.free, options, direct)


def restore_swept(names: list[str], path: Path) -> tuple[str, ...]:
    for name in names:
        _check_name(name, path, sweeps=True)
    return tuple(names)


def restore_point(saved: JsonObject, path: Path) -> Point:
    point = Point(**_parse(saved, path, sweeps=True))
    if point.world_size != 1 + point.agents + point.observers:
        raise Damaged(path, "a point's world_size is not 1 + agents + observers")
    if point.served and point.observers < point.agents:
        raise Damaged(path, "a point has more agents than observers")
    if point.served and len(split_devices(point.device)) not in (1, point.agents):
        raise Damaged(path, "a point's devices are not one for each agent")
    return point


def restore_options(saved: JsonObject, path: Path) -> Options:
    return Options(**_parse(saved, path, sweeps=False))


def _parse(saved: JsonObject, path: Path, sweeps: bool) -> JsonObject:
    """Validate each saved value with its setting's parser."""
    for name in saved:
        _check_name(name, path, sweeps)
    try:
        return {
            name: SETTINGS[name].read(to_text(value))
            for name, value in saved.items()
            if value is not None
        }
    except BadInput as error:
        raise Damaged(path, error) from None


def _check_name(name: str, path: Path, sweeps: bool) -> None:
    if name not in SETTINGS:
        raise BadInput(
            f"{path} has the unknown setting {name[:100]!r}; if a later release wrote it, "
            "upgrade actorbench"
        )
    if SETTINGS[name].sweeps != sweeps:
        raise Damaged(path, f"it has the setting {name} in the wrong place")
