"""The batches that are on the device: gather one and submit it, and later answer and log it."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from bench.devices.protocol import Device, Ticket
from bench.engine.batcher import Batch, Batcher
from bench.engine.log import BatchLog
from bench.errors import MODELS_FAILURES
from bench.host.clock import Clock
from bench.store.tables import BATCHES
from bench.wire.slots import FEWEST_FOR_NUMPY, SlotTable

SendReplies = Callable[[list[int], memoryview], list[int]]
_WAKE_UP_NS = 100_000  # how late the loop may be, when it has slept until a batch is to close


class Lane:
    """One model, and the way of its requests. Lanes take turns on the device.

    A model may change its input. So if a batch may have to run again, `in_place` must be False.
    """

    def __init__(
        self,
        device: Device,
        table: SlotTable,
        batcher: Batcher,
        send: SendReplies,
        in_place: bool = True,
    ) -> None:
        self.device, self.table, self.batcher, self.send = device, table, batcher, send
        self.version = 0  # of the weights
        self.most_states, self.reply_bytes = table.slots.most_states, table.slots.reply_bytes
        self.runs_in_place = in_place and device.adopt(table.states)
        self.replies = [pair.replies for pair in device.buffers]
        self._rows, self._row_length = table.rows.data.cast("B"), table.rows[0].nbytes
        # What its last batches took, from which `needed_at_ns` predicts.
        self.forward_ns: dict[int, int] = {}
        self.last_forward_ns = 0

    def rows_of(self, slots: list[int]) -> bytes:
        """A copy of those rows of the table. The slots are in rising order."""
        rows, length, first = self._rows, self._row_length, slots[0]
        if slots[-1] + 1 - first == len(slots):  # they lie side by side
            return rows[first * length : (first + len(slots)) * length].tobytes()
        if len(slots) >= FEWEST_FOR_NUMPY:
            return self.table.rows.take(slots, 0).tobytes()
        return b"".join([rows[slot * length : (slot + 1) * length] for slot in slots])


class _Running:
    """A batch on the device. Each pair of buffers has one of these, for batch after batch."""

    def __init__(self, buffer: int) -> None:
        self.buffer = buffer
        self.batch: Batch = ([], 0, 0, 0)
        self.ticket: Ticket = None
        self.requests = b""  # their rows for the log
        self.closed_ns = self.gathered_ns = self.submitted_ns = 0
        self.waited_ns = self.read_during_forward_ns = 0


def _raise(batch: Batch, error: BaseException) -> NoReturn:
    raise error


class Pipeline:
    """Holds up to `depth` batches, of any lanes. They finish in order."""

    def __init__(self, depth: int, log: BatchLog, clock: Clock) -> None:
        self.lanes: dict[int, Lane] = {}  # by their model's number
        self.running: deque[_Running] = deque()
        self.depth, self._log, self._clock = depth, log, clock
        # Gets a batch for which the model raised. Its requests are neither answered nor released.
        self.on_failure: Callable[[Batch, BaseException], None] = _raise
        self._turns = itertools.cycle(map(_Running, range(depth)))
        self.answered = 0  # batches so far
        self._last_end_ns = self._last_done_ns = 0

    def set_version(self, version: int) -> None:
        for lane in self.lanes.values():
            lane.version = version

    def start(
        self, batch: Batch, closed_ns: int, waited_ns: int, read_during_forward_ns: int = 0
    ) -> None:
        """After a failure, finish the running batches before you start another."""
        slots, states, _, model = batch
        slots.sort()
        own, lane, first, count = next(self._turns), self.lanes[model], slots[0], len(slots)
        are_full, in_place_at = states == count * lane.most_states, None
        if lane.runs_in_place and slots[-1] + 1 - first == count and (are_full or count == 1):
            in_place_at = first * lane.most_states
        else:
            _gather(lane.table, slots, are_full, lane.device.buffers[own.buffer].states)
        own.requests = lane.rows_of(slots)  # now, since a reply lets RPC's threads fill its slot
        own.gathered_ns = self._clock()
        try:
            own.ticket = lane.device.submit(own.buffer, states, in_place_at)
        except MODELS_FAILURES as error:
            self.on_failure(batch, error)
            return
        own.submitted_ns, own.closed_ns, own.batch = self._clock(), closed_ns, batch
        own.waited_ns, own.read_during_forward_ns = waited_ns, read_during_forward_ns
        self.running.append(own)

    def answer_oldest(self) -> None:
        """Waits for it, if need be."""
        own, clock, log = self.running.popleft(), self._clock, self._log
        slots, states, reason, model = own.batch
        lane = self.lanes[model]
        # With one buffer, the agent does nothing else between submitting and waiting.
        awaited_ns = clock() if self.depth > 1 else own.submitted_ns
        try:
            start_ns, end_ns = lane.device.wait(own.ticket)
        except MODELS_FAILURES as error:
            self.on_failure(own.batch, error)
            return
        ready_ns = clock()
        replied_ns = lane.send(slots, lane.replies[own.buffer][: states * lane.reply_bytes])
        log.add_requests(own.requests)
        log.add_replied(replied_ns)
        done_ns = clock()
        row = log.batches.pack(
            own.closed_ns,
            start_ns,
            end_ns,
            ready_ns,
            done_ns,
            own.waited_ns,
            len(slots),
            states,
            0,  # the log fills in the padding
            reason,
            own.gathered_ns,
            own.submitted_ns,
            awaited_ns,
            own.read_during_forward_ns,
            model,
            lane.version,
            False,
        )
        log.batches.write(row)
        self.answered += 1
        began_ns = own.closed_ns
        if self.depth > 1:
            lane.forward_ns[states] = lane.last_forward_ns = end_ns - start_ns
            began_ns = max(began_ns, self._last_done_ns)
            self._last_end_ns, self._last_done_ns = end_ns, done_ns
        lane.batcher.release(slots, done_ns, done_ns - began_ns)

    def answer_by_hand(
        self, batch: Batch, start_ns: int, send: Callable[[], list[int]], has_failed: bool
    ) -> None:
        """Reply to and log a batch that was tried outside the pipeline, from `start_ns` on."""
        slots, states, reason, model = batch
        lane, end_ns = self.lanes[model], self._clock()
        self._log.add_requests(lane.rows_of(slots))
        self._log.add_replied(send())
        row = dict.fromkeys(("closed", "gathered", "forward_start"), start_ns)
        row |= dict.fromkeys(("submitted", "awaited", "forward_end", "ready"), end_ns)
        row |= {"done": self._clock(), "requests": len(slots), "states": states, "reason": reason}
        row |= {"model": model, "version": lane.version, "failed": has_failed}
        self._log.batches.add(*(row.get(column, 0) for column in BATCHES))
        lane.batcher.release(slots, row["done"], lane.batcher.batch_ns)

    def finish(self) -> None:
        while self.running:
            self.answer_oldest()

    def oldest_is_ready(self) -> bool:
        oldest = self.running[0]
        return self.lanes[oldest.batch[3]].device.ready(oldest.ticket)

    def patience_ns(self) -> int:
        """How long the loop may sleep before it asks `oldest_is_ready` again."""
        oldest = self.running[0]
        return self.lanes[oldest.batch[3]].device.patience_ns(oldest.ticket)

    def needed_at_ns(self) -> int:
        """When to close the next batch, so that it is there just as the running one ends."""
        running = self.running[0]
        _, states, _, model = running.batch
        lane = self.lanes[model]
        forward_ns = lane.forward_ns.get(states, lane.last_forward_ns)
        end_ns = max(running.gathered_ns, self._last_end_ns) + forward_ns
        lead_ns = (running.submitted_ns - running.closed_ns) * 3 // 2 + _WAKE_UP_NS
        return end_ns - lead_ns


def _gather(table: SlotTable, slots: list[int], are_full: bool, buffer: memoryview) -> None:
    if are_full and len(slots) >= FEWEST_FOR_NUMPY:
        target = np.ndarray((len(slots), table.slots.request_bytes), np.uint8, buffer)
        table.states.take(slots, 0, target, "clip")  # the default mode would copy twice
        return
    start, views, sizes, state_bytes = 0, table.views, table.sizes, table.slots.state_bytes
    for slot in slots:
        length = sizes[slot] * state_bytes
        buffer[start : start + length] = views[slot][:length]
        start += length
