"""Play a run's own think times and costs through the batching rules, under other settings.

It knows nothing of cores, so it serves to compare settings, and is no forecast of a rate.
"""

import heapq
import itertools
import random
from collections import deque
from dataclasses import dataclass

from bench.analysis.metrics.workload import Team
from bench.plan.settings import Point

_MOST_SLOTS = 128  # past this, several of an observer's games are played as one
_REQUESTS_AN_OBSERVER, _FEWEST_BATCHES, _MOST_REQUESTS = 200, 40, 6000
# When it arrives, its observer, its states, and when it was due.
_Request = tuple[float, int, int, float]


@dataclass(frozen=True)
class Overheads:
    """In microseconds."""

    there: float
    back: float
    host_a_batch: float
    host_a_request: float


@dataclass(frozen=True)
class Replayed:
    requests_per_s: float
    p95_us: float
    forward_share: float
    host_share: float
    batches_per_s: float


class _Replay:
    def __init__(self, team: Team, point: Point, agent: int, overheads: Overheads) -> None:
        self.team, self.point, self.overheads = team, point, overheads
        self.observers = len(point.observers_of(agent))
        self.limit = point.batch_limit(agent)
        most_games = max(_MOST_SLOTS // self.observers, 1)
        # Requests are bundled only while a batch still holds many bundles.
        most_bundled = max(self.limit // point.states_per_request // 16, 1)
        self.bundle = min(-(-point.in_flight // most_games), most_bundled) if point.batch else 1
        self.games = min(max(point.in_flight // self.bundle, 1), _MOST_SLOTS * 4)
        self.slots = self.observers * self.games
        # Where some emulated workers are left out, the others ask that much more often.
        self.share_played = self.games * self.bundle / point.in_flight
        self.thinks = [
            itertools.cycle(team.think_us[index % len(team.think_us)])
            for index in range(self.observers)
        ]
        for index, think in enumerate(self.thinks):  # added observers must not pause in step
            deque(itertools.islice(think, 37 * index), 0)
        self.sizes = itertools.cycle(team.request_states)
        self.free_at = [0.0] * self.observers  # an observer thinks about one game at a time
        self.coming: list[_Request] = []  # a heap
        self.random, self.due_at = random.Random(0), [0.0] * self.observers

    def send(self, observer: int, replied_at: float, part: float = 1) -> None:
        """The game whose reply leaves the agent then sends its next request.

        An emulated worker starts with only a `part` of its thinking before it.
        """
        point = self.point
        start = max(replied_at + self.overheads.back, self.free_at[observer])
        waited = 0.0
        if point.rate:
            gap = 1e6 * point.observers / point.rate
            if point.arrivals == "poisson":
                gap *= self.random.gammavariate(self.bundle, 1) / self.bundle
            elif not self.due_at[observer]:
                gap *= (observer + 1) / self.observers
            self.due_at[observer] += gap * self.bundle
            waited, start = max(start - self.due_at[observer], 0), max(start, self.due_at[observer])
        if point.is_emulated:
            sent = start + next(self.thinks[observer]) * part * self.share_played
        else:
            sent = self.free_at[observer] = start + next(self.thinks[observer]) * self.bundle
        request = (
            sent + self.overheads.there,
            observer,
            next(self.sizes) * self.bundle,
            sent - waited,
        )
        heapq.heappush(self.coming, request)

    def close(
        self, now: float, running: int, running_until: float, lead: float
    ) -> tuple[float, list[_Request]]:
        """When the next batch closes, if the agent is free from `now` on, and its requests."""
        coming, point = self.coming, self.point
        batch = [heapq.heappop(coming)]
        now, states = max(now, batch[0][0]), batch[0][2]
        deadline = max(batch[0][0] + point.max_wait_ms * 1e3, now, running_until - lead)
        while point.batch and coming and states + point.fewest_states * self.bundle <= self.limit:
            if len(batch) == self.slots - running and now < running_until:
                break  # all are in that are not on the device
            if coming[0][0] > deadline:
                return deadline, batch
            now = max(now, coming[0][0])
            if states + coming[0][2] > self.limit:
                break
            batch.append(heapq.heappop(coming))
            states += batch[-1][2]
        return now, batch

    def play(self) -> Replayed:
        curve, overheads, overlap = self.team.curve, self.overheads, self.point.overlap
        for _, observer in itertools.product(range(self.games), range(self.observers)):
            self.send(observer, 0, self.random.random() if self.point.is_emulated else 1)
        wanted = min(
            max(_REQUESTS_AN_OBSERVER * self.observers, 12 * self.slots, 800), _MOST_REQUESTS
        )
        # For each batch: when it ended, its requests, and its time in the model and in the agent.
        batches: list[tuple[float, int, float, float]] = []
        latencies: list[float] = []
        agent_free = device_free = last_done = host = launch = 0.0
        running = 0
        while len(latencies) < wanted or len(batches) < _FEWEST_BATCHES:
            lead = host / 2 + launch
            closed, batch = self.close(agent_free, running, device_free if overlap else 0, lead)
            states = sum([request[2] for request in batch])
            host = overheads.host_a_batch + overheads.host_a_request * len(batch) * self.bundle
            cost, launch = curve.cost_us(states), curve.host_cost_us(states)
            device_free = max(closed + host / 2, device_free) + cost
            done = device_free + host / 2
            for place, (_, observer, _, due) in enumerate(batch, 1):
                replied = device_free + host / 2 * place / len(batch)
                received = replied + overheads.back
                if not self.point.rate:  # the observer may be thinking about another game
                    received = max(received, self.free_at[observer])
                latencies.append(received - due)
                self.send(observer, replied)
            agent_free = max(closed + host + launch, last_done) if overlap else done
            last_done, running = done, len(batch) if overlap else 0
            batches.append((done, len(batch), cost, host))
        return self._summarise(batches, latencies)

    def _summarise(
        self, batches: list[tuple[float, int, float, float]], latencies: list[float]
    ) -> Replayed:
        """Leaves out the first fifth, in which all games start together."""
        first = len(batches) // 5
        length = batches[-1][0] - batches[first][0]
        _, requests, forward, host = map(sum, zip(*batches[first + 1 :]))
        kept = sorted(latencies[-int(requests) :])
        return Replayed(
            requests_per_s=requests * self.bundle / length * 1e6,
            p95_us=kept[len(kept) * 95 // 100],
            forward_share=forward / length,
            host_share=host / length,
            batches_per_s=(len(batches) - first - 1) / length * 1e6,
        )


def replay(team: Team, point: Point, agent: int, overheads: Overheads) -> Replayed:
    return _Replay(team, point, agent, overheads).play()
