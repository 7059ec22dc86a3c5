"""`--think parallel`: one observer plays many workers, each of which thinks on its own timer."""

from array import array
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush

import numpy as np

from bench.host.clock import Clock
from bench.plan import limits
from bench.store import tables
from bench.wire.transport import ClientEnd
from bench.workload.allowance import Allowance
from bench.workload.games import NextStates
from bench.workload.request_log import RequestLog
from bench.workload.thinking import Thinking

# A timer is one integer, with its due time in the high bits and its game in the low ones. Tuples
# would start collections of garbage.
GAME_BITS = limits.SLOTS.bit_length()
GAME_MASK = (1 << GAME_BITS) - 1
LONGEST_POLL_NS = 20_000_000
_BLOCKED_POLL_NS = 500_000  # while some workers wait for the learner
LONGEST_BURST_NS = 100_000  # of sending, before the client flushes and reads replies


class Fleet:
    def __init__(
        self,
        client: ClientEnd,
        log: RequestLog,
        clock: Clock,
        next_states: NextStates,
        thinking: Thinking,
        state_bytes: int,
    ) -> None:
        self._client, self._log, self._clock = client, log, clock
        self._next_states, self._thinking, self._state_bytes = next_states, thinking, state_bytes
        self._timer_log = array("q")  # for each request, when it was due and when it was sent
        self.idle_turns = 0  # with every game thinking; the watchdog counts them as progress
        self.is_polling = False

    def play(
        self,
        games: int,
        needs_replies: bool,
        should_stop: Callable[[], bool],
        allowance: Allowance | None = None,
    ) -> None:
        """Send each game's request when its timer ends, until told to stop and all are answered."""
        client, log, clock, turns = self._client, self._log, self._clock, self._thinking.turns
        next_states, state_bytes = self._next_states, self._state_bytes
        send, log_sent, log_received = client.send, log.sent, log.received
        log_timer = self._timer_log.append

        first_turns = self._thinking.first_turns(games)
        sizes, has_reply = [states for _, states in first_turns], [False] * games
        think_starts = [clock()] * games
        timers = [
            (think_starts[game] + think_ns) << GAME_BITS | game
            for game, (think_ns, _) in enumerate(first_turns)
        ]
        heapify(timers)
        # With a learner, a game needs room for its states before it thinks. These wait for that.
        blocked = deque[tuple[int, int]]()  # each with its thinking
        if allowance:
            blocked.extend(enumerate(think_ns for think_ns, _ in first_turns))
            timers.clear()
        while not (is_stopping := should_stop()) or len(timers) + len(blocked) < games:
            while blocked and allowance and allowance.has_room():
                (game, think_ns), now = blocked.popleft(), clock()
                allowance.take(sizes[game])
                allowance.blocked.add(think_starts[game], now)
                think_starts[game] = now
                heappush(timers, (now + think_ns) << GAME_BITS | game)
            now = clock()
            burst_ends, waiting = now + LONGEST_BURST_NS, len(timers)
            while timers and timers[0] >> GAME_BITS <= now < burst_ends and not is_stopping:
                timer = heappop(timers)
                game = timer & GAME_MASK
                reply = client.reply(game) if has_reply[game] and not log.starts_episode else None
                states = next_states(game, reply)[: sizes[game] * state_bytes]
                now = clock()
                send(game, states)
                log_sent(game, think_starts[game], now, now)
                log_timer(timer >> GAME_BITS)
                log_timer(now)
            if len(timers) < waiting:
                client.flush()
            else:
                log.passed(now)
                self.idle_turns += len(timers) + len(blocked) == games
            if allowance and len(blocked) == games:
                allowance.wait()
                continue

            timeout_ns = _BLOCKED_POLL_NS if blocked else LONGEST_POLL_NS
            if timers and not is_stopping:
                timeout_ns = min(max((timers[0] >> GAME_BITS) - clock(), 0), timeout_ns)
            self.is_polling = True
            answered = client.poll(timeout_ns)
            self.is_polling = False
            # Workers with a core each would all take their replies up at once.
            received = clock()
            for game in answered:
                log_received(game, received)
                played, (think_ns, sizes[game]) = sizes[game], next(turns)
                think_starts[game], has_reply[game] = received, needs_replies
                if allowance:
                    allowance.played(played)
                    if blocked or not allowance.has_room():
                        blocked.append((game, think_ns))
                        continue
                    allowance.take(sizes[game])
                heappush(timers, (received + think_ns) << GAME_BITS | game)
        if allowance:
            for game, _ in blocked:
                allowance.blocked.add(think_starts[game], clock())

    def tables(self) -> tables.Tables:
        return {"timers": np.frombuffer(self._timer_log, tables.dtype_of(tables.TIMERS))}
