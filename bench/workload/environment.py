"""`--env`: gymnasium environments, stepped with the model's actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.plan.settings import Point
from bench.serving.layout import Buffer, Signature


def _make(point: Point) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise BadInput("--env needs gymnasium: pip install gymnasium") from None
    try:
        env = gymnasium.make(str(point.env))
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise BadInput(f"--env {point.env}: {error}") from None
    spaces, is_users = gymnasium.spaces, ":" in point.model
    allowed = (spaces.Discrete, spaces.Box) if is_users else (spaces.Discrete,)
    if not isinstance(env.action_space, allowed):
        raise BadInput(
            f"--env {point.env} has the actions {env.action_space}; the built-in models choose "
            "among Discrete ones, and your own model may also return a Box"
        )
    native = (spaces.Box, spaces.Dict, spaces.Discrete) if is_users else (spaces.Box,)
    if isinstance(env.observation_space, native):
        return env
    return gymnasium.wrappers.FlattenObservation(env)


def describe(point: Point) -> tuple[Any, int]:
    """A first state, and the number of actions."""
    with _make(point) as env:
        return env.reset(seed=point.seed)[0], int(getattr(env.action_space, "n", 0))


class Environments:
    """One environment for each state of each game."""

    def __init__(self, point: Point, signature: Signature, rng: np.random.Generator) -> None:
        self._signature = signature
        self._games = [
            [_make(point) for _ in range(point.states_per_request)] for _ in range(point.in_flight)
        ]
        for envs in self._games:
            for env in envs:
                env.reset(seed=int(rng.integers(2**31)))
        self._space = self._games[0][0].action_space

    def next_states(self, game: int, reply: Buffer | None) -> bytes:
        """Step with the reply's actions; without a reply, start again."""
        envs = self._games[game]
        if reply is None:
            return self._signature.state.encode([env.reset()[0] for env in envs])
        states = []
        for env, answer in zip(envs, self._signature.reply.decode(reply)):
            state, _, terminated, truncated, _ = env.step(self._action(answer))
            states.append(env.reset()[0] if terminated or truncated else state)
        return self._signature.state.encode(states)

    def _action(self, answer: Any) -> Any:
        if isinstance(answer, Mapping):
            answer = answer.get("action", next(iter(answer.values())))
        elif isinstance(answer, tuple):
            answer = answer[0]
        space = self._space
        if not hasattr(space, "n"):
            if answer.size == space.low.size:
                return answer.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
        elif answer.size == 1 and answer.dtype.kind in "iub":
            if 0 <= answer.item() < space.n:
                return int(space.start + answer.item())
        elif answer.shape == (space.n,):
            return int(space.start + answer.argmax())
        raise BadInput(f"the model's answer {answer!r} is no action of {space}")
