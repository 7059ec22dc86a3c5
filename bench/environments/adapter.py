"""Turn a model's answers into actions, and for a server's clients also observations into states.

A client converts both as an observer does, and needs neither torch nor the environment.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.environments.observations import Read
from bench.errors import BadInput
from bench.wire.layout import STATE, Signature
from bench.wire.nesting import KeyPath, Tree, pick


class Actions:
    """`outputs` is how many numbers a model that scores the actions returns for each state.

    It keeps the space's figures and not the space, so that a client needs no gymnasium.
    """

    def __init__(self, space: Any, env_name: str) -> None:
        from gymnasium import spaces

        self.description, self._shape, self._dtype = str(space), space.shape, space.dtype
        self.is_one_choice = isinstance(space, spaces.Discrete)
        if self.is_one_choice:
            self.outputs, self._kind = int(space.n), "one choice"
            self._start = space.start
        elif isinstance(space, spaces.MultiDiscrete):
            self.outputs, self._kind = int(space.nvec.sum()), "choices"
            self._start, self._counts = space.start, space.nvec.ravel()
        elif isinstance(space, spaces.MultiBinary):
            self.outputs, self._kind = int(np.prod(space.shape)), "switches"
        elif isinstance(space, spaces.Box):
            self.outputs, self._kind = space.low.size, "numbers"
            self._low, self._high = space.low, space.high
        else:
            raise BadInput(
                f"--env {env_name} has the actions {space}; wrap it so that they are Discrete, "
                "Box, MultiDiscrete or MultiBinary, or step it in a --worker"
            )

    def of(self, answer: np.ndarray) -> Any:
        is_nan = answer.dtype.kind == "f" and np.isnan(answer).any()
        action = None if is_nan else self._convert(answer)
        if action is None:
            shown = " ".join(repr(answer).split())
            raise BadInput(f"the model's answer {shown} is no action of {self.description}")
        return action

    def fits(self, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
        """Whether an output of that kind can be an action."""
        return self._convert(np.zeros(shape, dtype)) is not None

    def _convert(self, answer: np.ndarray) -> Any:
        if self._kind == "one choice":
            return self._one_choice(answer)
        if self._kind == "choices":
            return self._choices(answer)
        return self._switches(answer) if self._kind == "switches" else self._numbers(answer)

    def _one_choice(self, answer: np.ndarray) -> Any:
        if answer.size == 1 and answer.dtype.kind in "iub":
            return self._start + answer.item() if 0 <= answer.item() < self.outputs else None
        return self._start + int(answer.argmax()) if answer.shape == (self.outputs,) else None

    def _choices(self, answer: np.ndarray) -> Any:
        counts = self._counts
        if answer.size == counts.size and answer.dtype.kind in "iub":
            chosen = answer.ravel()
        elif answer.size == self.outputs:
            groups = np.split(answer.ravel(), counts.cumsum()[:-1])
            chosen = np.array([scores.argmax() for scores in groups])
        else:
            return None
        if (chosen < 0).any() or (chosen >= counts).any():
            return None
        return (self._start + chosen.reshape(self._shape)).astype(self._dtype)

    def _switches(self, answer: np.ndarray) -> Any:
        if answer.size != self.outputs:
            return None
        return (answer.reshape(self._shape) > 0).astype(self._dtype)

    def _numbers(self, answer: np.ndarray) -> Any:
        if answer.size != self.outputs:
            return None
        return answer.reshape(self._shape).clip(self._low, self._high).astype(self._dtype)


@dataclass(frozen=True)
class Form:
    """One way to nest a state around an observation."""

    tree: Tree
    observation_at: KeyPath
    constants: dict[int, Any]  # the values of the fields that it leaves out
    example: tuple[Any, ...]  # the values of the tree's arrays


@dataclass(frozen=True)
class EnvAdapter:
    signature: Signature
    forms: tuple[Form, ...]  # the simplest first
    readers: dict[int, Read]  # for each field of the state that the observation fills
    actions: Actions | None  # None if the model's output is no action

    def example(self) -> Any:
        form = self.forms[0]
        return form.tree.unflatten(copy.deepcopy(form.example))

    def state(self, given: Any) -> Any:
        """The model's state for an observation. One that is already such a state passes."""
        layout, problems = self.signature.state, []
        for form in self.forms:
            try:
                form.tree.flatten(given, STATE)
            except BadInput as error:
                problems.append(error)
                continue
            try:
                return layout.build(self._values(form, given))
            except BadInput as error:
                problems.insert(0, error)  # its nesting fits, so this says the most
        try:
            layout.encode([given])
        except BadInput:
            raise problems[0] from None
        return given

    def reply(self, reply: Any) -> Any:
        """The same reply, with an action of the environment in place of that output."""
        layout, index = self.signature.reply, self.signature.action
        if self.actions is None:
            return reply
        if layout.form == "array":
            return self.actions.of(reply)
        outputs = layout.tree.flatten(reply, "the output")
        outputs[index] = self.actions.of(outputs[index])
        return layout.build(outputs)

    def _values(self, form: Form, given: Any) -> list[Any]:
        observation, values = pick(given, form.observation_at), []
        for index, field in enumerate(self.signature.state.fields):
            if read := self.readers.get(index):
                values.append(read(observation))
            else:
                is_constant = index in form.constants
                values.append(form.constants[index] if is_constant else pick(given, field.path))
        return values
