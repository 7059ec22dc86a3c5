"""Play a run's own think times and costs through the engine's batcher, under other settings.

A replay knows nothing of cores, so it can compare settings but cannot predict a rate.
"""

import functools
import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from bench.analysis.metrics.workload import PAUSE_US, Workload
from bench.engine.batcher import Batch
from bench.engine.scheduler import Scheduler
from bench.plan.settings import Point
from bench.wire.slots import Slots, SlotTable

_MOST_SLOTS = 128  # past this, several of an observer's games are played as one bundle
_REQUESTS_AN_OBSERVER, _FEWEST_BATCHES, _MOST_REQUESTS = 200, 40, 6000


@dataclass(frozen=True)
class Overheads:
    """What a request costs besides the model, in microseconds."""

    to_agent: float
    to_observer: float
    host_per_batch: float
    host_per_request: float


@dataclass(frozen=True)
class Replayed:
    requests_per_s: float
    p95_us: float
    forward_share: float
    host_share: float
    batches_per_s: float


class _ReplayedBatch(NamedTuple):
    """One batch."""

    done_us: float
    requests: int
    forward_us: float
    host_us: float


class _OnDevice(NamedTuple):
    batch: Batch
    end_ns: int  # of its forward
    done_ns: int  # when its last reply leaves
    took_ns: int


class Replay:
    """Times are in microseconds, except for the batcher's, whose names end in `_ns`."""

    def __init__(self, workload: Workload, point: Point, agent: int, overheads: Overheads) -> None:
        self.point, self.overheads = point, overheads
        self.forward_us = functools.cache(workload.curve.cost_us)
        self.warm_share = workload.warm_share
        self.launch_us = functools.cache(workload.curve.host_cost_us)
        self.observers, limit = len(point.observers_of(agent)), point.batch_limit(agent)
        most_games = max(_MOST_SLOTS // self.observers, 1)
        # Requests are bundled only while a batch still holds many bundles.
        most_bundled = max(limit // point.states_per_request // 16, 1)
        self.bundle = min(-(-point.in_flight // most_games), most_bundled) if point.batch else 1
        self.games = min(max(point.in_flight // self.bundle, 1), _MOST_SLOTS * 4)
        # Where some emulated workers are left out, the others ask that much more often.
        self.share_played = self.games * self.bundle / point.in_flight
        self.thinks = [
            itertools.cycle(workload.think_us[index % len(workload.think_us)])
            for index in range(self.observers)
        ]
        for index, think in enumerate(self.thinks):  # added observers must not pause in step
            deque(itertools.islice(think, 37 * index), 0)
        self.sizes = itertools.cycle(workload.request_states)
        self.free_at = [0.0] * self.observers  # an observer thinks about one game at a time
        self.random, self.last_due = random.Random(0), [0.0] * self.observers

        sizes = [point.fewest_states, point.states_per_request, *workload.request_states]
        most, fewest = max(sizes) * self.bundle, min(sizes) * self.bundle
        self.table = SlotTable(Slots(self.observers, self.games, 1, 1, most, fewest))
        self.scheduler = Scheduler(point, is_open_loop=bool(point.rate))
        copies = min(point.model_copies, self.table.slots.count)
        self.add = self.scheduler.add_copies(copies, self.table, max(limit, most))
        self.due = [0.0] * self.table.slots.count  # when each slot's latency began
        self.coming: list[tuple[int, int]] = []  # a heap of each request's `read_ns` and slot

    def send(self, slot: int, replied_at: float, part: float = 1) -> None:
        """The slot's reply leaves the agent at `replied_at`, and its game sends the next request.

        Of an emulated worker's thinking, only that `part` is left.
        """
        point, observer = self.point, slot // self.games
        start = max(replied_at + self.overheads.to_observer, self.free_at[observer])
        backlog = 0.0
        if point.rate:
            due = self._next_due(observer, point.rate)
            backlog, start = max(start - due, 0), max(start, due)
        if point.is_emulated:
            sent = start + next(self.thinks[observer]) * part * self.share_played
        else:
            sent = self.free_at[observer] = start + next(self.thinks[observer]) * self.bundle
        read_ns = self.table.read_ns[slot] = round((sent + self.overheads.to_agent) * 1e3)
        self.table.sizes[slot], self.due[slot] = next(self.sizes) * self.bundle, sent - backlog
        heapq.heappush(self.coming, (read_ns, slot))

    def _next_due(self, observer: int, rate: float) -> float:
        gap = 1e6 * self.point.observers / rate
        if self.point.arrivals == "poisson":
            gap *= self.random.gammavariate(self.bundle, 1) / self.bundle
        elif not self.last_due[observer]:
            gap *= (observer + 1) / self.observers
        self.last_due[observer] += gap * self.bundle
        return self.last_due[observer]

    def close(self, now: float, running: _OnDevice | None, lead: float) -> tuple[float, Batch]:
        """The next batch and when it closes, if the agent is free from `now` on.

        The device needs the next batch `lead` before the `running` one ends.
        """
        scheduler, coming, now_ns = self.scheduler, self.coming, round(now * 1e3)
        if len(coming) == len(self.due) and self.point.max_wait_ms != "auto":
            now_ns = max(now_ns, coming[0][0])  # skip the time in which no request waits
        arrived: list[int] = []
        while True:
            if running and now_ns >= running.end_ns:
                self._release(running)
                running = None
            while coming and coming[0][0] <= now_ns:
                arrived.append(heapq.heappop(coming)[1])
            self.add(arrived)
            needed_ns = running.end_ns - round(lead * 1e3) if running else 0
            if batch := scheduler.close(now_ns, needed_ns):
                if running:  # answered before yet another batch can close
                    self._release(running)
                return now_ns / 1e3, batch
            now_ns, arrived = self._poll(now_ns, *scheduler.wait(now_ns, needed_ns))

    def _release(self, running: _OnDevice) -> None:
        slots, _, _, model = running.batch
        self.scheduler.batchers[model].release(slots, running.done_ns, running.took_ns)

    def _poll(self, now_ns: int, timeout_ns: int, enough: int) -> tuple[int, list[int]]:
        """Sleep until `enough` requests have arrived. Returns the time then, and their slots."""
        coming, until_ns, arrived = self.coming, now_ns + timeout_ns, list[int]()
        while coming and coming[0][0] <= until_ns:
            read_ns, slot = heapq.heappop(coming)
            arrived.append(slot)
            if len(arrived) == enough:
                return read_ns, arrived
        return until_ns, arrived

    def play(self) -> Replayed:
        for game, observer in itertools.product(range(self.games), range(self.observers)):
            # Emulated workers start evenly spread over their thinking, as a fleet's do.
            part = (game + (observer + 0.5) / self.observers) / self.games
            self.send(observer * self.games + game, 0, part)
        wanted = min(
            max(_REQUESTS_AN_OBSERVER * self.observers, 12 * len(self.due), 800), _MOST_REQUESTS
        )
        return self._summarise(*self.serve(wanted))

    def serve(self, wanted: int) -> tuple[list[_ReplayedBatch], list[float]]:
        """Answer at least that many requests. Returns their batches and their latencies."""
        overheads, overlap = self.overheads, self.point.overlap
        batches: list[_ReplayedBatch] = []
        latencies: list[float] = []
        agent_free = device_free = last_done = host = launch = 0.0
        on_device = None
        while len(latencies) < wanted or len(batches) < _FEWEST_BATCHES:
            lead = host / 2 + launch
            closed, batch = self.close(agent_free, on_device, lead)
            slots, states, _, _ = batch
            running = len(slots)
            host = overheads.host_per_batch + overheads.host_per_request * running * self.bundle
            forward, launch = self.forward_us(states), self.launch_us(states)
            # A CPU runs batches faster back to back. Overlap slows its model, so it gains nothing.
            if closed - last_done < PAUSE_US and not overlap:
                forward *= self.warm_share
            device_free = max(closed + host / 2, device_free) + forward
            for position, slot in enumerate(slots, 1):
                replied = device_free + host / 2 * position / running
                received = replied + overheads.to_observer
                if not self.point.rate:  # the observer may be thinking about another game
                    received = max(received, self.free_at[slot // self.games])
                latencies.append(received - self.due[slot])
                self.send(slot, replied)
            done = device_free + host / 2
            agent_free = max(closed + host + launch, last_done) if overlap else done
            times = device_free, done, done - max(closed, last_done)
            on_device, last_done = _OnDevice(batch, *(round(us * 1e3) for us in times)), done
            batches.append(_ReplayedBatch(done, running, forward, host))
        return batches, latencies

    def _summarise(self, batches: list[_ReplayedBatch], latencies: list[float]) -> Replayed:
        """Leaves out the first fifth, in which all games start together."""
        first, *kept = batches[len(batches) // 5 :]
        length = kept[-1].done_us - first.done_us
        requests = sum(batch.requests for batch in kept)
        return Replayed(
            requests_per_s=requests * self.bundle / length * 1e6,
            p95_us=sorted(latencies[-requests:])[requests * 95 // 100],
            forward_share=sum(batch.forward_us for batch in kept) / length,
            host_share=sum(batch.host_us for batch in kept) / length,
            batches_per_s=len(kept) / length * 1e6,
        )


def replay(workload: Workload, point: Point, agent: int, overheads: Overheads) -> Replayed:
    return Replay(workload, point, agent, overheads).play()
