import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.profile import self_times
from bench.analysis.metrics.repeats import combine, per_repeat
from bench.analysis.metrics.summary import summarise
from bench.analysis.units import duration, number
from bench.store import tables
from tests.analysis.synthetic import lockstep, profiled


def test_known_stamps_give_known_figures():
    result = summarise(
        lockstep(
            think=300,
            there=60,
            wait=200,
            prepare=10,
            forward=350,
            reply=40,
            back=40,
            reason="deadline",
        )
    )
    stages = {name: round(mean * 1e6) for name, mean in result.stages_s.means().items()}
    assert list(stages.values()) == [0, 60, 200, 10, 350, 40, 40, 0]
    assert result.requests_per_s == pytest.approx(4000, rel=1e-3)
    assert result.agent_latency.p50 == pytest.approx(560e-6)
    assert result.agent_throughput.p50 == pytest.approx(4 / 560e-6)
    assert structs.astuple(result.agent_time) == pytest.approx([0.35, 0.05, 0.2, 0.4], abs=1e-3)
    assert structs.astuple(result.no_requests_while) == pytest.approx(
        [0.3, 0.06, 0.04, 0, 0], abs=1e-3
    )
    assert structs.astuple(result.observer_time) == pytest.approx([0.3, 0.7, 0], abs=1e-3)


def test_an_observer_that_thinks_while_its_other_games_travel_counts_as_thinking():
    group = lockstep(think=100, there=300, back=300, rounds=50)
    requests = group.requests
    requests.observer[:], requests.game[:] = 1, requests.observer - 1
    requests.think_start[:50] = requests.sent[:50] - 825_000  # one game is always being thought of
    split = summarise(group).no_requests_while
    assert split.thinking > 0.8 and split.request_in_transit < 0.02


def test_waking_after_a_batch_has_filled_is_the_agent_s_own_time():
    assert summarise(lockstep(wait=50)).agent_time.filling == 0


def test_a_negative_stage_is_counted_and_never_clamped():
    result = summarise(lockstep(there=-3, rounds=10))
    assert result.stages_s.to_agent.p50 == pytest.approx(-3e-6)
    assert result.clock.out_of_order == 40


def test_repeats_give_the_median_and_an_interval():
    repeats = [summarise(lockstep(forward=us, rounds=50)) for us in (950, 450, 1950)]
    combined = combine(repeats)
    rates = per_repeat(repeats).requests_per_s
    assert rates.values == pytest.approx([4000, 8000, 2000])
    assert combined.requests_per_s == pytest.approx(4000)
    assert rates.interval == pytest.approx(4000 * 2 ** (np.array([-1, 1]) * 4.3027 / 3**0.5), 1e-3)


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@given(SPANS, SPANS)
def test_intervals_agree_with_sets(first, second):
    one, other = (Intervals(*np.array(spans, float).reshape(-1, 2).T) for spans in (first, second))
    a, b = ({t for span in spans for t in range(*span)} for spans in (first, second))
    assert (one.total, one.shared_with(other), one.without(other).total) == (
        *(len(a), len(a & b), len(a - b)),
    )


def test_an_operator_s_own_time_leaves_out_its_children():
    spans = [(0, 100), (0, 30), (10, 20), (50, 60), (100, 110)]
    operators = profiled([(tables.OPERATOR, "x", *span) for span in spans])
    assert self_times(operators).tolist() == [60, 20, 10, 10, 10]


def test_units_keep_three_digits():
    assert [duration(s) for s in (1.234e-7, 9.9996e-4, 0.0099999, 0.01234, 75)] == [
        *("0.123 us", "1.00 ms", "10.0 ms", "12.3 ms", "75.0 s")
    ]
    assert [number(n) for n in (0, 7.996, 12345.6, None)] == ["0", "8.00", "12,346", "-"]
