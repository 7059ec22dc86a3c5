"""What another setting would do to a point's rate and p95, estimated from the run itself."""

from dataclasses import dataclass

from bench.analysis.findings.replay import Overheads, replay
from bench.analysis.metrics.workload import Workload
from bench.analysis.result import Changes, Metrics
from bench.plan.changes import apply
from bench.plan.settings import Point

# Roughly what a request costs over each transport, relative to RPC. These follow the rates in
# docs/performance.md. They only rank settings, and no text quotes them.
_TRANSPORT_COST = {"rpc": 1.0, "tcp": 0.14, "shm": 0.09}
# The agent's own work for a request, likewise. This differs less between RPC and the others.
_HOST_COST = {"rpc": 1.0, "tcp": 0.37, "shm": 0.15}
_BATCH_OVERHEAD = 2  # the agent's fixed work for a batch, as a multiple of its work for a request
USABLE_SHARE = 0.9  # of the cores; beyond that, processes wait for them too often
_SIMULATED_SPIN_US = 200  # the end of its wait, for which a simulated device uses a core
_THREAD_US = 100  # what handing a batch to the CPU's model thread and back costs
_STREAMS_US = 60  # what a GPU's copies on streams of their own, and polling for their end, cost
_MOST_AGENTS = 4  # that are replayed; any others are taken to be like them


@dataclass(frozen=True)
class Gain:
    """The new rate over the old, and the old p95 over the new. Above 1 is better."""

    rate: float
    p95: float


@dataclass(frozen=True)
class Forecast:
    """What a replay predicts, without the jitter of a real machine."""

    requests_per_s: float
    p95_us: float
    requests_per_batch: float
    busy_share: float  # of the first agent's time


class Forecaster:
    """Predicts other settings from one measured point, which must have a server."""

    def __init__(self, metrics: Metrics, point: Point, workloads: list[Workload]) -> None:
        self._metrics, self._point, self._workloads = metrics, point, workloads
        self._forecasts: dict[Point, Forecast] = {}

    def gain(self, changes: Changes) -> Gain:
        changed = apply(self._point, changes)
        old, new = self.forecast(self._point), self.forecast(changed)
        # What the replay leaves unexplained of the measured p95 is jitter. Batching keeps it.
        measured = self._metrics.observer_latency
        jitter = max(measured.p95 * 1e6 - old.p95_us, 0) if measured else 0
        new_jitter = jitter * self._transport_factor(changed)
        rate = new.requests_per_s / old.requests_per_s
        p95 = (old.p95_us + jitter) / (new.p95_us + new_jitter)
        if not self._point.rate:
            # A replay may idle where the run did not, as when transit overlaps with the agent's
            # work. The run has that part of a gain already, in its rate and so in its p95.
            # It is taken off a gain, but never turns one into a loss.
            faster = (self._metrics.requests_per_s or 0) / old.requests_per_s
            had = max(min(faster, new.busy_share / old.busy_share), 1)
            rate, p95 = (max(each / had, min(each, 1)) for each in (rate, p95))
        return Gain(rate, p95)

    def forecast(self, point: Point) -> Forecast:
        if point not in self._forecasts:
            workloads = self._workloads[:_MOST_AGENTS]
            if point.cuda_graphs and not self._point.cuda_graphs:
                workloads = [workload.with_graphs() for workload in workloads]
            played = [
                replay(workload, point, agent, self.overheads(agent, point))
                for agent, workload in enumerate(workloads)
            ]
            scale = len(self._workloads) / len(workloads)
            rate = scale * sum(each.requests_per_s for each in played)
            cores = self._observer_cpu_s(point) * rate + scale * sum(
                self._agent_cores(agent, each.forward_share, each.batches_per_s, each.host_share)
                for agent, each in enumerate(played)
            )
            slowing = max(cores / self._free_cores(), 1)
            self._forecasts[point] = Forecast(
                requests_per_s=self._beside_learner(point, rate / slowing),
                p95_us=max(each.p95_us for each in played) * slowing,
                requests_per_batch=played[0].requests_per_s / played[0].batches_per_s,
                busy_share=max(played[0].forward_share + played[0].host_share, 1e-9),
            )
        return self._forecasts[point]

    def _beside_learner(self, point: Point, requests_per_s: float) -> float:
        """What is left of the observers' rate, if a learner must train on all that they play."""
        metrics = self._metrics
        if not (metrics.learner and metrics.requests_per_s and metrics.states_per_s):
            return requests_per_s
        most = metrics.learner.most_per_s * metrics.requests_per_s / metrics.states_per_s
        if point.takes_turns:
            return 1 / (1 / requests_per_s + 1 / most)
        return min(requests_per_s, most)

    def _transport_factor(self, point: Point, costs: dict[str, float] = _TRANSPORT_COST) -> float:
        new, old = (costs[each.transport[:3]] for each in (point, self._point))
        return new / old

    def _host_share(self, agent: int) -> float:
        """The share of the agent's time that its own work takes, without its stalls."""
        own = (self._metrics.per_agent or [])[agent]
        stalls = [s for s in self._metrics.stalls if s.process == own.name and s.stage != "forward"]
        share = (own.agent_time.host or 0) + (own.host_beside_forward or 0)
        return max(share - sum(each.share for each in stalls), share / 10)

    def overheads(self, agent: int, point: Point) -> Overheads:
        metrics, workload = self._metrics, self._workloads[agent]
        factor = self._transport_factor(point)
        host_us = self._host_share(agent) * metrics.window_s * 1e6 / workload.batches
        each_us = host_us / (workload.mean_requests + _BATCH_OVERHEAD)
        batch_us = each_us * _BATCH_OVERHEAD
        stages = metrics.stages_s.known()
        there, back = (max(stages[name].p50, 0) * 1e6 for name in ("to_agent", "to_observer"))
        host_factor = self._transport_factor(point, _HOST_COST)
        batch_us, each_us = batch_us * host_factor, each_us * host_factor
        if point.overlap and not self._point.overlap and self._device(agent) != "sim":
            batch_us += _THREAD_US if self._device(agent) == "cpu" else _STREAMS_US
        return Overheads(there * factor, back * factor, batch_us, each_us)

    def _device(self, agent: int) -> str:
        return (self._metrics.per_agent or [])[agent].device

    def _agent_cores(self, agent: int, forward: float, batches_per_s: float, host: float) -> float:
        if self._device(agent) == "sim":
            return host + min(forward, batches_per_s * _SIMULATED_SPIN_US / 1e6)
        return host + forward * (self._point.threads if self._device(agent) == "cpu" else 1)

    def _observer_cpu_s(self, point: Point) -> float:
        """An observer's CPU time for one request: its transport, and thinking that uses a core."""
        metrics = self._metrics
        if not (metrics.cpu and metrics.requests_per_s and metrics.think_s):
            return 0
        cores = sum(metrics.cpu.processes.get(name) or 0 for name in self._point.observer_names)
        whole_s = cores / metrics.requests_per_s
        only_sleeps = point.think != "spin" and not (point.worker or point.env)
        host_s = sum(map(self._host_share, range(len(self._workloads)))) / metrics.requests_per_s
        # Thinking may not use the CPU, so the transport is taken to cost at least the agent's part.
        transport_s = whole_s if only_sleeps else max(whole_s - metrics.think_s.mean, host_s)
        transport_s = min(transport_s, whole_s)
        return whole_s - transport_s * (1 - self._transport_factor(point))

    def _free_cores(self) -> float:
        cpu = self._metrics.cpu
        if not cpu:
            return float("inf")
        # With several hosts, each is taken to be like the fullest.
        free = max(USABLE_SHARE * cpu.cores - (cpu.others or 0), cpu.used, 0.1)
        if not self._point.takes_turns:
            free = max(free - (cpu.processes.get("learner") or 0), 0.1)
        return free * len(self._metrics.resolved.hosts)
