"""`--transport rpc`: each request is a torch RPC call, carrying bytes, to a plain function."""

import functools
import queue
from collections import deque
from typing import Any

import torch
from torch.distributed import rpc

from bench.errors import PeerLost
from bench.host.clock import Clock
from bench.host.waiting import get_within
from bench.wire.handshake import Address
from bench.wire.layout import Buffer
from bench.wire.slots import Slots, SlotTable

_server: "RpcServer"


@rpc.functions.async_execution
def _request(slot: int, states: bytes) -> torch.futures.Future[bytes]:
    return _server.enqueue(slot, states)


class RpcServer:
    """One to a process. RPC's threads only enqueue: a handler that blocked would cap the batch."""

    def __init__(self, slots: Slots, clock: Clock) -> None:
        global _server
        self.address = Address(rpc.get_worker_info().name, token=b"")
        self.waiter, self.waited_ns, self.may_yield = self, 0, False
        self._clock, self._slots = clock, slots
        self.table = SlotTable(slots)
        self._futures: list[Any] = [None] * slots.count
        self._arrived: deque[int] = deque()
        self._wake_at = 0  # the number of requests that the sleeping loop asked for
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        _server = self

    def enqueue(self, slot: int, states: bytes) -> torch.futures.Future[bytes]:
        table, length = self.table, len(states)
        table.read_ns[slot], table.sizes[slot] = self._clock(), length // self._slots.state_bytes
        table.views[slot][:length] = states
        future: torch.futures.Future[bytes] = torch.futures.Future()
        self._futures[slot] = future
        self._arrived.append(slot)
        if 0 < self._wake_at <= len(self._arrived):
            self._wake_at = 0
            self._wake_ups.put(None)
        return future

    def wait(self, timeout_ns: int, enough: int = 1) -> None:
        if timeout_ns:
            # Set before looking, so that no request slips between. A stale wake-up does no harm.
            self._wake_at = enough
            if len(self._arrived) < enough:
                before = self._clock()
                try:  # noqa: SIM105
                    get_within(self._wake_ups, timeout_ns)
                except queue.Empty:
                    pass
                self.waited_ns += self._clock() - before
            self._wake_at = 0

    def take(self) -> list[int]:
        arrived = self._arrived
        return [arrived.popleft() for _ in range(len(arrived))]

    def wake(self) -> None:
        self._wake_ups.put(None)

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        stamps, start = [], 0
        for slot in slots:
            end = start + self.table.sizes[slot] * self._slots.reply_bytes
            # A copy, since RPC sends later and the device reuses its buffer.
            reply, future, start = bytes(replies[start:end]), self._futures[slot], end
            stamps.append(self._clock())
            future.set_result(reply)
        return stamps

    def close(self) -> None:
        pass  # the connections are the RPC group's


class RpcClient:
    def __init__(self, address: Address, observer: int, slots: Slots) -> None:
        self._agent = rpc.get_worker_info(address.where)
        self._first_slot, self._one_game = observer * slots.games, slots.games == 1
        self._only: Any = None
        self._replies = [b""] * slots.games
        self._done: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()

    def send(self, game: int, states: bytes) -> None:
        future = rpc.rpc_async(self._agent, _request, (self._first_slot + game, states), timeout=0)
        if self._one_game:
            self._only = future  # waiting on it directly saves a hop between threads
        else:
            self._watch(game, future)

    def flush(self) -> None:
        pass  # each request is a call of its own

    def poll(self, timeout_ns: int | None) -> list[int]:
        only, self._only = self._only, None
        try:
            if only is not None:
                if timeout_ns is None:
                    self._replies[0] = only.wait()
                    return [0]
                self._watch(0, only)
            done = [get_within(self._done, timeout_ns)]
            done += [self._done.get() for _ in range(self._done.qsize())]
            for game, future in done:
                self._replies[game] = future.value()
            return [game for game, _ in done]
        except queue.Empty:
            return []
        except RuntimeError as error:
            raise PeerLost(f"cannot reach the agent: {error}") from None

    def reply(self, game: int) -> Buffer:
        return self._replies[game]

    def close(self) -> None:
        pass  # the connections are the RPC group's

    def _watch(self, game: int, future: Any) -> None:
        future.add_done_callback(functools.partial(self._arrive, game))

    def _arrive(self, game: int, future: Any) -> None:
        self._done.put((game, future))
