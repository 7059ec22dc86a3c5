"""The batches that are on the device: gather one and submit it, and later answer and log it."""

import itertools
from collections import deque
from collections.abc import Callable

import numpy as np

from bench.devices.protocol import BufferPair, Device, Ticket
from bench.engine.batcher import Batch
from bench.engine.log import BatchLog
from bench.host.clock import Clock
from bench.wire.slots import FEWEST_FOR_NUMPY, SlotTable

SendReplies = Callable[[list[int], memoryview], list[int]]
_WAKE_UP_NS = 100_000  # how late the loop may be, when it has slept until a batch is to close


class _Running:
    """A batch on the device. Each pair of buffers has one of these, for batch after batch."""

    def __init__(self, buffer: int, pair: BufferPair) -> None:
        self.buffer, self.states, self.replies = buffer, pair.states, pair.replies
        self.batch: Batch = ([], 0, 0)
        self.ticket: Ticket = None
        self.closed_ns = self.gathered_ns = self.submitted_ns = 0
        self.waited_ns = self.read_beside_ns = 0


class Pipeline:
    """Holds one batch for each of the device's pairs of buffers. They finish in order."""

    def __init__(
        self, table: SlotTable, device: Device, send: SendReplies, log: BatchLog, clock: Clock
    ) -> None:
        self._table, self._device, self._send = table, device, send
        self._log, self._clock = log, clock
        self._most_states, self._reply_bytes = table.slots.most_states, table.slots.reply_bytes
        self._runs_in_place = device.adopt(table.states)
        self._row_bytes, self._row_length = table.rows.data.cast("B"), table.rows[0].nbytes
        self._turns = itertools.cycle([_Running(*each) for each in enumerate(device.buffers)])
        self.running: deque[_Running] = deque()
        self.depth = len(device.buffers)
        # What the last batches took, from which `needed_at_ns` predicts.
        self._forward_ns: dict[int, int] = {}
        self._last_forward_ns = self._last_end_ns = 0

    def start(self, batch: Batch, closed_ns: int, waited_ns: int, read_beside_ns: int = 0) -> None:
        slots, states, _ = batch
        slots.sort()
        own, first, count = next(self._turns), slots[0], len(slots)
        are_full = states == count * self._most_states
        if slots[-1] + 1 - first == count:  # they lie side by side
            length = self._row_length
            self._log.add_requests(self._row_bytes[first * length : (first + count) * length])
            is_in_place = self._runs_in_place and (are_full or count == 1)
        else:
            self._log_scattered(slots)
            is_in_place = False
        if not is_in_place:
            self._gather(slots, are_full, own.states)
        own.gathered_ns = self._clock()
        in_place_at = first * self._most_states if is_in_place else None
        own.ticket = self._device.submit(own.buffer, states, in_place_at)
        own.submitted_ns, own.closed_ns, own.batch = self._clock(), closed_ns, batch
        own.waited_ns, own.read_beside_ns = waited_ns, read_beside_ns
        self.running.append(own)

    def answer_oldest(self) -> int:
        """Waits for it, if need be. Returns how many requests it held."""
        own, clock, log = self.running.popleft(), self._clock, self._log
        slots, states, reason = own.batch
        # With one buffer, the agent does nothing else between submitting and waiting.
        awaited_ns = clock() if self.depth > 1 else own.submitted_ns
        start_ns, end_ns = self._device.wait(own.ticket)
        ready_ns = clock()
        log.add_replied(self._send(slots, own.replies[: states * self._reply_bytes]))
        row = log.batches.pack(
            own.closed_ns,
            start_ns,
            end_ns,
            ready_ns,
            clock(),
            own.waited_ns,
            len(slots),
            states,
            0,  # the log fills in the padding
            reason,
            own.gathered_ns,
            own.submitted_ns,
            awaited_ns,
            own.read_beside_ns,
        )
        log.batches.write(row)
        if self.depth > 1:
            self._forward_ns[states] = self._last_forward_ns = end_ns - start_ns
            self._last_end_ns = end_ns
        return len(slots)

    def oldest_is_ready(self) -> bool:
        return self._device.ready(self.running[0].ticket)

    def patience_ns(self) -> int:
        """How long the loop may sleep before it asks `oldest_is_ready` again."""
        return self._device.patience_ns(self.running[0].ticket)

    def needed_at_ns(self) -> int:
        """When to close the next batch, so that it is there just as the running one ends."""
        running = self.running[0]
        _, states, _ = running.batch
        forward_ns = self._forward_ns.get(states, self._last_forward_ns)
        end_ns = max(running.gathered_ns, self._last_end_ns) + forward_ns
        lead_ns = (running.submitted_ns - running.closed_ns) * 3 // 2 + _WAKE_UP_NS
        return end_ns - lead_ns

    def _log_scattered(self, slots: list[int]) -> None:
        if len(slots) >= FEWEST_FOR_NUMPY:
            self._log.add_requests(self._table.rows.take(slots, 0).data)
            return
        add, rows, length = self._log.add_requests, self._row_bytes, self._row_length
        for slot in slots:
            add(rows[slot * length : (slot + 1) * length])

    def _gather(self, slots: list[int], are_full: bool, buffer: memoryview) -> None:
        table = self._table
        if are_full and len(slots) >= FEWEST_FOR_NUMPY:
            target = np.ndarray((len(slots), table.slots.request_bytes), np.uint8, buffer)
            table.states.take(slots, 0, target, "clip")  # the default mode would copy twice
            return
        start, views, sizes, state_bytes = 0, table.views, table.sizes, table.slots.state_bytes
        for slot in slots:
            length = sizes[slot] * state_bytes
            buffer[start : start + length] = views[slot][:length]
            start += length
