from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from bench.plan import limits
from bench.plan.settings import Point
from bench.workload.request_log import RequestLog

S = 10**9


def play(point, times):
    finished = []
    log = RequestLog(point, False, lambda: finished.append(len(log.tables()["receipts"])))
    log.begin(0)
    for time in times:
        log.sent(0, time, time, time)
        log.received(0, time + 1)
    return log.tables()["sends"]["episode"].tolist(), finished


def test_only_episodes_times_steps_after_the_warm_up_are_measured():
    episodes, finished = play(Point(warmup_s=2, episodes=2, steps=2), range(0, 8 * S, S))
    assert episodes == [-1, -1, 0, 0, 1, 1, -1, -1] and finished == [6]


def test_a_duration_ends_the_window_but_never_leaves_it_empty():
    point = Point(warmup_s=1, duration_s=2)
    assert play(point, range(0, 5 * S, S)) == ([-1, 0, 0, -1, -1], [3])
    assert play(point, [0, 9 * S, 10 * S]) == ([-1, 0, -1], [2])


def test_the_warm_up_gets_half_of_the_room_and_the_window_the_rest(monkeypatch):
    monkeypatch.setattr(limits, "RECORDED_REQUESTS", 12)
    point, calls = Point(observers=2, warmup_s=100, duration_s=100), []
    log = RequestLog(point, False, *(lambda n=n: calls.append((n, now)) for n in range(3)))
    log.begin(0)
    for now in range(8):
        log.sent(0, now, now, now)
        log.received(0, now)
    assert log.tables()["sends"]["episode"].tolist() == [-1, -1, -1, 0, 0, 0, 0, 0]
    assert calls == [(1, 2), (2, 5)]


def test_a_worker_waits_for_the_others_once_its_warm_up_has_no_room(monkeypatch):
    monkeypatch.setattr(limits, "RECORDED_REQUESTS", 8)
    log, waits = RequestLog(Point(observers=2), False, lambda: None), []
    for now in range(2):
        log.sent(0, now, now, now)
        waits.append(log.must_wait)
    log.begin(2)
    assert waits == [False, True] and not log.must_wait


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, unique=True), max_size=30),
    st.sampled_from([None, 9]),
    st.sampled_from([8, 13, 20, 1000]),
)
def test_logging_a_turn_in_bulk_changes_nothing(turns, duration_s, room):
    point = Point(in_flight=3, warmup_s=6, episodes=3, steps=5, duration_s=duration_s)
    finished = {"bulk": [], "single": []}
    with mock.patch.object(limits, "RECORDED_REQUESTS", room * point.observers):
        bulk, single = (
            RequestLog(point, False, *(lambda n=n, to=to: to.append((n, now)) for n in range(3)))
            for to in finished.values()
        )
    for log in (bulk, single):
        log.begin(0)
        for game in range(3):
            log.sent(game, game, game, game)
    now = 1
    for games in turns:
        stamps, now = [(now + n) * S for n in range(len(games))], now + len(games)
        bulk.resent(games, stamps)
        for game, stamp in zip(games, stamps):
            single.received(game, stamp)
            single.sent(game, stamp, stamp, stamp)
    bulk.end_bulk()
    assert finished["bulk"] == finished["single"]
    for kind, table in single.tables().items():
        assert bulk.tables()[kind].tolist() == table.tolist()
