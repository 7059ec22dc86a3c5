"""Decide which model's batch runs next: the one with the oldest request. No clock and no I/O."""

from collections.abc import Callable

from bench.engine.batcher import ALL_IN, DEADLINE, IDLE_WAIT_NS, Batch, Batcher
from bench.engine.pace import Pace
from bench.plan.settings import ServerSettings
from bench.wire.slots import SlotTable


class Scheduler:
    """`close` and `wait` are those of a `Batcher`, for all models together."""

    close: Callable[[int, int], Batch | None]
    wait: Callable[[int, int], tuple[int, int]]

    def __init__(self, settings: ServerSettings, is_open_loop: bool = False) -> None:
        self.batchers: dict[int, Batcher] = {}  # by their model's number
        self._settings, self._is_open_loop = settings, is_open_loop
        self._pace = Pace() if settings.max_wait_ms == "auto" else None
        self._batch_ns = 1
        self._choose_rules()

    def add_model(self, model: int, table: SlotTable, max_states: int) -> Batcher:
        """None of its slots has joined yet."""
        self.batchers[model] = Batcher(
            table,
            max_states=max_states,
            max_wait_ns=round(self._settings.fixed_wait_ms * 1e6),
            batch=self._settings.batch,
            model=model,
            pace=self._pace,
            is_open_loop=self._is_open_loop,
        )
        self._choose_rules()
        return self.batchers[model]

    def add_copies(
        self, copies: int, table: SlotTable, max_states: int
    ) -> Callable[[list[int]], None]:
        """Share all slots out among that many models. Returns what takes their requests."""
        batchers = [self.add_model(model, table, max_states) for model in range(copies)]
        for slot in range(table.slots.count):
            batchers[slot % copies].join(slot)

        def add(slots: list[int]) -> None:
            for slot in slots:
                batchers[slot % copies].add([slot])

        return add if copies > 1 else batchers[0].add

    def remove_model(self, model: int) -> None:
        del self.batchers[model]
        self._choose_rules()

    def stop_waiting(self) -> None:
        for batcher in self.batchers.values():
            batcher.max_wait_ns = 0

    def _choose_rules(self) -> None:
        if self._pace:
            self.close, self.wait = self._close_by_pace, self._wait_by_pace
        elif len(self.batchers) == 1:
            (only,) = self.batchers.values()
            self.close, self.wait = only.close, only.wait
        else:
            self.close, self.wait = self._close_first_due, self._wait_for_first_due

    def _with_requests(self) -> list[Batcher]:
        """The oldest first."""
        found = [each for each in self.batchers.values() if each.waiting]
        return sorted(found, key=lambda each: each.oldest_ns) if len(found) > 1 else found

    def _close_first_due(self, now_ns: int, not_before_ns: int) -> Batch | None:
        for batcher in self._with_requests():
            if batch := batcher.close(now_ns, not_before_ns):
                return batch
        return None

    def _wait_for_first_due(self, now_ns: int, not_before_ns: int) -> tuple[int, int]:
        waits = [each.wait(now_ns, not_before_ns) for each in self.batchers.values()]
        timeouts_ns, counts = zip(*waits or [(IDLE_WAIT_NS, 1)])
        return min(timeouts_ns), min(counts)

    def _close_by_pace(self, now_ns: int, not_before_ns: int) -> Batch | None:
        """Whichever model ends the wait, the oldest runs. Otherwise it could starve."""
        assert self._pace
        if not (batchers := self._with_requests()):
            return None
        oldest, is_all_in = batchers[0], True
        self._batch_ns = oldest.batch_ns
        if all(map(Batcher.can_grow, batchers)):
            waiting, until_ns = sum([len(each.waiting) for each in batchers]), not_before_ns
            is_all_in = False
            if not not_before_ns:
                wanted, until_ns = self._pace.plan(now_ns, waiting, oldest.batch_ns)
                is_all_in = waiting >= wanted
            if not is_all_in and now_ns < until_ns:
                return None
        batch = oldest.close(max(now_ns, oldest.oldest_ns))
        if batch and is_all_in and batch[2] == DEADLINE:  # all that were due have come
            return batch[0], batch[1], ALL_IN, batch[3]
        return batch

    def _wait_by_pace(self, now_ns: int, not_before_ns: int) -> tuple[int, int]:
        assert self._pace
        if not_before_ns:  # with a batch on the device, the next closes just in time
            return self._wait_for_first_due(now_ns, not_before_ns)
        batchers, waiting, enough = self._with_requests(), 0, 1 << 30
        for batcher in batchers:
            waiting += len(batcher.waiting)
        for batcher in batchers or self.batchers.values():
            enough = min(enough, batcher.lacking())
        batch_ns = batchers[0].batch_ns if batchers else self._batch_ns
        wanted, until_ns = self._pace.plan(now_ns, waiting, batch_ns)
        enough = min(enough, wanted - waiting)
        if enough < 1 or until_ns <= now_ns:
            return (0 if waiting else IDLE_WAIT_NS), 1
        return min(until_ns - now_ns, IDLE_WAIT_NS), enough
