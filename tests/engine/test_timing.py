import pytest

from bench.engine.timing import find_step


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
