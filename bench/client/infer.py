"""`--worker`: the blocking `infer` that a user's own loop is handed, also by `bench.Server`."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from bench.environments.adapter import EnvAdapter
from bench.errors import BadInput
from bench.wire.layout import Buffer, Signature


@dataclass(eq=False)
class _Call:
    """Of a thread that found a request under way."""

    states: bytes
    count: int
    replies: list[Any] | None = None
    version: int = 0


class Infer:
    """NumPy in, NumPy out. Raises `bench.Stop` when the run is over.

    Any number of threads may call it. One request is under way at a time, and the calls that came
    meanwhile share the next, as far as they fit.
    """

    def __init__(
        self,
        signature: Signature,
        max_states: int,
        exchange: Callable[[bytes], Buffer],
        think: Callable[[int], None] | None = None,
        version: Callable[[], int] = lambda: 0,
        adapter: EnvAdapter | None = None,
    ) -> None:
        """`exchange` sends one request and returns its reply. `think` gets a number of states.

        `version` gives that of the weights behind the last reply. With an `adapter`, states are
        an environment's observations, and replies hold its actions.
        """
        self.max_states, self._adapter = max_states, adapter
        self._example = adapter.example if adapter else signature.example_state
        self._encode, self._decode = signature.state.encode, signature.reply.decode
        self._encode_one = signature.state.encoder_of_one()
        self._decode_one = signature.reply.decoder_of_one()
        self._exchange, self._think, self._last_version = exchange, think, version
        self._of_thread = threading.local()
        self._turn = threading.Lock()  # held by the thread whose request is under way
        self._waiting: list[_Call] = []  # oldest first
        self._turn_ended = threading.Condition()

    def __call__(self, state: Any) -> Any:
        if self._think:
            self._think(1)
        adapter = self._adapter
        encoded = self._encode_one(adapter.state(state) if adapter else state)
        if self._waiting or not self._turn.acquire(False):
            return self._adapted(self._answer_with_others(_Call(encoded, 1)))[0]
        try:
            reply = self._decode_one(bytearray(self._exchange(encoded)))
            self._of_thread.version = self._last_version()
            return adapter.reply(reply) if adapter else reply
        finally:
            self._turn.release()
            if self._waiting:
                self._wake_others()

    @property
    def example(self) -> Any:
        """A state that fits, which is the caller's to change."""
        return self._example()

    @property
    def version(self) -> int:
        """Of the weights behind this thread's last reply, or if it had none, behind the last."""
        return getattr(self._of_thread, "version", self._last_version())

    def many(self, states: Iterable[Any]) -> list[Any]:
        """One request of up to `max_states` states."""
        states = list(states)
        if len(states) > self.max_states:
            raise BadInput(
                f"infer.many got {len(states)} states, but states_per_request is "
                f"{self.max_states}; raise it"
            )
        if not states:
            return []
        if self._think:
            self._think(len(states))
        encoded = self._encode(list(map(self._adapter.state, states)) if self._adapter else states)
        if self._waiting or not self._turn.acquire(False):
            return self._adapted(self._answer_with_others(_Call(encoded, len(states))))
        try:
            replies = self._decode(self._exchange(encoded))
            self._of_thread.version = self._last_version()
            return self._adapted(replies)
        finally:
            self._turn.release()
            if self._waiting:
                self._wake_others()

    def wait_until_idle(self) -> None:
        """Returns once the request that is under way, if any, has its reply."""
        self._turn.acquire()
        self._turn.release()
        self._wake_others()

    def _adapted(self, replies: list[Any]) -> list[Any]:
        return list(map(self._adapter.reply, replies)) if self._adapter else replies

    def _answer_with_others(self, call: _Call) -> list[Any]:
        self._waiting.append(call)
        try:
            while call.replies is None:
                with self._turn_ended:
                    self._turn_ended.wait_for(lambda: call.replies or self._turn.acquire(False))
                    if call.replies:
                        break
                try:
                    self._send_oldest()
                finally:
                    self._turn.release()
                    self._wake_others()
        except BaseException:
            with self._turn_ended:
                if call in self._waiting:
                    self._waiting.remove(call)
            raise
        self._of_thread.version = call.version
        return call.replies

    def _send_oldest(self) -> None:
        """If the request fails, its calls stay waiting: each thread meets the failure itself."""
        calls, room = [], self.max_states
        for call in self._waiting[:room]:
            if call.count > room:
                break
            calls.append(call)
            room -= call.count
        replies = self._decode(self._exchange(b"".join(call.states for call in calls)))
        with self._turn_ended:
            for call in calls:
                call.version = self._last_version()
                call.replies, replies = replies[: call.count], replies[call.count :]
                if call in self._waiting:
                    self._waiting.remove(call)

    def _wake_others(self) -> None:
        with self._turn_ended:
            self._turn_ended.notify_all()
