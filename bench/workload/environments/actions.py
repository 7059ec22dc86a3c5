"""Turn a model's answer into an action of an environment's space."""

from typing import Any

import numpy as np

from bench.errors import BadInput


class Actions:
    """`outputs` is how many numbers a model that scores the actions returns for each state."""

    def __init__(self, space: Any, env_name: str) -> None:
        from gymnasium import spaces

        self._space = space
        self.is_one_choice = isinstance(space, spaces.Discrete)
        if self.is_one_choice:
            self.outputs, self._convert = int(space.n), self._one_choice
        elif isinstance(space, spaces.MultiDiscrete):
            self.outputs, self._convert = int(space.nvec.sum()), self._choices
        elif isinstance(space, spaces.MultiBinary):
            self.outputs, self._convert = int(np.prod(space.shape)), self._switches
        elif isinstance(space, spaces.Box):
            self.outputs, self._convert = space.low.size, self._numbers
        else:
            raise BadInput(
                f"--env {env_name} has the actions {space}; wrap it so that they are Discrete, "
                "Box, MultiDiscrete or MultiBinary, or step it in a --worker"
            )

    def of(self, answer: np.ndarray) -> Any:
        action = self._convert(answer)
        if action is None:
            shown = " ".join(repr(answer).split())
            raise BadInput(f"the model's answer {shown} is no action of {self._space}")
        return action

    def _one_choice(self, answer: np.ndarray) -> Any:
        space = self._space
        if answer.size == 1 and answer.dtype.kind in "iub":
            return int(space.start + answer.item()) if 0 <= answer.item() < space.n else None
        return int(space.start + answer.argmax()) if answer.shape == (space.n,) else None

    def _choices(self, answer: np.ndarray) -> Any:
        space, counts = self._space, self._space.nvec.ravel()
        if answer.size == counts.size and answer.dtype.kind in "iub":
            chosen = answer.ravel()
        elif answer.size == self.outputs:
            groups = np.split(answer.ravel(), counts.cumsum()[:-1])
            chosen = np.array([scores.argmax() for scores in groups])
        else:
            return None
        if (chosen < 0).any() or (chosen >= counts).any():
            return None
        return (space.start + chosen.reshape(space.shape)).astype(space.dtype)

    def _switches(self, answer: np.ndarray) -> Any:
        if answer.size != self.outputs:
            return None
        return (answer.reshape(self._space.shape) > 0).astype(self._space.dtype)

    def _numbers(self, answer: np.ndarray) -> Any:
        space = self._space
        if answer.size != self.outputs:
            return None
        return answer.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
