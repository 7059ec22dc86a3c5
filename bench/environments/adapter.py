"""What a server's client does with `env`: it takes observations, and returns actions.

It converts both as an observer does. It needs neither torch nor the environment.
"""

import copy
from dataclasses import dataclass
from typing import Any

from bench.environments.actions import Actions
from bench.environments.readers import Read
from bench.errors import BadInput
from bench.wire.layout import STATE, Signature
from bench.wire.nesting import KeyPath, Tree, pick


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
