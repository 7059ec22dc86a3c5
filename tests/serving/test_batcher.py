from hypothesis import given
from hypothesis import strategies as st

from bench.serving.batcher import ALL_IN, DEADLINE, FULL, Batcher

MS = 1_000_000


def make(**changes):
    rules = {"slots": 4, "max_states": 4, "smallest": 1, "largest": 1, "max_wait_ns": 5 * MS}
    return Batcher(**rules | changes)


def requests(*sizes, at=0):
    return [(slot, b"xx" * size, size, at) for slot, size in enumerate(sizes)]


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
        batcher = make(**rules)
        batcher.add(requests(*sizes))
        taken, reason = batcher.close(now)
        assert (len(taken), reason) == expected


def test_it_waits_exactly_until_the_deadline():
    batcher = make()
    batcher.add(requests(1, at=MS))
    assert batcher.close(6 * MS - 1) is None
    assert batcher.wait(2 * MS) == (4 * MS, 3)


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4 * MS)), max_size=40),
    st.integers(1, 6),
    st.integers(4, 12),
    st.sampled_from([0, MS // 5, 3 * MS]),
    st.booleans(),
)
def test_requests_leave_in_order_whole_and_in_time(arrivals, slots, most, max_wait_ns, batch):
    batcher = make(slots=slots, max_states=most, largest=4, max_wait_ns=max_wait_ns, batch=batch)
    sent, served, now = [], [], 0

    def serve():
        while closed := batcher.close(now):
            taken, reason = closed
            assert 0 < sum(size for _, _, size, _ in taken) <= most
            assert batch or len(taken) == 1
            assert now - taken[0][3] <= max_wait_ns
            assert reason != DEADLINE or now - taken[0][3] == max_wait_ns
            assert (reason == ALL_IN) == (len(taken) == slots)
            served.extend(taken)

    for size, gap in [*arrivals, (0, 10 * MS)]:
        arrival = now + gap
        while (wake := now + batcher.wait(now)[0]) <= arrival:
            now = wake
            serve()
        now = arrival
        if size:
            enough = batcher.wait(now)[1]
            sent.append((len(sent), b"xx" * size, size, now))
            batcher.add(sent[-1:])
            before = len(served)
            serve()
            assert enough == 1 or len(served) == before, "a sleeping server would have missed it"
    assert served == sent
