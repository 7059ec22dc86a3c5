"""An observer's end of `shm`."""

import os
import socket
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from bench.errors import PeerLost
from bench.host.semaphore import REORDERS_WRITES, Semaphore, memory_barrier
from bench.host.waiting import readable
from bench.wire.handshake import (
    Refused,
    ask_for_place,
    lost_agent,
)
from bench.wire.layout import Buffer
from bench.wire.shm_memory import Memory, lower_flags
from bench.wire.slots import Slots, row_views

_AGENT_CHECK_NS = 200_000_000  # how often a waiting observer looks whether the agent died


class ShmClient:
    def __init__(self, address: Any, observer: int, slots: Slots) -> None:
        self._sock = socket.socket(socket.AF_UNIX)
        try:
            self.place, fd, self._behind_ns = self._connect(address, observer)
        except BaseException:
            self.close()
            raise
        try:
            memory = Memory(fd, slots)
        finally:
            os.close(fd)
        own = slice(self.place * slots.games, (self.place + 1) * slots.games)
        self._slots, self._has_one_size = slots, slots.has_one_size
        self._states, self._replies = row_views(memory.states[own]), row_views(memory.replies[own])
        self._asked, self._answered = memory.asked[own].data, memory.answered[own].data
        self._arrived_ns, self._sizes = memory.arrived_ns[own].data, memory.sizes[own].data
        self._versions = memory.versions[own].data
        self._bell = Semaphore(memory.semaphores[1 + self.place])
        self.flush: Callable[[], Any] = Semaphore(memory.semaphores[0]).post
        self._wait, self._has_one_game = self._bell.wait, slots.games == 1
        self._is_plain = slots.has_one_size and not REORDERS_WRITES

    def send(self, game: int, states: bytes) -> None:
        if self._has_one_size:
            self._states[game][:] = states
        else:
            self._states[game][: len(states)] = states
            self._sizes[game] = len(states) // self._slots.state_bytes
        self._arrived_ns[game] = monotonic_ns() + self._behind_ns
        if REORDERS_WRITES:
            memory_barrier()
        self._asked[game] = True

    def poll(self, timeout_ns: int | None) -> list[int]:
        if timeout_ns is not None:
            self._bell.set_deadline(timeout_ns)
        # Without a timeout, the last deadline serves until it has passed, which saves setting one.
        if self._wait():
            if readable([self._sock], 0):
                raise PeerLost("the agent closed its connection")
            self._bell.set_deadline(_AGENT_CHECK_NS)
            return []
        if self._has_one_game:
            return [0]
        flags = self._answered.tobytes()
        if REORDERS_WRITES:
            memory_barrier()
        return lower_flags(self._answered, flags)

    def reply(self, game: int) -> Buffer:
        if self._has_one_size:
            return self._replies[game]
        return self._replies[game][: self._sizes[game] * self._slots.reply_bytes]

    def exchange(self, states: bytes) -> tuple[Buffer, int]:
        """With one game: send, and wait. Returns the reply, and the version of its weights."""
        if self._is_plain:  # what `send` would do; with cold caches, even a call counts
            self._states[0][:] = states
            self._arrived_ns[0] = monotonic_ns() + self._behind_ns
            self._asked[0] = True
        else:
            self.send(0, states)
        self.flush()
        if self._wait():
            while not self.poll(None):
                pass
        return self._replies[0] if self._is_plain else self.reply(0), self._versions[0]

    def close(self) -> None:
        """Also drops every view of the memory, which a traceback that holds us would keep."""
        self._sock.close()
        self.__dict__ = {"_sock": self._sock}

    def _connect(self, address: Any, observer: int) -> tuple[int, int, int]:
        """Returns our place, the memory's descriptor, and how far our clock is behind the agent's.

        That is 0 unless the two processes are in different time namespaces.
        """
        where, token = address
        try:
            self._sock.settimeout(None)
            self._sock.connect(where)
            before_ns = monotonic_ns()
            place, agent_ns, self.connection, fds = ask_for_place(self._sock, token, observer)
        except OSError as error:
            raise lost_agent(error) from error
        after_ns = monotonic_ns()
        if not fds:
            raise Refused("this process has too many open files to take the server's memory")
        return place, fds[0], 0 if before_ns <= agent_ns <= after_ns else agent_ns - after_ns
