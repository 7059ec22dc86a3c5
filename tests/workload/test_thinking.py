import itertools

import numpy as np
import pytest

from bench.plan.settings import Point
from bench.store.headers import ThinkTimes
from bench.workload.thinking import Thinking

# One request in 2,000 follows a pause of a second, which is a third of all thinking.
RARE_PAUSE = ThinkTimes([1000, 1e6], [2, 7], [1999, 1])


def thinking_of(point, recorded=None):
    return Thinking(point, recorded, np.random.default_rng(0))


def test_a_rare_pause_keeps_its_weight_and_its_size():
    turns = list(itertools.islice(thinking_of(Point(), RARE_PAUSE).turns, 400_000))
    assert set(turns) == {(1_000_000, 2), (1_000_000_000, 7)}
    assert turns.count((1_000_000_000, 7)) == pytest.approx(200, rel=0.2)


def test_think_ms_is_for_each_state():
    assert next(thinking_of(Point(think_ms=2, states_per_request=3)).turns) == (6_000_000, 3)


def test_games_start_evenly_out_of_step():
    waits = sorted(wait for wait, _ in thinking_of(Point(think_ms=10)).first_turns(10))
    assert np.diff(waits) == pytest.approx(1_000_000, abs=1)
    assert 0 <= waits[0] < 1_000_000


def test_as_many_games_start_inside_a_pause_as_would_be_in_one_later():
    sizes = [states for _, states in thinking_of(Point(), RARE_PAUSE).first_turns(300)]
    assert sizes.count(7) == pytest.approx(100, abs=1)
