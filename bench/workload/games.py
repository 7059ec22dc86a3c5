"""Where an observer's next states come from, and the thinking that goes before them."""

import time
from collections.abc import Callable

import numpy as np

from bench.plan.settings import Point
from bench.serving.layout import Buffer, Signature
from bench.workload.environments.stepping import Environments

# From a game and its last reply, or None at the start of an episode, to its next request.
NextStates = Callable[[int, Buffer | None], bytes]
_PREEMPTED_NS = 20_000


def think(point: Point, states: int) -> None:
    """Spinning counts CPU time, so on a full machine it takes longer, as real work does."""
    duration_ns = point.think_ms * states * 1e6
    if point.think == "sleep":
        time.sleep(duration_ns / 1e9)
        return
    # Reading the thread's own CPU clock invites the scheduler in, which would put all of a crowded
    # host's waiting into the thinking. So count the wall clock's steps, without its jumps.
    last_ns = time.perf_counter_ns()
    while duration_ns > 0:
        now_ns = time.perf_counter_ns()
        if now_ns - last_ns < _PREEMPTED_NS:
            duration_ns -= now_ns - last_ns
        last_ns = now_ns


def open_games(point: Point, signature: Signature, rng: np.random.Generator) -> NextStates:
    drawn: list[bytes] = []

    def reuse(game: int, reply: Buffer | None) -> bytes:
        return drawn[game]

    source: NextStates = reuse
    if point.env:
        source = Environments(point, signature, rng).next_states
    else:
        drawn += [signature.draw(point.states_per_request, rng) for _ in range(point.in_flight)]

    def thinking(game: int, reply: Buffer | None) -> bytes:
        think(point, point.states_per_request)
        return source(game, reply)

    return thinking if point.think_ms else source
