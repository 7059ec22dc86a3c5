"""Where an observer's next states come from."""

from collections.abc import Callable

import numpy as np

from bench.environments.stepping import Environments
from bench.plan.settings import Point
from bench.wire.layout import Buffer, Signature
from bench.workload.thinking import Thinking, think

# From a game and its last reply, or None at the start of an episode, to its next request.
NextStates = Callable[[int, Buffer | None], bytes]


def open_games(point: Point, signature: Signature, rng: np.random.Generator) -> NextStates:
    """Each request has `states_per_request` states."""
    if point.env:
        return Environments(
            point.env, point.in_flight, point.states_per_request, signature, rng
        ).next_states
    drawn = [signature.draw(point.states_per_request, rng) for _ in range(point.in_flight)]
    return lambda game, reply: drawn[game]


def after_thinking(games: NextStates, thinking: Thinking, how: str, state_bytes: int) -> NextStates:
    """The same games, but the observer thinks before each request."""

    def next_states(game: int, reply: Buffer | None) -> bytes:
        think_ns, states = next(thinking.turns)
        think(how, think_ns)
        return games(game, reply)[: states * state_bytes]

    return next_states
