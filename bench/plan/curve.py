"""A device's cost for each batch size: what `forward` saves and `--device sim:FILE` replays."""

import bisect
from dataclasses import dataclass

import yaml

from bench.errors import BadInput
from bench.plan import shipped, values, yaml_file
from bench.plan.settings import Point


@dataclass(frozen=True)
class Curve:
    name: str
    sizes: list[int]
    forward_us: list[float]

    def cost_us(self, size: int) -> float:
        """Linear between the sizes, flat below the first, and never falling past the last."""
        if size <= self.sizes[0] or len(self.sizes) == 1:
            return self.forward_us[0]
        high = min(bisect.bisect_left(self.sizes, size), len(self.sizes) - 1)
        rise = self.forward_us[high] - self.forward_us[high - 1]
        slope = rise / (self.sizes[high] - self.sizes[high - 1])
        if size > self.sizes[-1]:
            slope = max(slope, 0)
        return self.forward_us[high] + slope * (size - self.sizes[high])

    def to_yaml(self) -> str:
        costs = {size: round(cost, 2) for size, cost in zip(self.sizes, self.forward_us)}
        return yaml.safe_dump({"name": self.name, "forward_us": costs}, sort_keys=False)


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


def read_curves(points: tuple[Point, ...]) -> dict[str, Curve]:
    """The curve of every simulated device in use, by its `sim:FILE`."""
    used = {point.device_of(k) for point in points for k in range(point.agents)}
    return {name: read_curve(name[4:]) for name in sorted(used) if name.startswith("sim:")}
