from bench.plan.settings import Point
from bench.roles.request_log import RequestLog

S = 10**9


def play(point, times):
    finished = []
    log = RequestLog(point, False, lambda: finished.append(len(log.receipts)))
    log.begin(0)
    for time in times:
        log.sent(0, time, time, time)
        log.received(0, time + 1)
    return log.sends.table()["episode"].tolist(), finished


def test_only_episodes_times_steps_after_the_warm_up_are_measured():
    episodes, finished = play(Point(warmup_s=2, episodes=2, steps=2), range(0, 8 * S, S))
    assert episodes == [-1, -1, 0, 0, 1, 1, -1, -1] and finished == [6]


def test_a_duration_ends_the_window_but_never_leaves_it_empty():
    point = Point(warmup_s=1, duration_s=2)
    assert play(point, range(0, 5 * S, S)) == ([-1, 0, 0, -1, -1], [3])
    assert play(point, [0, 9 * S, 10 * S]) == ([-1, 0, -1], [2])
