"""Step an observer's environments with the model's actions, and carry its recurrent state."""

import atexit
import contextlib
import os
from typing import Any

import numpy as np

from bench.environments import making
from bench.environments.actions import Actions
from bench.environments.observations import Observations
from bench.wire.layout import Buffer, Signature


def describe(name: str, seed: int) -> tuple[Observations, Actions]:
    """What a model must take and return, read from one short-lived environment."""
    with contextlib.chdir(os.getcwd()):  # the model's files are yet to be read
        env, first = making.start(name, seed)
        with env:
            return Observations(env, first, name), Actions(env.action_space, name)


class Environments:
    """One environment for each state of each game."""

    def __init__(
        self,
        name: str,
        games: int,
        states_per_request: int,
        signature: Signature,
        rng: np.random.Generator,
    ) -> None:
        self._state, self._reply = signature.state, signature.reply
        self._games: list[list[Any]] = [[] for _ in range(games)]
        for envs in self._games:
            for _ in range(states_per_request):
                env, first = making.start(name, int(rng.integers(2**31)))
                atexit.register(env.close)
                envs.append(env)
        self._actions = Actions(env.action_space, name)
        self._sources = Observations(env, first, name).sources(self._state).readers
        self._signature, self._carried = signature, dict(signature.carried)
        example = np.frombuffer(signature.example or b"", self._state.dtype)
        self._example = [column[0] for column in self._state.columns(example)]

    def next_states(self, game: int, reply: Buffer | None) -> bytes:
        """Step with the reply's actions; without a reply, start again."""
        envs = self._games[game]
        if reply is None:
            return self._encode(envs, [env.reset()[0] for env in envs], [True] * len(envs), [])
        answers = self._reply.columns(np.frombuffer(reply, self._reply.dtype))
        observations, are_new = [], []
        for env, answer in zip(envs, answers[self._signature.action]):
            observation, _, terminated, truncated, _ = env.step(self._actions.of(answer))
            are_new.append(terminated or truncated)
            observations.append(env.reset()[0] if are_new[-1] else observation)
        return self._encode(envs, observations, are_new, answers)

    def _encode(
        self,
        envs: list[Any],
        observations: list[Any],
        are_new: list[bool],
        answers: list[np.ndarray],
    ) -> bytes:
        by_field = []
        for index, example in enumerate(self._example):
            if read := self._sources.get(index):
                by_field.append([read(observation) for observation in observations])
            elif index == self._signature.masks:
                masks = (env.get_wrapper_attr("action_masks")() for env in envs)
                by_field.append([np.reshape(mask, example.shape) != 0 for mask in masks])
            elif index == self._signature.episode_start:
                by_field.append([np.full(example.shape, new) for new in are_new])
            elif index in self._carried and answers:
                carried = answers[self._carried[index]]
                by_field.append([example if new else last for new, last in zip(are_new, carried)])
            else:
                by_field.append([example] * len(observations))
        return self._state.encode_fields(by_field)
