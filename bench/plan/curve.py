"""A cost curve as the YAML file that users read and write."""

from collections.abc import Iterable

import yaml

from bench.errors import BadInput
from bench.plan import shipped, values, yaml_file
from bench.plan.settings import Point
from bench.store.curve import Curve


def curve_to_yaml(curve: Curve) -> str:
    costs = {size: round(cost, 2) for size, cost in zip(curve.sizes, curve.forward_us)}
    return yaml.safe_dump({"name": curve.name, "forward_us": costs}, sort_keys=False)


def read_curve(name: str) -> Curve:
    path = shipped.locate(name, shipped.DEVICES)
    nodes = yaml_file.load_map(path)
    if not {"name", "forward_us"} <= nodes.keys():
        raise BadInput(f"{path} needs `name`, and `forward_us` from batch size to microseconds")
    costs: dict[int, float] = {}
    for key, node in yaml_file.entries(nodes["forward_us"], path).items():
        try:
            size = values.whole(1, 1 << 24)(key)
            if size in costs:
                raise ValueError("this batch size is repeated")
            costs[size] = values.number(0, 1e10)(yaml_file.text(node, path))
        except ValueError as error:
            raise BadInput(f"{yaml_file.where(node, path)}forward_us {key}: {error}") from None
    title = yaml_file.text(nodes["name"], path).strip()
    if not costs or not title:
        raise BadInput(f"{path}: `name` and `forward_us` may not be empty")
    return Curve(title, sorted(costs), [costs[size] for size in sorted(costs)])


def read_curves(points: tuple[Point, ...], known: Iterable[str] = ()) -> dict[str, Curve]:
    """The curve of every simulated device in use, by its `sim:FILE`, but for those `known`."""
    used = {point.device_of(k) for point in points for k in range(point.agents)}
    return {
        name: read_curve(name[4:])
        for name in sorted(used.difference(known))
        if name.startswith("sim:")
    }
