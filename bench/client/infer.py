"""`infer`: what a user's own loop calls, as a `--worker` or as a client of `bench.Server`."""

import numbers
import threading
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import Any

from bench.client.codec import Codec
from bench.client.turns import Call, Exchange, Request, Turns
from bench.errors import BadInput, BenchError, Timeout
from bench.plan.settings import DAY_S
from bench.wire.layout import Buffer


class Infer:
    """NumPy in, NumPy out. Raises `bench.Stop` when the run is over.

    Any number of threads may call it. One request is under way at a time, and the calls that came
    meanwhile share the next, as far as they fit.
    """

    def __init__(self, exchange: Exchange, think: Callable[[int], None] | None = None) -> None:
        """`think` gets the number of states before each request."""
        self._exchange, self._think, self._turns = exchange, think, Turns(exchange)
        self._of_thread, self._last_version = threading.local(), 0

    def __call__(self, state: Any, timeout_s: float | None = None) -> Any:
        deadline_ns = None if timeout_s is None else _deadline_ns(timeout_s)
        if self._think:
            self._think(1)
        codec = self._exchange.codec
        try:
            encoded: Buffer = codec.encode_one(state)
        except BadInput:
            encoded, codec = self._encode(lambda codec: codec.encode_one(state))
        asked = self._turns.ask(encoded, codec, deadline_ns)
        return asked.codec.decode_one(self._reply_of(asked, timeout_s))

    @property
    def max_states(self) -> int:
        return self._exchange.codec.max_states

    @property
    def example(self) -> Any:
        """A state that fits, which is the caller's to change."""
        return self._exchange.codec.example()

    @property
    def version(self) -> int:
        """Of the weights behind this thread's last reply, or if it had none, behind the last."""
        return getattr(self._of_thread, "version", self._last_version)

    def many(self, states: Iterable[Any], timeout_s: float | None = None) -> list[Any]:
        """One request of up to `max_states` states."""
        deadline_ns, states = _deadline_ns(timeout_s), list(states)
        encoded, codec = self._encode(lambda codec: codec.encode_many(states))
        reply, codec = self._ask_in_parts(encoded, codec, deadline_ns, timeout_s)
        return codec.decode_many(reply)

    def stacked(self, states: Any, timeout_s: float | None = None) -> Any:
        """Arrays with any number of states along their leading axis, and the same out."""
        deadline_ns = _deadline_ns(timeout_s)
        encoded, codec = self._encode(lambda codec: codec.encode_stacked(states))
        reply, codec = self._ask_in_parts(encoded, codec, deadline_ns, timeout_s)
        return codec.decode_stacked(reply)

    def submit(self, state: Any) -> "Pending":
        """Send a state, and return without waiting for its reply."""
        if self._think:
            self._think(1)
        return Pending(self, self._turns.submit(*self._encode(lambda c: c.encode_one(state))))

    def using(self, name: str) -> "Infer":
        """The client of another model of the same server."""
        if name != "default":
            raise BadInput(
                f"a benchmark has one model, and none named {name!r}; to measure what several "
                "cost, use --model_copies"
            )
        return self

    def wait_until_idle(self) -> None:
        """Returns once the request that is under way, if any, has its reply."""
        self._turns.finish()

    def _encode(self, encode: Callable[[Codec], Buffer]) -> tuple[Buffer, Codec]:
        codec = self._exchange.codec
        return encode(codec), codec

    def _ask_in_parts(
        self, states: Buffer, codec: Codec, deadline_ns: int | None, timeout_s: float | None
    ) -> tuple[bytearray, Codec]:
        """In requests of `max_states`. Returns all replies, and what decodes them."""
        step, replies, answering = codec.max_states * codec.state_bytes, [], codec
        for start in range(0, len(states), step):
            part = memoryview(states)[start : start + step]
            if self._think:
                self._think(len(part) // codec.state_bytes)
            asked = self._turns.ask(part, codec, deadline_ns)
            replies.append(self._reply_of(asked, timeout_s))
            if start and asked.codec is not answering:
                raise BadInput("the model was replaced by another kind in the middle of this call")
            answering = asked.codec
        return replies[0] if len(replies) == 1 else bytearray().join(replies), answering

    def _reply_of(self, asked: Request | Call, timeout_s: float | None) -> bytearray:
        outcome = asked.outcome
        if type(outcome) is tuple:
            self._of_thread.version = self._last_version = outcome[1]
            return outcome[0]
        if isinstance(outcome, BenchError):
            raise self._error_for(outcome)
        raise Timeout(f"no reply came within timeout_s={timeout_s}")

    def _error_for(self, outcome: BenchError) -> BaseException:
        """A new one, since several threads may raise it."""
        return type(outcome)(*outcome.args)


class Pending:
    """The reply to `infer.submit`, which may not have come yet."""

    def __init__(self, infer: Infer, call: Call) -> None:
        self._infer, self._call = infer, call

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        self._infer._turns.look(self._call)
        return self._call.outcome is not None

    def result(self, timeout_s: float | None = None) -> Any:
        """After `bench.Timeout` or an interrupt, it can be asked for again."""
        call = self._call
        self._infer._turns.await_reply(call, _deadline_ns(timeout_s))
        return call.codec.decode_one(self._infer._reply_of(call, timeout_s).copy())


def _deadline_ns(timeout_s: float | None) -> int | None:
    if timeout_s is None:
        return None
    if not (isinstance(timeout_s, numbers.Real) and float(timeout_s) >= 0):
        raise BadInput(
            f"timeout_s must be None or a number of seconds from 0 up, not {timeout_s!r}"
        )
    return perf_counter_ns() + int(float(timeout_s) * 1e9) if timeout_s <= DAY_S else None
