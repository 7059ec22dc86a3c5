"""A cost curve as the YAML file that users read and write."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from bench.errors import BadInput
from bench.plan import values, yaml_file
from bench.plan.settings import Point
from bench.store.curve import Curve, interpolate


def curve_to_yaml(curve: Curve) -> str:
    content: dict[str, object] = {"name": curve.name}
    model = {"state": curve.state, "reply": curve.reply, "parameters": curve.parameters}
    content |= {key: value for key, value in model.items() if value is not None}
    for key, costs in (("forward_us", curve.forward_us), ("host_us", curve.host_us)):
        if costs:
            content[key] = {size: round(cost, 2) for size, cost in zip(curve.sizes, costs)}
    return yaml.safe_dump(content, sort_keys=False)


def read_curve(name: str) -> Curve:
    path = yaml_file.locate(name, yaml_file.DEVICES)
    nodes = yaml_file.load_map(path)
    if not {"name", "forward_us"} <= nodes.keys():
        raise BadInput(f"{path} needs `name`, and `forward_us` from batch size to microseconds")
    title = yaml_file.text(nodes["name"], path).strip()
    sizes, costs = _read_costs("forward_us", nodes["forward_us"], path)
    if not title:
        raise BadInput(f"{path}: `name` may not be empty")
    host_us = None
    if "host_us" in nodes:
        host = _read_costs("host_us", nodes["host_us"], path)
        host_us = [interpolate(*host, size) for size in sizes]
    state, reply = (_read_layout(nodes.get(key), path) for key in ("state", "reply"))
    return Curve(title, sizes, costs, host_us, state, reply, _read_parameters(nodes, path))


def _read_layout(node: yaml.Node | None, path: Path) -> str | None:
    if node is None:
        return None
    text = yaml_file.text(node, path).strip()
    if "[" not in text:
        raise BadInput(f"{yaml_file.where(node, path)}expected a shape such as float32[4, 84, 84]")
    return text


def _read_parameters(nodes: dict[str, yaml.Node], path: Path) -> int | None:
    if "parameters" not in nodes:
        return None
    try:
        return values.whole(0, 2**53)(yaml_file.text(nodes["parameters"], path))
    except ValueError as error:
        raise BadInput(f"{yaml_file.where(nodes['parameters'], path)}parameters: {error}") from None


def _read_costs(name: str, node: yaml.Node, path: Path) -> tuple[list[int], list[float]]:
    costs: dict[int, float] = {}
    for key, value in yaml_file.entries(node, path).items():
        try:
            size = values.whole(1, 1 << 24)(key)
            if size in costs:
                raise ValueError("this batch size is repeated")
            costs[size] = values.number(0, 1e10)(yaml_file.text(value, path))
        except ValueError as error:
            raise BadInput(f"{yaml_file.where(value, path)}{name} {key}: {error}") from None
    if not costs:
        raise BadInput(f"{path}: `{name}` may not be empty")
    return sorted(costs), [costs[size] for size in sorted(costs)]


def read_curves(points: tuple[Point, ...], known: Iterable[str] = ()) -> dict[str, Curve]:
    """The curve of every simulated device in use, by its `sim:FILE`, but for those `known`."""
    used = {point.device_of(k) for point in points for k in range(point.agents)}
    return {
        name: read_curve(name[4:])
        for name in sorted(used.difference(known))
        if name.startswith("sim:")
    }
