"""`--worker`: carry the requests of a user's loop over an observer's transport, and log them."""

import time
from collections.abc import Callable

from bench.client.codec import Codec
from bench.client.turns import Request
from bench.errors import Stop
from bench.host.clock import Clock
from bench.store.tables import RESUMED, Log, Tables
from bench.wire.transport import ClientEnd
from bench.workload.allowance import Allowance
from bench.workload.local_client import LocalClient
from bench.workload.request_log import RequestLog

_PAUSE_S = 0.02


class WorkerExchange:
    def __init__(
        self,
        codec: Codec,
        client: ClientEnd,
        log: RequestLog,
        clock: Clock,
        on_first: Callable[[], object],
        allowance: Allowance | None = None,
    ) -> None:
        self._allowance = allowance
        self.codec, self._client, self._log, self._clock = codec, client, log, clock
        self.should_stop = self.is_polling = False
        self.idle_turns = self._replies = 0
        self._resumed = Log(RESUMED)
        self._on_first: Callable[[], object] | None = on_first
        self._think_start = clock()
        self._flush, self._poll = client.flush, client.poll
        if isinstance(client, LocalClient):  # its poll starts the batch too
            self._flush, self._poll = lambda: None, client.poll_for_a_worker

    def tables(self) -> Tables:
        return {"resumed": self._resumed.table()}

    def wait_for_learner(self) -> None:
        """Call it before the first request. After that it follows a reply, past any timeout."""
        allowance, since = self._allowance, self._think_start
        if allowance and not allowance.has_room():
            while not (self.should_stop or allowance.has_room()):
                allowance.wait()
                self._log.passed(self._clock())
                self.idle_turns += 1
            self._think_start = self._clock()
            allowance.blocked.add(since, self._think_start)

    def send(self, request: Request, deadline_ns: int | None) -> None:
        if self.should_stop:
            raise Stop
        self.is_polling = True
        sent = self._clock()
        self._client.send(0, bytes(request.states))
        self._flush()
        self._log.sent(0, self._think_start, sent, sent)
        request.link, request.is_sent, self.is_polling = self._client, True, False
        if self._on_first:
            self._on_first()
            self._on_first = None

    def receive(self, request: Request, deadline_ns: int | None) -> None:
        self.is_polling = True
        if self._poll(deadline_ns and max(deadline_ns - time.perf_counter_ns(), 0)):
            self._think_start = self._clock()
            self._log.received(0, self._think_start)
            if request.resumed_ns:
                self._resumed.add(self._replies, request.waited_us())
            self._replies += 1
            if (reply := self._client.reply(0)) is None:
                # A target has failed. The worker knows no errors, so its states are sent anew.
                request.is_sent, request.resumed_ns = False, 0
            else:
                request.outcome = bytearray(reply), 0
            if self._allowance:
                states = len(request.states) // self.codec.state_bytes
                self._allowance.take(states)
                self._allowance.played(states)
                self.wait_for_learner()
            while self._log.must_wait:  # for another worker, which is still setting itself up
                time.sleep(_PAUSE_S)
                self.idle_turns += 1
                self._think_start = self._clock()
        self.is_polling = False
