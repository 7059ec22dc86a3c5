"""A client's one request under way, and the calls and threads that take turns at it.

A signal handler may raise between any two steps here. So a call or a request changes its state by
single stores, and whichever thread comes next carries on from there.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, Protocol

from bench.client.codec import Codec
from bench.errors import BadInput, ModelError, RunFailed
from bench.host.waiting import get_within
from bench.wire import link
from bench.wire.layout import Buffer
from bench.wire.link import Outcome

_RETRY_NS = 50_000_000  # in case the thread that was to wake a call was interrupted


class Call:
    """One call that could not go out at once, or whose caller does not wait for it."""

    def __init__(self, states: Buffer, codec: Codec) -> None:
        self.states, self.codec, self.count = states, codec, len(states) // codec.state_bytes
        self.outcome: Outcome | None = None
        self.is_given_up = self.must_go_alone = False
        self.wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()


class Request(link.Request):
    loss: str | None = None  # why its connection ended before its reply came

    def __init__(self, states: Buffer, codec: Codec, calls: Sequence[Call] = ()) -> None:
        self.states, self.codec, self.calls = states, codec, calls


class Exchange(Protocol):
    """Carries requests. Both steps may return early, and are then called again."""

    codec: Codec

    def send(self, request: Request, deadline_ns: int | None) -> None:
        """Sets its `link` once it has begun, and then `is_sent` or its `outcome`."""

    def receive(self, request: Request, deadline_ns: int | None) -> None:
        """Sets its `outcome`, or clears `is_sent` if it has not run and must go elsewhere."""


class Turns:
    """Calls that come while a request is under way share the next, as far as they fit."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._turn: Any = threading.RLock()  # unlike a plain lock, it knows who holds it
        self._request: Request | None = None
        self._waiting: list[Call] = []  # oldest first, until they have their outcomes

    def ask(self, states: Buffer, codec: Codec, deadline_ns: int | None) -> Request | Call:
        """The result has no outcome if the deadline passed. Its reply will then be discarded."""
        if deadline_ns is None and (request := self.in_turn(self._ask_alone, states, codec)):
            return request
        call = Call(states, codec)
        try:
            self._waiting.append(call)
            self.await_reply(call, deadline_ns)
        finally:
            call.is_given_up = True
        return call

    def submit(self, states: Buffer, codec: Codec) -> Call:
        """Returns once it is sent."""
        call = Call(states, codec)
        try:
            self._waiting.append(call)
            self.await_sending(call)
        except BaseException:
            call.is_given_up = True
            raise
        return call

    def await_reply(self, call: Call, deadline_ns: int | None) -> None:
        self._await(call, lambda: call.outcome is not None, deadline_ns)

    def await_sending(self, call: Call) -> None:
        def is_sent() -> bool:
            request = self._request
            return bool(call.outcome or (request and request.is_sent and call in request.calls))

        self._await(call, is_sent, None)

    def look(self, call: Call) -> None:
        """Take in a reply that has come, without waiting for one."""
        self._await(
            call, lambda: bool(call.outcome or (self._request and self._request.is_sent)), None
        )
        self.await_reply(call, perf_counter_ns())

    def finish(self) -> None:
        """Returns once the request that is under way, if any, has its outcome."""

        def work() -> None:
            while (request := self._request) and request.is_sent and not request.outcome:
                self._exchange.receive(request, None)

        self.in_turn(work, wait_s=-1)

    def abandon(self, close: Callable[[], None], wait_s: float) -> None:
        """Close the connection between two turns. A call that was sent on it fails."""

        def work() -> None:
            if (request := self._request) and request.link and not request.outcome:
                request.outcome = RunFailed("the client was closed before this reply came")
            close()

        self.in_turn(work, wait_s=wait_s)

    def is_idle(self) -> bool:
        return not (self._request or self._waiting)

    def in_turn(self, work: Callable[..., Any], *args: Any, wait_s: float = 0) -> Any:
        """What `work` returns, or None if another thread has the turn."""
        turn = self._turn
        if turn._is_owned():
            raise BadInput("a signal handler cannot use the client whose call it has interrupted")
        try:
            result = work(*args) if turn.acquire(True, wait_s) else None
            self._end_turn()
        except BaseException:
            try:
                self._end_turn()
            finally:
                self._end_turn()  # in case another signal came just then
            raise
        return result

    def _end_turn(self) -> None:
        if self._turn._is_owned():
            self._turn.release()
            if self._waiting:
                _wake(self._waiting[:])

    def _ask_alone(self, states: Buffer, codec: Codec) -> Request | None:
        """The usual case, in few steps."""
        if self._request or self._waiting:
            return None
        exchange, request = self._exchange, Request(states, codec)
        self._request = request
        while not request.outcome:
            (exchange.receive if request.is_sent else exchange.send)(request, None)
        self._request = None
        return request

    def _await(self, call: Call, is_done: Callable[[], bool], deadline_ns: int | None) -> None:
        while not is_done():
            had_turn = self.in_turn(self._work, is_done, deadline_ns)
            left_ns = _RETRY_NS if deadline_ns is None else deadline_ns - perf_counter_ns()
            if left_ns <= 0 or is_done():
                return
            if not had_turn:
                try:  # noqa: SIM105
                    get_within(call.wake_ups, min(left_ns, _RETRY_NS))
                except queue.Empty:
                    pass

    def _work(self, is_done: Callable[[], bool], deadline_ns: int | None) -> bool:
        exchange = self._exchange
        if self._request and self._request.is_sent:
            self._request.resumed_ns = perf_counter_ns()
        while not is_done():
            request = self._current_request()
            if not (request.is_sent or request.outcome):
                exchange.send(request, deadline_ns)
                _wake(request.calls)
            elif not request.outcome:
                exchange.receive(request, deadline_ns)
            if request.outcome:
                self._settle(request, request.outcome)
            elif deadline_ns is not None and perf_counter_ns() >= deadline_ns:
                break
        return True

    def _current_request(self) -> Request:
        """The one under way, or else a new one for the oldest calls."""
        self._forget_finished_calls()
        if (request := self._request) and request.link:
            return request
        if not self._waiting:
            raise BadInput("a submitted request belongs to the process that submitted it")
        first, *others = self._waiting[: self._exchange.codec.max_states]
        calls, room = [first], first.codec.max_states - first.count
        for call in others if not first.must_go_alone else ():
            if call.count > room or call.codec is not first.codec:
                break
            calls.append(call)
            room -= call.count
        states = b"".join([call.states for call in calls]) if len(calls) > 1 else first.states
        self._request = request = Request(states, first.codec, calls)
        return request

    def _settle(self, request: Request, outcome: Outcome) -> None:
        start = 0
        for call in request.calls:
            if isinstance(outcome, tuple):
                end = start + call.count * request.codec.reply_bytes
                call.codec, call.outcome = request.codec, (outcome[0][start:end], outcome[1])
                start = end
            elif isinstance(outcome, ModelError) and len(request.calls) > 1:
                call.must_go_alone = True  # to find the one at fault
            else:
                call.outcome = outcome
        self._request = None
        self._forget_finished_calls()
        _wake(request.calls)

    def _forget_finished_calls(self) -> None:
        for call in self._waiting[:]:
            if call.outcome or call.is_given_up:
                self._waiting.remove(call)


def _wake(calls: Sequence[Call]) -> None:
    for call in calls:
        call.wake_ups.put(None)
