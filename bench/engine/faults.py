"""Keep a model's failure with the requests that cause it, and answer the rest of their batch."""

import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.devices.protocol import Device, answer
from bench.engine.batcher import Batch, Batcher
from bench.engine.example import Example
from bench.engine.pace import Sender
from bench.engine.pipeline import Lane, Pipeline
from bench.errors import MODELS_FAILURES, BenchError, in_one_line, is_out_of_memory
from bench.host.clock import Clock
from bench.host.tracebacks import users_traceback
from bench.wire.socket_server import SocketServer

_RECENT_BATCHES = 30  # a client that fails twice within so many is a suspect
_CLEARING_ANSWERS = 3  # in a row
_PAUSE_AFTER_FAILURE = (
    9  # times as long as a suspect's failure took, so they get a tenth of the time
)
_QUIET_NS = 1_000_000_000  # with no other batch for this long, suspects need not pause


@dataclass
class _Suspect:
    sender: Sender
    answers: int = 0


@dataclass
class _History:
    last_failure: dict[int, int] = field(default_factory=dict)  # by slot: batches answered by then
    suspects: dict[int, _Suspect] = field(default_factory=dict)  # they have left the batcher


class GuardedLane(Lane):
    """A server's lane, whose batches may fail and run again."""

    def __init__(
        self, name: str, device: Device, end: SocketServer, batcher: Batcher, example: Example
    ) -> None:
        super().__init__(device, end.table, batcher, end.reply, in_place=False)
        self.name, self.end, self.example = name, end, example
        self.history = _History()


@dataclass(frozen=True)
class _Failure:
    batch: Batch
    is_out_of_memory: bool
    text: str  # for a batch of one request


class Faults:
    """Halves a failed batch until the requests at fault are alone.

    That takes several runs of the model. So a client that keeps failing is left out of batches, and
    its requests run alone. `run_next` has the loop call something first, once the device is free.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        clock: Clock,
        run_next: Callable[[Callable[[], None]], None],
        on_progress: Callable[[], None],
    ) -> None:
        self._pipeline, self._clock = pipeline, clock
        self._run_next, self._on_progress = run_next, on_progress
        self._failures: list[_Failure] = []
        self._is_running = False  # a batch of our own, whose failure we will see to
        self.held: deque[tuple[GuardedLane, int]] = deque()  # the suspects' requests
        self._next_trial_ns = self._others_ran_ns = self._answered_at_trial = 0

    def note(self, batch: Batch, error: BaseException) -> None:
        """The pipeline's `on_failure`."""
        text = self._describe(batch, error) if len(batch[0]) == 1 else ""
        self._failures.append(_Failure(batch, is_out_of_memory(error), text))
        traceback.clear_frames(error.__traceback__)  # they hold the batch's memory
        if not self._is_running:
            self._run_next(self._recover)

    def without_suspects(self, lane: GuardedLane, slots: list[int]) -> list[int]:
        suspects = lane.history.suspects
        self.held.extend((lane, slot) for slot in slots if slot in suspects)
        return [slot for slot in slots if slot not in suspects]

    def plan_trial(self) -> None:
        """Call it now and then, while any request is held."""
        now_ns = self._clock()
        if self._pipeline.answered != self._answered_at_trial:
            self._answered_at_trial, self._others_ran_ns = self._pipeline.answered, now_ns
        if now_ns >= min(self._next_trial_ns, self._others_ran_ns + _QUIET_NS):
            self._run_next(self._try_suspect)

    def forget(self, lane: GuardedLane, slot: int) -> bool:
        """Its client has left. Returns whether it was a suspect."""
        if (lane, slot) in self.held:
            self.held.remove((lane, slot))
        lane.history.last_failure.pop(slot, None)
        return lane.history.suspects.pop(slot, None) is not None

    def run(self, batch: Batch) -> None:
        """Answer each of its requests, one way or the other. The device must be free."""
        self._run_part(batch)
        self._recover()

    def answer_held(self, lane: GuardedLane) -> None:
        for request in [each for each in self.held if each[0] is lane]:
            self.held.remove(request)
            self._try_alone(*request)

    def _recover(self) -> None:
        if self._failures:
            self._lane_of(self._failures[-1].batch).example.check()
        too_large: dict[GuardedLane, int] = {}  # the fewest states that ran out of memory
        while self._failures:
            failure = self._failures.pop()
            (slots, states, reason, model), lane = failure.batch, self._lane_of(failure.batch)
            if failure.is_out_of_memory:
                too_large[lane] = min(too_large.get(lane, states), states)
            if len(slots) > 1:
                for half in (slots[: len(slots) // 2], slots[len(slots) // 2 :]):
                    self._run_part((half, sum(lane.table.sizes[s] for s in half), reason, model))
            elif failure.is_out_of_memory and states > 1:
                if not self._split_request(failure.batch):
                    too_large[lane] = 1
            else:
                self._fail(failure.batch, failure.text)
        for lane, states in too_large.items():
            if states > 1:  # otherwise one state was to blame, and not the size
                lane.batcher.shrink(states // 2, self._clock())

    def _describe(self, batch: Batch, error: BaseException) -> str:
        name = f"the model {self._lane_of(batch).name!r}"
        if isinstance(error, BenchError):
            return f"{name} failed for this request: {error}"
        return f"{name} raised {in_one_line(error)}\n{users_traceback(error)}"

    def _run_part(self, batch: Batch) -> None:
        self._on_progress()
        self._is_running = True
        self._pipeline.start(batch, self._clock(), 0)
        self._pipeline.finish()
        self._is_running = False

    def _split_request(self, batch: Batch) -> bool:
        """Run a single request in ever smaller parts, until they fit. Returns whether they did."""
        (slot,), states, _, _ = batch
        lane, start_ns, replies = self._lane_of(batch), self._clock(), bytearray()
        data, size = lane.table.views[slot], lane.table.slots.state_bytes
        first, step = 0, -(-states // 2)
        while first < states:
            self._on_progress()
            last = min(first + step, states)
            try:
                replies += answer(lane.device, data[first * size : last * size])
                first = last
            except MODELS_FAILURES as error:
                if not is_out_of_memory(error) or step == 1:
                    self._fail(batch, self._describe(batch, error))
                    return False
                traceback.clear_frames(error.__traceback__)
                step = -(-step // 2)
        self._pipeline.answer_by_hand(
            batch, start_ns, lambda: lane.send([slot], memoryview(replies)), has_failed=False
        )
        return True

    def _fail(self, batch: Batch, text: str) -> None:
        (slot,), lane, now = batch[0], self._lane_of(batch), self._pipeline.answered
        self._pipeline.answer_by_hand(batch, self._clock(), lambda: lane.end.fail(slot, text), True)
        history = lane.history
        before, history.last_failure[slot] = history.last_failure.get(slot), now
        if slot in history.suspects or (before is not None and now - before <= _RECENT_BATCHES):
            history.suspects[slot] = _Suspect(lane.batcher.leave(slot))

    def _try_suspect(self) -> None:
        if self.held:
            self._try_alone(*self.held.popleft())
        if self.held:  # end the loop's sleep, so that it plans the next
            self._run_next(lambda: None)

    def _try_alone(self, lane: GuardedLane, slot: int) -> None:
        start_ns, suspects = self._clock(), lane.history.suspects
        suspect = suspects[slot]
        self.run(lane.batcher.take_alone(slot, suspect.sender))
        suspect.answers += 1
        if suspects[slot] is not suspect:  # it failed again
            end_ns = self._clock()
            self._next_trial_ns = end_ns + _PAUSE_AFTER_FAILURE * (end_ns - start_ns)
        elif suspect.answers == _CLEARING_ANSWERS:
            del suspects[slot], lane.history.last_failure[slot]
        else:
            lane.batcher.leave(slot)
        self._answered_at_trial = self._pipeline.answered

    def _lane_of(self, batch: Batch) -> GuardedLane:
        lane = self._pipeline.lanes[batch[3]]
        assert isinstance(lane, GuardedLane)
        return lane
