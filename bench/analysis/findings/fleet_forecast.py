"""Which settings would keep robots moving, from a replay of one run's costs."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bench.analysis.findings.replay import Overheads, Replay
from bench.analysis.metrics.workload import Workload
from bench.plan import limits
from bench.plan.robot import Robot
from bench.plan.settings import Point

_CYCLES = 16
_PRECISION = 1.02  # of a number of robots
_ALL_PLAYED = 0.9


class _RobotReplay(Replay):
    def play_robots(self) -> tuple[float, float]:
        """The worst robot's share of starved ticks, and the p95 of the latency in seconds."""
        point, slots = self.point, range(self.table.slots.count)
        assert point.control_hz
        starts_ns = (round(self.random.random() * point.cycle_s * 1e9) for _ in slots)
        self._robots = [Robot(point.control_hz, point.chunk, point.refill, at) for at in starts_ns]
        self._first_ns, self._last_ns, self._starved = ([0] * len(slots) for _ in range(3))
        for slot in slots:
            self._ask(slot)
        latencies_us = sorted(self.serve(_CYCLES * len(slots))[1])
        worst = max(
            starved / max((last_ns - first_ns) / 1e9 * point.control_hz, 1)
            for first_ns, last_ns, starved in zip(self._first_ns, self._last_ns, self._starved)
        )
        return worst, latencies_us[len(latencies_us) * 95 // 100] / 1e6

    def send(self, slot: int, replied_at: float, part: float = 1) -> None:
        chunk = self._robots[slot].answered(round((replied_at + self.overheads.to_observer) * 1e3))
        if self._first_ns[slot]:
            self._starved[slot] += chunk.starved
        self._first_ns[slot] = self._first_ns[slot] or chunk.first_tick_ns
        self._last_ns[slot] = chunk.first_tick_ns
        self._ask(slot)

    def _ask(self, slot: int) -> None:
        due_ns = self._robots[slot].due_ns
        read_ns = self.table.read_ns[slot] = due_ns + round(self.overheads.to_agent * 1e3)
        self.table.sizes[slot] = self.point.states_per_request * self.bundle
        self.due[slot] = due_ns / 1e3
        heapq.heappush(self.coming, (read_ns, slot))


class FleetForecast:
    """For points that differ from the measured one in their robots and their batching."""

    def __init__(self, workload: Workload, overheads: Overheads, p95_s: float = math.inf) -> None:
        """`p95_s` is a budget for the latency, which a fleet must keep too."""
        self._workload, self._overheads, self._p95_s = workload, overheads, p95_s

    def batch_s(self, point: Point) -> float:
        """What a full batch takes, with the agent's own work."""
        states, own = point.batch_limit(), self._overheads
        host_us = own.host_per_batch + own.host_per_request * states / point.states_per_request
        forward_us = self._workload.curve.cost_us(states)
        return max(max(forward_us, host_us) if point.overlap else forward_us + host_us, 1) / 1e6

    def supply_per_s(self, point: Point) -> float:
        """The requests that the agents answer while a backlog fills their batches."""
        return (
            point.agents * (point.batch_limit() // point.states_per_request) / self.batch_s(point)
        )

    def keeps(self, point: Point, budget: float = 0) -> bool:
        """Whether no robot would starve for more than that share of its ticks."""
        if point.demand_per_s * (1 - budget) > self.supply_per_s(point):
            return False
        replay = _RobotReplay(self._workload, point, 0, self._overheads)
        if replay.share_played < _ALL_PLAYED:  # a batch may be ahead of a request's own
            return 2 * self.batch_s(point) <= min(point.reply_within_s, self._p95_s)
        worst, p95_s = replay.play_robots()
        return worst <= budget and p95_s <= self._p95_s

    def most_robots(self, point: Point, budget: float = 0, above: int = 0) -> int:
        """As `in_flight`. Returns 0 unless more than `above` would keep the budget."""
        low, high = above + 1, self.upper_bound(point, budget) + 1
        if low >= high or not self.keeps(replace(point, in_flight=low), budget):
            return 0
        while high > max(low + 1, low * _PRECISION):
            middle = (low + high) // 2
            is_kept = self.keeps(replace(point, in_flight=middle), budget)
            low, high = (middle, high) if is_kept else (low, middle)
        return low

    def upper_bound(self, point: Point, budget: float = 0) -> int:
        """The `in_flight` beyond which the device cannot supply the robots."""
        most = limits.SLOTS // point.observers
        supply = self.supply_per_s(replace(point, in_flight=most))
        return min(
            math.floor(supply / (1 - budget) / replace(point, in_flight=1).demand_per_s), most
        )

    def best_of(self, points: Iterable[Point], budget: float) -> Point | None:
        """The one of these that would carry the most robots, with that many."""
        best, most = None, 0
        for point in sorted(points, key=lambda each: -self.upper_bound(each, budget)):
            if count := self.most_robots(point, budget, above=most):
                best, most = replace(point, in_flight=count), count
        return best

    def batch_limits(self, point: Point) -> Iterator[int]:
        """The sizes whose cost is known, and powers of two as far as that is likely to hold."""
        known, unit = self._workload.curve.sizes, point.states_per_request
        sizes = {*known, *(unit << n for n in range(17) if unit << n <= 8 * known[-1])}
        return iter(sorted({max(size // unit, 1) * unit for size in sizes}))
