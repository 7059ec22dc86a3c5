"""`--control_hz`: one observer plays many robots, each of which asks on its own timer."""

from heapq import heapify, heappop, heappush

import numpy as np

from bench.host.clock import Clock
from bench.plan.robot import Robot
from bench.plan.settings import Point
from bench.store import tables
from bench.wire.transport import ClientEnd
from bench.workload.fleet import GAME_BITS, GAME_MASK, LONGEST_BURST_NS, LONGEST_POLL_NS
from bench.workload.games import NextStates
from bench.workload.request_log import RequestLog


class Robots:
    """They play until another thread sets `should_stop`."""

    def __init__(
        self, client: ClientEnd, log: RequestLog, clock: Clock, next_states: NextStates
    ) -> None:
        self._client, self._log, self._clock, self._next_states = client, log, clock, next_states
        self._chunks = tables.Log(tables.CHUNKS)
        self.should_stop = self.is_polling = False
        self.idle_turns = 0

    def play(self, point: Point, rng: np.random.Generator) -> None:
        """Each robot starts at a random moment of the first cycle, as independent ones would."""
        assert point.control_hz
        client, log, clock, chunks = self._client, self._log, self._clock, self._chunks
        starts_ns = clock() + (rng.random(point.in_flight) * point.cycle_s * 1e9).astype(np.int64)
        robots = [
            Robot(point.control_hz, point.chunk, point.refill, at) for at in starts_ns.tolist()
        ]
        timers = [robot.due_ns << GAME_BITS | game for game, robot in enumerate(robots)]
        heapify(timers)
        while not (is_stopping := self.should_stop) or len(timers) < len(robots):
            now = clock()
            burst_ends, waiting = now + LONGEST_BURST_NS, len(timers)
            while timers and timers[0] >> GAME_BITS <= now < burst_ends and not is_stopping:
                game = heappop(timers) & GAME_MASK
                states, now = self._next_states(game, None), clock()
                client.send(game, states)
                log.sent(game, now, robots[game].due_ns, now)
            if len(timers) < waiting:
                client.flush()
            else:
                log.passed(now)
                self.idle_turns += len(timers) == len(robots)

            timeout_ns = LONGEST_POLL_NS
            if timers and not is_stopping:
                timeout_ns = min(max((timers[0] >> GAME_BITS) - clock(), 0), timeout_ns)
            self.is_polling = True
            answered = client.poll(timeout_ns)
            self.is_polling = False
            received = clock()
            for game in answered:
                robot = robots[game]
                log.received(game, received)
                if point.target and client.reply(game) is None:
                    robot.failed(received)
                else:
                    first_tick_ns, actions, _ = robot.answered(received)
                    chunks.write(chunks.pack(game, first_tick_ns, actions))
                heappush(timers, robot.due_ns << GAME_BITS | game)

    def tables(self) -> tables.Tables:
        return {"chunks": self._chunks.table()}
