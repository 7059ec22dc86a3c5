"""What `server.client()` returns. Nothing here imports torch."""

import os
import weakref
from typing import Any

from bench.client.connection import Connection, ConnectionInfo
from bench.client.infer import Infer

_clients: "weakref.WeakValueDictionary[int, Client]" = weakref.WeakValueDictionary()


class Client(Infer):
    """`client(state)` returns the model's reply, and `client.many(states)` a list of them.

    It takes one of the server's slots at its first call, and keeps that until it is closed or
    dropped, or its process ends. A copy that was pickled or forked is a client of its own.
    """

    def __init__(self, info: ConnectionInfo) -> None:
        connection = Connection(info)
        self._info, self._connection = info, connection
        signature, most_states = info.signature, info.slots.most_states
        super().__init__(
            signature, most_states, connection.exchange, None, connection.version, info.adapter
        )
        _clients[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._info,)

    def close(self) -> None:
        """Give up the slot, so that no batch waits for this client. Its next call joins again."""
        self._leave(wait=True)

    def _leave(self, wait: bool) -> None:
        if self._turn.acquire(wait):
            try:
                self._connection.close()
            finally:
                self._turn.release()
                self._wake_others()


def release_idle_clients(info: ConnectionInfo) -> None:
    """They would keep a closed server's memory until their next call."""
    for client in _living():
        if client._info.addresses == info.addresses:
            client._leave(wait=False)


def _living() -> list[Client]:
    """Unlike a loop over a weak set, this is safe while another thread makes a client."""
    return [client for reference in _clients.valuerefs() if (client := reference())]


def _after_fork() -> None:
    """The slots stay the parent's, and a lock may be held by a thread that the child lacks."""
    for client in _living():
        client._connection.close()
        Client.__init__(client, client._info)


os.register_at_fork(after_in_child=_after_fork)
