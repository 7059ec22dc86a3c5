"""The learner's connections. A thread serves them, so that no observer waits for a step to end."""

import contextlib
import socket
import threading
from functools import partial

from bench.host.network import is_loopback
from bench.host.shared_file import SharedFile
from bench.host.waiting import readable
from bench.learner.queue import TrainingQueue
from bench.plan.settings import Point
from bench.wire import learner_link
from bench.wire.handshake import Acceptor, Listener, set_tcp_options
from bench.wire.learner_link import FETCH, LOADED, PLAYED, TO_LEARNER


class Hub:
    """Its peers are the observers, and then the agents, by their index."""

    def __init__(self, point: Point, host: str) -> None:
        listener = Listener.on_this_host() if is_loopback(host) else Listener.on_port(host)
        self.address, self.queue = listener.address, TrainingQueue(point)
        self._observers, peers = point.observers, point.observers + len(point.agent_names)
        self._agents = range(self._observers, peers)
        # The model's runners that have fetched the last version that they were told of. Telling
        # one that is busy elsewhere of every version would fill its socket.
        self._listening = set(self._agents or range(self._observers))
        self._loading: set[int] = set()  # the agents that do not serve the newest version yet
        self._version = self._unreleased = 0
        self._weights: SharedFile | None = None
        self._peers: dict[int, socket.socket] = {}
        self._changed, self._is_stopping = threading.Condition(), False
        self._error: Exception | None = None
        serve = partial(self._serve, Acceptor(listener, peers), peers)
        threading.Thread(target=serve, name="hub", daemon=True).start()

    def next_batch(self) -> int:
        """Wait for the next step's states. Returns how many they are, or 0 after `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopping or self.queue.next_batch())
            if self._error:
                raise self._error
            states = 0 if self._is_stopping else self.queue.next_batch()
            self.queue.take(states)
            return states

    def publish(self, weights: SharedFile | None, states: int) -> None:
        """Announce the weights of a step on those states.

        Like `Server.update`, it returns once the agents serve them. A step that only waits has
        none, and its time stands for all that a learner does, so that returns at once.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopping or not self._loading)
            self._version, self._weights, self._unreleased = self._version + 1, weights, states
            self._loading = set(self._agents)
            for peer in self._listening:
                self._tell(peer)
            self._listening = set()
            self._release_if_served()
            self._changed.wait_for(lambda: self._is_stopping or not (weights and self._loading))

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def _serve(self, acceptor: Acceptor, peers: int) -> None:
        try:
            while len(acceptor.accepted) < peers:
                acceptor.accept_next(None)
            acceptor.close()
            for sock in acceptor.accepted.values():
                sock.setblocking(True)
                if sock.family != socket.AF_UNIX:
                    set_tcp_options(sock, None)
            with self._changed:
                self._peers = acceptor.accepted
                self._grant()
            # A peer that dies is reported by its supervisor.
            with contextlib.suppress(ConnectionError):
                self._read_until_closed()
        except Exception as error:
            self._error = error
            self.stop()

    def _read_until_closed(self) -> None:
        index_of = {sock: peer for peer, sock in self._peers.items()}
        while True:
            for sock in readable(index_of, -1):
                frame = sock.recv(TO_LEARNER.size, socket.MSG_WAITALL)
                if len(frame) < TO_LEARNER.size:
                    return
                with self._changed:
                    self._handle(index_of[sock], *TO_LEARNER.unpack(frame))

    def _handle(self, peer: int, kind: int, number: int) -> None:
        if kind == PLAYED:
            self.queue.add(peer, number)
            self._grant()
            if self.queue.next_batch():
                self._changed.notify()
        elif kind == FETCH:
            sock = self._peers[peer]
            learner_link.send_weights(sock, self._allowed(peer), self._version, self._weights)
            self._listening.add(peer)
        elif kind == LOADED:
            self._loading.discard(peer)
            self._release_if_served()

    def _release_if_served(self) -> None:
        if not self._loading:
            self.queue.release(self._unreleased)
            self._grant()
            self._changed.notify()

    def _grant(self) -> None:
        for observer in self.queue.grant():
            self._tell(observer)

    def _tell(self, peer: int) -> None:
        with contextlib.suppress(ConnectionError):
            learner_link.tell(self._peers[peer], self._allowed(peer), self._version)

    def _allowed(self, peer: int) -> int:
        return self.queue.allowed[peer] if peer < self._observers else 0
