import random

import pytest

from bench.host.device_clock import DeviceClock

US = 1000


class Event(int):
    """Its time on the GPU's clock, in nanoseconds."""

    def elapsed_time(self, later):
        return (later - self) / 1e6


@pytest.mark.parametrize("drift", [-100e-6, 100e-6])
@pytest.mark.parametrize("is_shared", [False, True])
def test_events_are_placed_well_though_most_single_bounds_are_loose(is_shared, drift):
    """A shared GPU starts every batch late. A busy host sees most events late."""
    rng, clock, errors = random.Random(0), DeviceClock(), []
    for batch in range(300):
        fired = batch * 1000 * US
        is_prompt = batch % 10 == 0
        if is_shared:
            early, late = rng.randint(500, 2000), 5 if is_prompt else rng.randint(5, 900)
        else:
            early, late = 5 if is_prompt else rng.randint(5, 900), rng.randint(300, 900)
        event = Event(fired * (1 + drift))
        clock.observe(event, fired - early * US, fired + late * US, was_awaited=is_shared)
        errors.append(abs(clock.time_of(event, -US * US) - fired))
    assert max(errors) < 10 * US


def test_bounds_that_contradict_the_past_replace_it():
    clock = DeviceClock()
    clock.observe(Event(0), 0, 10, was_awaited=True)
    clock.observe(Event(100), 5000, 5010, was_awaited=True)
    assert clock.time_of(Event(100), 0) == 5010
