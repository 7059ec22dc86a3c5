"""What a run shows of its workload and its costs, apart from the settings that it ran with."""

from dataclasses import dataclass, replace

import numpy as np

from bench.analysis.metrics.stages import by_observer
from bench.analysis.metrics.stalls import is_first_call, is_stalled_forward
from bench.analysis.read.events import Batches, DeviceInfo, Events
from bench.store.curve import Curve

_THINK_SAMPLES, _SIZE_SAMPLES = 128, 31
PAUSE_US = 200  # after which a CPU runs the model more slowly, from colder caches
_LEAST_WARM_SHARE = 0.85  # a larger difference may be a change in the machine's speed
_REPLAY_US = 25.0  # what submitting a CUDA graph and its copies costs the host
_FREE_GRAPHS = Curve("graphs", [1], [_REPLAY_US], [_REPLAY_US])


@dataclass(frozen=True)
class Workload:
    """What one device costs, and what its observers ask of it."""

    curve: Curve
    think_us: list[list[float]]  # for each observer, times that are typical of it
    request_states: list[int]  # typical sizes
    batches: int  # in the window
    mean_requests: float  # in a batch
    warm_share: float = 1.0  # of the curve's cost, for a batch that follows another without a pause
    graphed: Curve | None = None  # for a model that ran on a GPU without graphs, if that is known

    def with_graphs(self) -> "Workload":
        """If the graphs' cost is unknown, this is the best that they could do."""
        return replace(self, curve=self.graphed or _FREE_GRAPHS)


class _TimedCurve(Curve):
    """Past the last size, it rises at least as steeply as over the last three quarters.

    Each cost comes from a few calls, so the line through the last two may be far too flat.
    """

    def cost_us(self, size: int) -> float:
        last, cost_us = self.sizes[-1], super().cost_us
        if size <= last:
            return cost_us(size)
        quarter = last // 4
        slope = (cost_us(last) - cost_us(quarter)) / (last - quarter)
        return max(cost_us(size), cost_us(last) + slope * (size - last))


def describe_workloads(events: Events, curves: list[Curve | None]) -> list[Workload]:
    """`curves` has an entry for each device, which is None unless it is simulated.

    Returns none if a device ran no batch in the window.
    """
    requests, workloads = events.requests, []
    agent_of = events.of_batch(events.batches.agent)
    rows_of = [rows[events.inside(requests.sent[rows])] for _, rows in by_observer(events)]
    rng, in_full = np.random.default_rng(0), events.thought_in_full
    for (agent, device), curve in zip(events.agents.items(), curves):
        batches = events.batches.take(events.batches.agent == agent)
        is_inside = events.inside(batches.closed)
        is_warm = is_inside & ~is_first_call(batches, device)
        is_usual = is_warm & ~is_stalled_forward(batches)
        own = [rows for rows in rows_of if len(rows) and agent_of[rows[0]] == agent]
        if not (is_usual.any() and own):
            return []
        whole = [rows[in_full[rows]] if in_full[rows].any() else rows for rows in own]
        thinks = [(requests.sent[rows] - requests.think_start[rows]) / 1e3 for rows in whole]
        sizes = _typical(requests.states[np.concatenate(own)], _SIZE_SAMPLES, rng)
        workload = Workload(
            curve=curve or _mean_curve(batches.take(is_warm), batches.take(is_usual), device),
            think_us=[_typical(think, _THINK_SAMPLES, rng) for think in thinks],
            request_states=[round(size) for size in sizes],
            batches=int(is_inside.sum()),
            mean_requests=float(batches.requests[is_inside].mean()),
            warm_share=_warm_share(batches.take(is_usual), device),
            graphed=_graphed_curve(device),
        )
        workloads.append(workload)
    return workloads


def _typical(values: np.ndarray, count: int, rng: np.random.Generator) -> list[float]:
    """Means of equal parts of the sorted values, shuffled, so rare pauses keep their weight."""
    parts = np.array_split(np.sort(values), min(count, len(values)))
    return list(rng.permutation([part.mean() for part in parts]).tolist())


def _warm_share(batches: Batches, device: DeviceInfo) -> float:
    """The batches' cost back to back, over what they took. 1 unless a CPU paused before most."""
    if device.name != "cpu" or not device.costs_ns or np.median(batches.waited) < PAUSE_US * 1e3:
        return 1.0
    sizes, costs_ns = zip(*device.costs_ns)
    alone_ns = np.interp(batches.states, sizes, costs_ns).sum()
    took_ns = max((batches.forward_end - batches.forward_start).sum(), 1)
    return float(np.clip(alone_ns / took_ns, _LEAST_WARM_SHARE, 1))


def _graphed_curve(device: DeviceInfo) -> Curve | None:
    if not device.graphed_ns or len(device.graphed_ns) < len(device.costs_ns):
        return None
    sizes, costs_ns = zip(*device.graphed_ns)
    costs_us = (np.maximum.accumulate(costs_ns) / 1e3).tolist()
    return _TimedCurve(device.name, list(sizes), costs_us, [_REPLAY_US] * len(sizes))


def _mean_curve(batches: Batches, usual: Batches, device: DeviceInfo) -> Curve:
    """Rates follow from mean costs. Rare slow calls add the same to a batch of any size."""
    curve = _usual_curve(usual, device)
    sizes, counts = np.unique(batches.states, return_counts=True)
    usual_us = sum(curve.cost_us(size) * count for size, count in zip(sizes.tolist(), counts))
    extra_us = ((batches.forward_end - batches.forward_start).sum() / 1e3 - usual_us) / len(batches)
    return replace(curve, forward_us=[cost + max(float(extra_us), 0) for cost in curve.forward_us])


def _usual_curve(batches: Batches, device: DeviceInfo) -> Curve:
    """The cost curve of the sizes that were timed alone, scaled to fit the batches that ran."""
    seen_us = (batches.forward_end - batches.forward_start) / 1e3
    if len(device.costs_ns) > 1:
        sizes = [size for size, _ in device.costs_ns]
        shape = np.maximum.accumulate([max(cost, 1) for _, cost in device.costs_ns])
        costs = shape * seen_us.sum() / np.interp(batches.states, sizes, shape).sum()
    else:
        # No size was timed alone. Where they hardly differ, assume that half of the cost is fixed.
        mean = float(batches.states.mean())
        slope = seen_us.mean() / mean / 2
        if batches.states.std() > 0.2 * mean:
            slope = np.clip(np.polyfit(batches.states, seen_us, 1)[0], 0, seen_us.mean() / mean)
        sizes = [1, max(int(batches.states.max()), 2)]
        costs = seen_us.mean() + slope * (np.array(sizes) - mean)
    costs = np.maximum(costs, 0.01)
    # On a GPU the agent is busy while it launches. On a CPU the model holds Python's lock for a
    # time that hardly grows with the batch, so the smallest size's cost is the most it can be.
    on_gpu = device.name.startswith("cuda")
    held_us = float((batches.submitted - batches.gathered).mean() / 1e3 if on_gpu else costs[0])
    return _TimedCurve(device.name, sizes, costs.tolist(), [held_us] * len(sizes))
