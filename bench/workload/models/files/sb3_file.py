"""A stable-baselines3 `.zip`, of any algorithm: only its policy is rebuilt."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.workload.models.source import Source

# Only training needs these, and they are functions, which another Python may fail to unpickle.
_UNUSED = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "exploration_schedule"), 0.0)


class Predictor(torch.nn.Module):
    """What the policy's `predict` computes, on tensors that are already on the device."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, policy: Any, deterministic: bool) -> None:
        from gymnasium import spaces

        super().__init__()
        self.policy, self._deterministic = policy, deterministic
        self._shape = policy.action_space.shape
        self._has_bounds = isinstance(policy.action_space, spaces.Box)
        if self._has_bounds:
            self.register_buffer("low", torch.tensor(policy.action_space.low))
            self.register_buffer("high", torch.tensor(policy.action_space.high))

    def forward(self, observations: Any, /) -> torch.Tensor:
        actions: torch.Tensor = self.policy._predict(observations, self._deterministic)
        actions = actions.reshape(-1, *self._shape)
        if not self._has_bounds:
            return actions
        if self.policy.squash_output:
            return self.low + 0.5 * (actions + 1) * (self.high - self.low)
        return actions.clamp(self.low, self.high)


def read(path: Path, method: str | None, deterministic: bool = True) -> Source:
    """With `method`, the model is the policy itself."""
    from stable_baselines3.common.save_util import load_from_zip_file

    data, weights, _ = load_from_zip_file(path, custom_objects=_UNUSED, device="cpu")
    if not data or "policy_class" not in data or "policy" not in weights:
        raise BadInput(f"{path.name} holds no policy; pass the file that model.save() wrote")
    kind = data["policy_class"]
    if "lstm_states" in inspect.signature(kind._predict).parameters:
        raise BadInput(
            f"{path.name} holds a recurrent policy; load it in a function that names its state "
            "among its inputs and outputs, as --model FILE.py:NAME"
        )
    # Making an optimizer would import torch's compiler, which takes seconds.
    arguments = data.get("policy_kwargs", {}) | {"optimizer_class": lambda *args, **kwargs: None}
    arguments.pop("device", None)
    if data.get("use_sde"):
        arguments["use_sde"] = True
    policy = kind(data["observation_space"], data["action_space"], lambda _: 0.0, **arguments)
    policy.load_state_dict(weights["policy"])
    example = _example(data["observation_space"])
    if method == "predict":
        raise BadInput(
            f"{path.name} answers as `predict` does without --model_method; leave it out"
        )
    model = policy if method else Predictor(policy, deterministic)
    return Source(model, example, frozenset(), wrapped=policy)


def _example(space: Any) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: _example(part) for key, part in space.spaces.items()}
    return np.zeros(space.shape, space.dtype)
