"""The two ends of a transport. They know slots and bytes, and nothing of what the bytes mean."""

from dataclasses import dataclass
from typing import Any, Protocol

from bench.serving.layout import Buffer

Request = tuple[int, Buffer, int, int]  # slot, states, how many they are, and when it was read
Reply = tuple[int, Buffer]  # game, reply


@dataclass(frozen=True)
class Slots:
    """Game g of an agent's nth observer has slot n x games + g, and one request at a time."""

    observers: int
    games: int
    state_bytes: int
    reply_bytes: int
    most_states: int  # in one request


class Server(Protocol):
    address: Any  # all that a client needs to connect
    waited_ns: int  # time blocked in `poll` so far

    def poll(self, timeout_ns: int, enough: int = 1) -> list[Request]:
        """All that has arrived; states last until their slot is answered.

        Waits only while nothing has. A server may wait on until `enough` requests are there.
        """

    def reply(self, slots: list[int], rows: list[Buffer]) -> list[int]:
        """Send without blocking, and return the clock from just before each send."""

    def close(self) -> None: ...


class Client(Protocol):
    def send(self, game: int, states: bytes) -> None: ...

    def poll(self, timeout_ns: int | None) -> list[Reply]:
        """The replies that have arrived. With None, the process's watchdog is the deadline."""

    def close(self) -> None: ...
