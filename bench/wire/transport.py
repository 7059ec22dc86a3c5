"""The two ends of a transport. They know slots and bytes, and nothing of what the bytes mean."""

from typing import Protocol

from bench.wire.handshake import Address
from bench.wire.layout import Buffer
from bench.wire.slots import SlotTable


class AgentEnd(Protocol):
    address: Address
    table: SlotTable
    version: int  # of the weights, for the replies' headers
    waited_ns: int  # time asleep in `poll` so far
    may_yield: bool  # whether `poll` may begin a wait by yielding the core, with Python's lock held

    def poll(self, timeout_ns: int, enough: int = 1) -> list[int]:
        """The slots whose requests have arrived, oldest first.

        It sleeps only while none has. It may sleep on until `enough` have, and may wake early.
        """

    def wake(self) -> None:
        """End the sleep of `poll`, from any thread."""

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        """Answer these slots, in rising order. Their replies lie one after another.

        Never blocks. Returns, for each, the clock from just before it was sent.
        """

    def close(self) -> None: ...


class ClientEnd(Protocol):
    def send(self, game: int, states: bytes) -> None:
        """The agent may not notice the request before `flush`."""

    def flush(self) -> None:
        """Call this before any thinking or waiting."""

    def poll(self, timeout_ns: int | None) -> list[int]:
        """The games whose replies have arrived. It may return early, with none.

        With None, the process's watchdog is the deadline.
        """

    def reply(self, game: int) -> Buffer:
        """Valid until that game's next `send`."""

    def close(self) -> None: ...
