"""An observer's end of `--target`: the client that all loads use, which also logs failures."""

from collections.abc import Callable

from bench.errors import RunFailed
from bench.host.clock import Clock
from bench.plan.target import Target
from bench.store import tables
from bench.target.connections import Connections, quoted
from bench.target.contract import Contract
from bench.target.messages import Messages, records_of
from bench.target.streams import Failed
from bench.wire.layout import Buffer

_PAUSE_NS = 50_000_000  # after a failed connection, so that a closed loop does not hammer the port
_GIVING_UP_NS = 5_000_000_000
# The cap on a reply's size: 1 MiB, plus 32 times its raw size, since JSON is verbose.
_SPARE_BYTES, _BYTES_FOR_EACH = 1 << 20, 32


class TargetClient:
    """A request that has failed counts as answered in `poll`, and its `reply` is None.

    It calls `give_up` once there has been no answer for 5 s, or for `timeout_s` if shorter.
    """

    def __init__(
        self,
        target: Target,
        contract: Contract,
        most_states: int,
        timeout_s: float,
        clock: Clock,
        give_up: Callable[[], None],
    ) -> None:
        signature, header = contract.signature, contract.header
        self._contract, self._clock, self._give_up = contract, clock, give_up
        self._messages = Messages(target, signature.state, contract.inputs, header.is_binary)
        self._state_bytes = signature.state.nbytes
        usual_bytes = max(signature.reply.nbytes * _BYTES_FOR_EACH, 4 * header.reply_bytes)
        try:
            self._connections = Connections(
                target, timeout_s, _SPARE_BYTES + most_states * usual_bytes
            )
        except OSError as error:
            raise RunFailed(f"cannot reach {target.url}: {error.strerror or error}") from None
        self._requests: dict[int, tuple[bytes, bytes]] = {}  # each game's last states, and message
        self._replies: dict[int, bytes | None] = {}
        self._paused: dict[int, int] = {}  # games whose connection failed, and until when
        self._log = tables.Log(tables.OUTCOMES)
        self._answered_ns: int | None = None  # the last answer, or else the first request
        self._gives_up_after_ns = min(_GIVING_UP_NS, timeout_s * 1e9)
        self._failures_in_a_row = 0
        self.first_failure, self.gave_up = "", False

    def send(self, game: int, states: bytes) -> None:
        last = self._requests.get(game)
        if not last or last[0] is not states:
            self._requests[game] = last = states, self._messages.request(states)
        self._answered_ns = self._answered_ns or self._clock()
        self._connections.send(game, last[1])

    def flush(self) -> None:
        pass

    def poll(self, timeout_ns: int | None) -> list[int]:
        if self._paused:
            left_ns = max(min(self._paused.values()) - self._clock(), 0)
            timeout_ns = left_ns if timeout_ns is None else min(timeout_ns, left_ns)
        games, contract = [], self._contract
        for game, outcome in self._connections.poll(timeout_ns).items():
            count = len(self._requests[game][0]) // self._state_bytes
            try:
                if isinstance(outcome, Failed):
                    raise outcome
                answer = self._messages.answer(outcome)
                reply = records_of(answer, contract.signature.reply, contract.outputs, count)
            except Failed as failure:
                self._note_failure(game, count, failure)
            else:
                self._replies[game], self._answered_ns = reply, self._clock()
                self._failures_in_a_row = 0
                server_ns = -1 if answer.server_ms is None else round(answer.server_ms * 1e6)
                self._log.add(game, count, tables.ANSWERED, server_ns)
            if game not in self._paused:
                games.append(game)
        for game in [game for game, until in self._paused.items() if until <= self._clock()]:
            del self._paused[game]
            games.append(game)
        return games

    def reply(self, game: int) -> Buffer | None:
        return self._replies[game]

    def close(self) -> None:
        self._connections.close()

    def tables(self) -> tables.Tables:
        return {"outcomes": self._log.table()}

    def _note_failure(self, game: int, count: int, failure: Failed) -> None:
        now_ns, self._replies[game] = self._clock(), None
        self._log.add(game, count, tables.FAILURE_KINDS.index(failure.kind), -1)
        self.first_failure = self.first_failure or quoted(failure)
        if failure.kind != "status":  # a server may close after an error, or still send its reply
            self._connections.drop(game)
        if failure.kind == "closed":
            self._paused[game] = now_ns + _PAUSE_NS
        self._failures_in_a_row += 1
        # It takes two failures, since the worker itself may just have paused for that long.
        is_lasting = now_ns - (self._answered_ns or now_ns) >= self._gives_up_after_ns
        if is_lasting and self._failures_in_a_row > 1 and not self.gave_up:
            self.gave_up = True
            self._give_up()
