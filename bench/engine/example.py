"""A state that the model is known to answer, to tell a bad request or update from a bad model."""

import contextlib

import numpy as np

from bench.devices.protocol import Device, answer
from bench.errors import MODELS_FAILURES, RunFailed
from bench.host.tracebacks import users_traceback

_TRIES = 3  # a model may fail now and then by chance


class Example:
    """The user's own, unless the model fails on it, as it may on zeros. Then a random state."""

    def __init__(self, device: Device, name: str) -> None:
        self._device, self._name = device, name
        signature = device.signature
        self._state = self._random_state = signature.draw(1, np.random.default_rng(0))
        with contextlib.suppress(Exception):
            if signature.example and not self._is_nan(answer(device, signature.example)).any():
                self._state = signature.example
        self._was_nan = self._is_nan(self.answer())

    def answer(self) -> bytes:
        return answer(self._device, self._state)

    def has_new_nan(self) -> bool:
        return bool((self._is_nan(self.answer()) & ~self._was_nan).any())

    def exact_answer(self) -> bytes | None:
        """One that any change of the weights should change, unless the model only chooses."""
        if any("float" in field.dtype for field in self._device.signature.reply.fields):
            with contextlib.suppress(Exception):
                return answer(self._device, self._random_state)
        return None

    def check(self) -> None:
        """Raises if the model or its device is broken."""
        for _ in range(_TRIES):
            try:
                self.answer()
                return
            except MODELS_FAILURES as error:
                cause = users_traceback(error)
        raise RunFailed(f"the model {self._name!r} now fails even on its example:\n{cause}")

    def _is_nan(self, reply: bytes) -> np.ndarray:
        """Infinity counts too, but not minus infinity, which masks an action."""
        layout = self._device.signature.reply
        columns = layout.columns(np.frombuffer(reply, layout.dtype))
        return np.concatenate(
            [(np.isnan(column) | (column == np.inf)).ravel() for column in columns]
        )
