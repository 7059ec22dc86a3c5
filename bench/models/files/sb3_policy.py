"""A stable-baselines3 policy as a module that answers as its algorithm's `predict` does."""

import inspect
from typing import Any

import numpy as np
import torch

from bench.wire.nesting import flatten_state

EXPLORATION_RATE = "exploration_rate"


class Normaliser(torch.nn.Module):
    """What VecNormalize does to one array, in float64 as it does."""

    mean: torch.Tensor
    std: torch.Tensor
    clip: torch.Tensor

    def __init__(self, statistics: dict[str, np.ndarray]) -> None:
        super().__init__()
        for name, values in statistics.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        return ((raw - self.mean) / self.std).clamp(-self.clip, self.clip).float()


class Predictor(torch.nn.Module):
    """On tensors that are already on the device. With `method`, it calls that method instead."""

    low: torch.Tensor
    high: torch.Tensor
    exploration_rate: torch.Tensor

    def __init__(
        self,
        algorithm: Any,
        statistics: dict[str | None, dict[str, np.ndarray]],
        deterministic: bool,
        method: str | None,
    ) -> None:
        """`statistics` are by the observation's key, which is None for a lone array."""
        from gymnasium import spaces

        super().__init__()
        self.policy, self._deterministic, self._method = algorithm.policy, deterministic, method
        self._keys = list(statistics)
        self.normalisers = torch.nn.ModuleList(map(Normaliser, statistics.values()))
        inputs = inspect.signature(getattr(self.policy, method or "_predict")).parameters
        self.is_recurrent, self.is_maskable = "lstm_states" in inputs, "action_masks" in inputs
        space = algorithm.action_space
        self._shape, self._has_bounds = space.shape, isinstance(space, spaces.Box)
        if self._has_bounds:
            self.register_buffer("low", torch.tensor(space.low))
            self.register_buffer("high", torch.tensor(space.high))
        is_sampled = bool(method) or not deterministic
        self._has_sde_noise = is_sampled and algorithm.use_sde
        self._is_epsilon_greedy = not deterministic and hasattr(algorithm, EXPLORATION_RATE)
        if self._is_epsilon_greedy:
            self._action_count = int(space.n)
            self.register_buffer(EXPLORATION_RATE, torch.tensor(float(algorithm.exploration_rate)))
        self.policy.set_training_mode(False)
        self.eval()

    def extras(self) -> dict[str, torch.Tensor]:
        """What training changes apart from the policy's weights, by the names of `extras_of`."""
        found = {EXPLORATION_RATE: self.exploration_rate} if self._is_epsilon_greedy else {}
        for key, normaliser in zip(self._keys, self.normalisers):
            found |= {extra_name(key, name): x for name, x in normaliser.named_buffers()}
        return found

    def forward(self, state: Any, /) -> Any:
        raw = state["observation"] if self.is_recurrent or self.is_maskable else state
        observation = self._normalised(raw)
        if self._has_sde_noise:
            # A reply may depend on no other call, so each state gets noise of its own.
            self.policy.reset_noise(len(next(iter(flatten_state(raw)[0].values()))))
        masks = {"action_masks": state["action_masks"]} if self.is_maskable else {}
        if self._method:
            return getattr(self.policy, self._method)(observation, **masks)
        if self.is_recurrent:
            starts = state["episode_start"].float()
            actions, memory = self.policy._predict(
                observation, state["state"], starts, deterministic=self._deterministic
            )
            return {"action": self._finished(actions), "state": tuple(memory)}
        actions = self.policy._predict(observation, deterministic=self._deterministic, **masks)
        return self._finished(actions)

    def _normalised(self, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return self.normalisers[0](raw) if self._keys else raw
        return raw | {key: each(raw[key]) for key, each in zip(self._keys, self.normalisers)}

    def _finished(self, actions: torch.Tensor) -> torch.Tensor:
        actions = actions.reshape(-1, *self._shape)
        if self._is_epsilon_greedy:
            explores = torch.rand_like(actions, dtype=torch.float32) < self.exploration_rate
            return torch.where(explores, torch.randint_like(actions, self._action_count), actions)
        if not self._has_bounds:
            return actions
        if self.policy.squash_output:
            return self.low + 0.5 * (actions + 1) * (self.high - self.low)
        return actions.to(torch.promote_types(actions.dtype, self.low.dtype)).clamp(
            self.low, self.high
        )


def overrides_of(*objects: Any) -> list[str]:
    """A message for each method that `Predictor` stands in for, and that a subclass has changed."""
    return [
        f"{type(each).__name__} has its own `{name}`, which actorbench would not call. Serve a "
        "function that takes a batch of observations and calls the model's predict, as "
        "--model FILE.py:NAME."
        for each in objects
        for name in ("predict", "unscale_action", "normalize_obs", "_normalize_obs")
        if (method := getattr(type(each), name, None))
        and not method.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
    ]


def layers_of(policy: torch.nn.Module) -> dict[str, str]:
    """Each part's class. Policies with weights of the same shapes may still differ in those."""
    return {name: type(part).__name__ for name, part in policy.named_modules() if name}


def extra_name(key: str | None, statistic: str) -> str:
    return f"VecNormalize's {statistic}" + ("" if key is None else f" of {key}")
