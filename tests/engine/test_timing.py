import itertools

import numpy as np
import pytest

from bench.devices.simulated import SimulatedDevice
from bench.engine.timing import Effort, Timer, find_step, sample
from bench.store.curve import Curve
from bench.wire.layout import Layout, Signature


@pytest.mark.parametrize(
    ("cost_of", "low", "high", "step"),
    [
        (lambda size: 3 + size / 25 + 2.2 * (size > 44), 16, 64, 44),
        (lambda size: 80 + 40 * (size > 1000), 256, 1024, 1000),
        (lambda size: size, 1, 4, None),
        (lambda size: 5 + size, 16, 1024, None),
        (lambda size: 80, 16, 64, None),
    ],
)
def test_a_step_is_found_and_a_slope_is_none(cost_of, low, high, step):
    assert find_step(low, high, (cost_of(low), cost_of(high)), cost_of) == step


def test_a_machine_that_slowed_down_is_no_step():
    assert find_step(16, 64, (1, 2), lambda size: 2) is None


@pytest.mark.parametrize(("budget_ns", "rounds"), [(0, 2), (10, 4), (1000, 5)])
def test_sizes_take_turns_until_the_budget_is_spent(budget_ns, rounds):
    called = []
    times = sample(lambda size: called.append(size) or size, [1, 2], Effort(2, 5, budget_ns))
    assert called == [1, 2] * rounds and times == {1: [1] * rounds, 2: [2] * rounds}


def test_the_costs_are_those_of_the_device():
    layout, clock = Layout.of(np.zeros(2, np.float32)), itertools.count(step=10**6).__next__
    curve = Curve("10 us a state", [1, 8], [10.0, 80.0])
    device = SimulatedDevice(curve, Signature(layout, layout, None), 8, clock)
    costs = Timer(device, lambda: None).costs(range(1, 9))
    assert costs == [(1, 10_000), (2, 20_000), (4, 40_000), (8, 80_000)]
