"""Make the environments that `--env` names, and step them with the model's actions."""

import atexit
import contextlib
import importlib
import importlib.util
import os
from typing import Any

import numpy as np

from bench.environments.adapter import Actions
from bench.environments.observations import Observations
from bench.errors import BadInput, in_one_line
from bench.plan import user_code
from bench.wire.layout import Buffer, Signature

# A part of an ID, and the module that registers such IDs when it is imported.
_FAMILIES = {
    "ALE/": "ale_py",
    "NoFrameskip": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
}


def start(name: str, seed: int) -> tuple[Any, Any]:
    """A new environment, and its first observation."""
    try:
        import gymnasium
    except ImportError:
        raise BadInput("--env needs gymnasium: pip install gymnasium") from None
    try:
        env = _make(name)
        if not isinstance(env, gymnasium.Env):
            raise BadInput(
                f"it gives a {type(env).__name__}; return one gymnasium.Env, and set --in_flight "
                "or --states_per_request for several"
            )
        observation, _ = env.reset(seed=seed)
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise BadInput("it needs an observation_space and an action_space")
    except (BadInput, gymnasium.error.Error) as error:
        raise BadInput(f"--env {name}: {' '.join(str(error).split())}") from None
    except (Exception, SystemExit) as error:
        line = user_code.last_own_line(error)
        location = f" (at {line.filename}, line {line.lineno})" if line else ""
        raise BadInput(f"--env {name}: {in_one_line(error)}{location}") from None
    return env, observation


def _make(name: str) -> Any:
    import gymnasium

    source, _, last = name.rpartition(":")
    if source:
        found = getattr(user_code.import_source(source), last, None)
        is_registered = any(last in (spec.id, spec.name) for spec in gymnasium.registry.values())
        is_file = source.endswith(".py")
        if callable(found) and (is_file or not is_registered):
            return found()
        if is_file and not is_registered:
            raise BadInput(f"{source} has no function called {last}, and registers no such ID")
    elif last not in gymnasium.registry:
        _register_family_of(last)
    # Its checker would warn, in every process, of the dtypes that we cast anyway.
    return gymnasium.make(last, disable_env_checker=True)


def _register_family_of(name: str) -> None:
    modules = [module for marker, module in _FAMILIES.items() if marker in name]
    if modules and not importlib.util.find_spec(modules[0]):
        raise BadInput(f"it needs a package: pip install {modules[0].replace('_', '-')}")
    if modules and modules[0] != "ale_py":
        importlib.import_module(modules[0])
        return
    with contextlib.suppress(ImportError):  # Atari's older IDs, such as Pong-v4, have no such part
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each game prints a banner


def describe(name: str, seed: int) -> tuple[Observations, Actions]:
    """What a model must take and return, read from one short-lived environment."""
    with contextlib.chdir(os.getcwd()):  # the model's files are yet to be read
        env, first = start(name, seed)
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
                env, first = start(name, int(rng.integers(2**31)))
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
