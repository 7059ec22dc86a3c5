"""An observer's end of `shm`, with any number of games."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import numpy as np

from bench.errors import PeerLost
from bench.host.semaphore import REORDERS_WRITES, Semaphore, memory_barrier
from bench.host.waiting import readable
from bench.wire.frames import FEWEST_FOR_NUMPY, HEADER, LONGEST_HOLD
from bench.wire.handshake import Joined, read_to_end
from bench.wire.layout import Buffer
from bench.wire.shm_memory import lower_flags, map_for_client, raise_flags
from bench.wire.slots import Slots, row_views

AGENT_CHECK_NS = 200_000_000  # how often a waiting client looks whether the agent died


class ShmClient:
    def __init__(self, joined: Joined, slots: Slots) -> None:
        self._sock, self.index, fds, self._behind_ns = joined
        agent, memory = map_for_client(fds, slots)
        own = slots.of(self.index)
        self._slots, self._has_one_size = slots, slots.has_one_size
        self._states, self._replies = row_views(memory.states[own]), row_views(memory.replies[own])
        self._asked, self._answered = memory.asked[own].data, memory.answered[own].data
        self._numbers, self._counts, self._sent_ns, self._answered_numbers, self._is_dropped = (
            memory.headers[name][own].data
            for name in ("number", "count", "sent_ns", "answered_number", "is_dropped")
        )
        self._semaphore, self._post = Semaphore(memory.semaphores[self.index]), agent.post
        self._mapped = agent, memory
        self._all_numbers, self._all_sent_ns = (
            memory.headers[own][n] for n in ("number", "sent_ns")
        )
        self._all_asked, self._all_games = memory.asked[own], np.arange(slots.games)
        self._held: list[int] = []  # games whose states are in place, but not yet announced
        self._most_held = max(LONGEST_HOLD // slots.request_bytes, 1) if slots.games > 1 else 1
        self._announces_at_once = self._most_held == 1 and not REORDERS_WRITES
        self.flush: Callable[[], Any] = self._post if self._announces_at_once else self._flush
        self._wait, self._has_one_game = self._semaphore.wait, slots.games == 1

    def send(self, game: int, states: bytes) -> None:
        if self._has_one_size:
            self._states[game][:] = states
        else:
            self._states[game][: len(states)] = states
            self._counts[game] = len(states) // self._slots.state_bytes
        if self._announces_at_once:
            self._numbers[game] += 1
            self._sent_ns[game] = monotonic_ns() + self._behind_ns
            self._asked[game] = 1
        else:
            self._held.append(game)
            if len(self._held) == self._most_held:
                self._announce()

    def _flush(self) -> None:
        if self._held:
            self._announce()
        self._post()

    def poll(self, timeout_ns: int | None) -> list[int]:
        if timeout_ns is not None:
            self._semaphore.set_deadline(timeout_ns)
        # Without a timeout, the last deadline serves until it has passed, which saves setting one.
        if self._wait() or self._is_dropped[0]:
            if readable([self._sock], 0):
                reason = read_to_end(self._sock)[HEADER.size :].decode(errors="replace")
                raise PeerLost(reason or "the agent closed its connection")
            self._semaphore.set_deadline(AGENT_CHECK_NS)
            return []
        if self._has_one_game:
            return [0] if self._answered_numbers[0] == self._numbers[0] else []
        flags = self._answered.tobytes()
        if REORDERS_WRITES:
            memory_barrier()
        return lower_flags(self._answered, flags)

    def reply(self, game: int) -> Buffer:
        if self._has_one_size:
            return self._replies[game]
        return self._replies[game][: self._counts[game] * self._slots.reply_bytes]

    def _announce(self) -> None:
        """Write the headers of the held requests, and then raise their flags."""
        held, now_ns = self._held, monotonic_ns() + self._behind_ns
        self._held, numbers, sent_ns, asked = [], self._numbers, self._sent_ns, self._asked
        if is_all := len(held) == len(asked) >= FEWEST_FOR_NUMPY:
            self._all_numbers += 1
            self._all_sent_ns.fill(now_ns)
        else:
            for game in held:
                numbers[game] += 1
                sent_ns[game] = now_ns
        if REORDERS_WRITES:
            memory_barrier()
        if is_all:
            raise_flags(self._all_asked, self._all_games)
        else:
            for game in held:
                asked[game] = 1

    def close(self) -> None:
        self._sock.close()
