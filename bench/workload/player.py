"""An observer's own games, played in a closed loop or on the schedule of an open one."""

from collections import deque

from bench.host.clock import Clock
from bench.wire.layout import Buffer
from bench.wire.transport import ClientEnd
from bench.workload.allowance import Allowance
from bench.workload.arrivals import Schedule
from bench.workload.games import NextStates
from bench.workload.request_log import RequestLog

_LONGEST_POLL_NS = 20_000_000


class Player:
    """Each loop plays until another thread sets `should_stop`."""

    def __init__(
        self, client: ClientEnd, log: RequestLog, clock: Clock, next_states: NextStates, games: int
    ) -> None:
        self._client, self._log, self._clock = client, log, clock
        self._next_states, self._games = next_states, games
        self.should_stop = self.is_polling = False
        self.idle_turns = self.never_sent = 0

    def closed_loop(self, repeats_states: bool) -> None:
        """With `repeats_states`, a game's next states take no time, and are always the same."""
        client, log, clock, next_states = self._client, self._log, self._clock, self._next_states
        playing = self._games
        for game in range(playing):
            self._think_and_send(game, clock(), None)
        if repeats_states:
            self._resend_until_stopped([next_states(game, None) for game in range(playing)])
        while playing:
            self.is_polling = True
            games = client.poll(None)
            self.is_polling = False
            for game in games:
                # A reply counts as received only now, once the games before it had their turn.
                received = clock()
                log.received(game, received)
                if self.should_stop:
                    playing -= 1
                else:
                    reply = None if log.starts_episode else client.reply(game)
                    self._think_and_send(game, received, reply)

    def loop_for_learner(self, allowance: Allowance, state_bytes: int, thinks: bool) -> None:
        """A closed loop in which a game goes on only if the learner has room for its states."""
        client, log, clock = self._client, self._log, self._clock
        sizes = [0] * self._games  # of each game's last request
        blocked = deque((game, clock()) for game in range(self._games))  # and since when

        def play(game: int, think_start: int) -> None:
            reply = client.reply(game) if sizes[game] and not log.starts_episode else None
            states = self._next_states(game, reply)
            sent = clock()
            client.send(game, states)
            if thinks:  # otherwise, all that are ready share one flush
                client.flush()
            log.sent(game, think_start, sent, sent)
            sizes[game] = len(states) // state_bytes
            allowance.take(sizes[game])

        while not self.should_stop or len(blocked) < self._games:
            while blocked and not self.should_stop and allowance.has_room():
                (game, since), now = blocked.popleft(), clock()
                allowance.blocked.add(since, now)
                play(game, now)
            if len(blocked) == self._games:
                allowance.wait()
                log.passed(clock())
                self.idle_turns += 1
                continue
            client.flush()
            self.is_polling = True
            games = client.poll(None)
            self.is_polling = False
            for game in games:
                received = clock()
                log.received(game, received)
                allowance.played(sizes[game])
                if blocked or self.should_stop or not allowance.has_room():
                    blocked.append((game, received))
                else:
                    play(game, received)
        for _, since in blocked:
            allowance.blocked.add(since, clock())

    def _think_and_send(self, game: int, think_start: int, reply: Buffer | None) -> None:
        states = self._next_states(game, reply)
        sent = self._clock()
        self._client.send(game, states)
        self._client.flush()
        self._log.sent(game, think_start, sent, sent)

    def _resend_until_stopped(self, states: list[bytes]) -> None:
        """With no thinking to hold a request back, all that are ready can share one flush."""
        send, flush, poll = self._client.send, self._client.flush, self._client.poll
        clock, log_resent = self._clock, self._log.resent
        self.is_polling = True
        while not self.should_stop:
            if games := poll(None):
                stamps = []
                for game in games:
                    stamps.append(clock())
                    send(game, states[game])
                flush()
                log_resent(games, stamps)
        self._log.end_bulk()

    def open_loop(self, schedule: Schedule) -> None:
        client, log, clock, games = self._client, self._log, self._clock, self._games
        free = list(reversed(range(games)))
        has_reply = [False] * games
        stopped_ns = None
        while stopped_ns is None or len(free) < games:
            now = clock()
            if self.should_stop and stopped_ns is None:
                stopped_ns = now
            timeout_ns = _LONGEST_POLL_NS
            if free and stopped_ns is None:
                if schedule.next_ns <= now:
                    game = free.pop()
                    is_new = log.starts_episode or not has_reply[game]
                    reply = None if is_new else client.reply(game)
                    states = self._next_states(game, reply)
                    sent = clock()
                    client.send(game, states)
                    client.flush()
                    # A request's own thinking is no part of its latency.
                    log.sent(game, now, schedule.next_ns + sent - now, sent)
                    schedule.advance()
                    continue
                timeout_ns = min(schedule.next_ns - now, timeout_ns)
            log.passed(now)
            self.idle_turns += len(free) == games
            self.is_polling = True
            for game in client.poll(timeout_ns):
                has_reply[game] = True
                log.received(game, clock())
                free.append(game)
            self.is_polling = False
        self.never_sent = schedule.count_due(stopped_ns)
