import numpy as np
import pytest

from bench.workload.arrivals import Schedule


def times(kind, count, phase=0.0):
    schedule, found = Schedule(kind, 1000, 7, phase, np.random.default_rng(0)), []
    for _ in range(count):
        found.append(schedule.next_ns)
        schedule.advance()
    return np.array(found), schedule


def test_even_arrivals_never_slip_and_are_staggered():
    found, schedule = times("even", 5000, phase=0.25)
    assert np.array_equal(found, 250_007 + np.arange(5000) * 10**6)
    assert schedule.count_due(1000 * 10**9) == 10**6 - 5000


def test_poisson_gaps_are_exponential():
    gaps = np.diff(times("poisson", 20_000)[0]) / 1e6
    assert gaps.mean() == pytest.approx(1, abs=0.03) and gaps.std() == pytest.approx(1, abs=0.05)
