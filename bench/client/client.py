"""What `server.client()` returns. Nothing here imports torch."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from bench.client.codec import Codec
from bench.client.connection import ConnectionInfo
from bench.client.infer import Infer
from bench.errors import BadInput, BenchError, ServerClosed, Stop
from bench.wire.layout import Buffer

_LONGEST_NAME = 200
# Weak dictionaries would run Python code whenever a client is dropped, and Python ignores a signal
# handler's exception there. So this module uses plain references.
_clients: set["weakref.ref[Client]"] = set()


class Client(Infer):
    """An `infer` for one of a server's models.

    It takes one of the model's slots at its first call, and keeps that until it is closed or
    dropped, or its process ends. A copy that was pickled or forked is a client of its own.
    """

    def __init__(self, info: ConnectionInfo, name: str, sealed: bytes | None = None) -> None:
        self._connection = info.connection(checked_name(name), sealed)
        super().__init__(self._connection)
        self._was_told_closed = False
        self._family = _Family(self, name)
        self._kept: dict[str, Client] = {}  # by its family's keeper
        _clients.add(weakref.ref(self, _clients.discard))

    def __reduce__(self) -> tuple[Any, ...]:
        own = self._connection
        return Client, (own.info, own.name, own.sealed)

    def using(self, name: str) -> "Client":
        """The client of another model of the same server. It is the same one each time."""
        family = self._family
        keeper = family.keeper(self)
        if (other := family.get(checked_name(name))) is None:
            try:
                other = Client(self._connection.info, name)
            except ServerClosed as error:
                raise self._error_for(error) from None
            keeper._forget_ended()
            other = family.adopt(other, name)
        if other is not keeper:
            keeper._kept[name] = other
        return other

    def close(self) -> None:
        """Give up the slot, and those of the clients from `using`. A next call joins again."""
        for client in (self, *self._kept.values()):
            client._turns.abandon(client._connection.close, wait_s=-1)

    def _forget_ended(self) -> None:
        """A league's models come and go, and a client would keep a removed one's memory."""
        for name, other in list(self._kept.items()):
            if other._turns.in_turn(other._close_if_ended):
                self._kept.pop(name, None)

    def _close_if_ended(self) -> bool:
        if has_ended := self._turns.is_idle() and self._connection.has_ended():
            self._connection.close()
        return has_ended

    def _encode(self, encode: Callable[[Codec], Buffer]) -> tuple[Buffer, Codec]:
        """A state that does not fit may be meant for a newer model of this name."""
        try:
            return super()._encode(encode)
        except BadInput:
            if self._turns.in_turn(self._connection.has_ended):
                self._connection.look_up()
        return super()._encode(encode)

    def _error_for(self, outcome: BenchError) -> BaseException:
        """A worker that catches `Exception` in a loop must end too."""
        if isinstance(outcome, ServerClosed):
            was_told, self._was_told_closed = self._was_told_closed, True
            if was_told:
                return Stop(*outcome.args)
        return super()._error_for(outcome)


class _Family:
    """The clients that `using` connects. The first of them keeps the others alive.

    If they kept each other, their slots would stay taken until the next garbage collection.
    """

    def __init__(self, first: Client, name: str) -> None:
        self._keeper = weakref.ref(first)
        self._members = {name: self._keeper}

    def keeper(self, successor: Client) -> Client:
        if (keeper := self._keeper()) is None:
            keeper, self._keeper = successor, weakref.ref(successor)
        return keeper

    def get(self, name: str) -> Client | None:
        reference = self._members.get(name)
        return reference() if reference else None

    def adopt(self, client: Client, name: str) -> Client:
        """Returns the member of that name, which another thread may just have made."""
        for known, reference in list(self._members.items()):
            if reference() is None:
                self._members.pop(known, None)
        client._family = self
        return self._members.setdefault(name, weakref.ref(client))() or client


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise BadInput(
            f"a model's name is a str of 1 to {_LONGEST_NAME} printable characters, not "
            f"{repr(name)[:_LONGEST_NAME]}"
        )
    return str(name)


def release_idle_clients(info: ConnectionInfo) -> None:
    """They would keep a closed server's memory until their next call."""
    for client in _living():
        if client._connection.info.addresses == info.addresses:
            client._turns.in_turn(client._close_if_ended)


def _living() -> list[Client]:
    return [client for reference in _clients.copy() if (client := reference())]


def _after_fork() -> None:
    """The slots stay the parent's, and a lock may be held by a thread that the child lacks."""
    for client in _living():
        client._connection.close()
        Infer.__init__(client, client._connection)


os.register_at_fork(after_in_child=_after_fork)
