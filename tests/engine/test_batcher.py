from hypothesis import given
from hypothesis import strategies as st

from bench.engine.batcher import ALL_IN, CLIENT_LEFT, DEADLINE, FULL, Batcher
from bench.wire.slots import Slots, SlotTable

MS = 1_000_000


class Queue:
    """A batcher, and the table in which its requests arrive."""

    def __init__(
        self, slots=4, smallest=1, largest=1, max_states=4, max_wait_ns=5 * MS, batch=True, **rules
    ):
        self.table = SlotTable(Slots(slots, 1, 2, 2, largest, smallest))
        self.batcher = Batcher(
            self.table, max_states=max_states, max_wait_ns=max_wait_ns, batch=batch, **rules
        )
        self.free = list(range(slots))
        for slot in self.free:
            self.batcher.join(slot)

    def add(self, *sizes, at=0):
        slots = [self.free.pop(0) for _ in sizes]
        for slot, size in zip(slots, sizes):
            self.table.sizes[slot], self.table.read_ns[slot] = size, at
        self.batcher.add(slots)
        return slots


def test_each_rule():
    for rules, sizes, now, expected in [
        ({}, (1, 1, 1, 1), 0, (4, ALL_IN)),
        ({"max_states": 2}, (1, 1), 0, (2, FULL)),
        ({"max_states": 3}, (1, 1, 1, 1), 0, (3, FULL)),
        ({"max_states": 5, "smallest": 2, "largest": 2}, (2, 2), 0, (2, FULL)),
        ({"batch": False}, (1, 1), 0, (1, FULL)),
        ({}, (1, 1), 5 * MS, (2, DEADLINE)),
        ({"max_wait_ns": 0}, (1,), 0, (1, DEADLINE)),
    ]:
        queue = Queue(**rules)
        queue.add(*sizes)
        taken, states, reason, _ = queue.batcher.close(now)
        assert (len(taken), reason) == expected and states == sum(sizes[: len(taken)])


def test_it_waits_exactly_until_the_deadline():
    queue = Queue()
    queue.add(1, at=MS)
    assert queue.batcher.close(6 * MS - 1) is None
    assert queue.batcher.wait(2 * MS) == (4 * MS, 3)


def test_all_in_counts_only_the_slots_that_are_not_on_the_device():
    queue = Queue(max_states=3)
    queue.add(1, 1, 1, 1)
    assert queue.batcher.close(0) == ([0, 1, 2], 3, FULL, 0)
    assert queue.batcher.close(0) == ([3], 1, ALL_IN, 0)
    assert queue.batcher.wait(0)[0] > 0, "with every slot on the device, it would spin"
    queue.batcher.release([0, 1, 2])
    queue.batcher.add([0, 1])
    assert queue.batcher.close(0) is None and queue.batcher.wait(0)[1] == 1


def test_a_batch_that_can_grow_stays_open_until_the_device_needs_it():
    queue = Queue(max_states=3, max_wait_ns=0)
    queue.add(1)
    assert queue.batcher.close(MS, not_before_ns=3 * MS) is None
    assert queue.batcher.wait(MS, not_before_ns=3 * MS) == (2 * MS, 2)
    assert queue.batcher.close(3 * MS, not_before_ns=3 * MS) == ([0], 1, DEADLINE, 0)
    queue.add(1, 1, 1)
    assert queue.batcher.close(3 * MS, not_before_ns=9 * MS) == ([1, 2, 3], 3, ALL_IN, 0)


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4 * MS)), max_size=40),
    st.integers(1, 6),
    st.integers(4, 12),
    st.sampled_from([0, MS // 5, 3 * MS]),
    st.booleans(),
)
def test_requests_leave_in_order_whole_and_in_time(arrivals, slots, most, max_wait_ns, batch):
    rules = {"max_states": most, "max_wait_ns": max_wait_ns, "batch": batch, "is_open_loop": True}
    queue = Queue(slots, largest=4, **rules)
    batcher, table = queue.batcher, queue.table
    sent, served, now = [], [], 0

    def serve():
        while closed := batcher.close(now):
            taken, states, reason, _ = closed
            assert 0 < states == sum(table.sizes[slot] for slot in taken) <= most
            assert batch or len(taken) == 1
            assert now - table.read_ns[taken[0]] <= max_wait_ns
            assert reason != DEADLINE or now - table.read_ns[taken[0]] == max_wait_ns
            assert (reason == ALL_IN) == (len(taken) == slots)
            served.extend(taken)
            queue.free += taken
            batcher.release(taken)

    for size, gap in [*arrivals, (0, 10 * MS)]:
        arrival = now + gap
        while (wake := now + batcher.wait(now)[0]) <= arrival:
            now = wake
            serve()
        now = arrival
        if size:
            enough = batcher.wait(now)[1]
            sent += queue.add(size, at=now)
            before = len(served)
            serve()
            assert enough == 1 or len(served) == before, "a sleeping server would have missed it"
    assert served == sent


def test_all_in_counts_those_that_have_joined():
    queue = Queue()
    batcher = queue.batcher
    queue.add(1, 1, 1)
    batcher.leave(1)  # with its request
    assert batcher.close(0) is None
    batcher.leave(3)
    assert batcher.close(0) == ([0, 2], 2, CLIENT_LEFT, 0)


def test_a_silent_client_is_not_waited_for_until_it_asks_again():
    queue = Queue(slots=2, max_wait_ns=10 * MS)
    batcher, now, waits = queue.batcher, 0, []

    def ask(slots):
        nonlocal now
        queue.free, sent = list(slots), now
        queue.add(*[1] * len(slots), at=now)
        while not (batch := batcher.close(now)):
            now += batcher.wait(now)[0]
        batcher.release(batch[0])
        waits.append((now - sent) // MS)
        now += MS

    for slots in [[0]] * 6 + [[0, 1], [0]]:
        ask(slots)
    assert waits == [10, 10, 10, 10, 0, 0, 0, 10]


def test_batches_stay_small_for_ten_seconds_after_memory_ran_out():
    queue = Queue()
    queue.batcher.shrink(2, now_ns=MS)
    queue.add(1, 1, 1, 1)
    assert queue.batcher.close(10_000 * MS)[0] == [0, 1]
    queue.batcher.release([0, 1])
    queue.batcher.add([0, 1])
    assert queue.batcher.close(10_001 * MS)[0] == [2, 3, 0, 1]
