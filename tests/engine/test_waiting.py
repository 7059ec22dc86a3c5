"""`max_wait_ms="auto"` and several models: the scheduler against workers, on a clock of its own."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from bench.engine.pace import Pace, Sender
from bench.engine.scheduler import Scheduler
from bench.plan.settings import ServerSettings
from bench.wire.slots import Slots, SlotTable
from tests.launching import QUICK, USERS, sim

MS, START = 1_000_000, 1_000_000_000
TIMED = ("--transport", "shm", "--model", "noop", "--duration_s", 1, "--warmup_s", 0.2)


def play(workers, wait="auto", batch_ms=(5,), seconds=2):
    """A worker yields the model to ask next, and how long it thinks first.

    Returns each worker's requests a second, and the batches of each model, both after 0.5 s.
    """
    scheduler = Scheduler(ServerSettings(max_wait_ms=wait))
    tables = [SlotTable(Slots(len(workers), 1, 1, 1, 1)) for _ in batch_ms]
    batchers = [scheduler.add_model(n, table, len(workers)) for n, table in enumerate(tables)]
    coming, served, batches, now = [], Counter(), [[] for _ in batch_ms], START

    def ask(slot):
        if step := next(workers[slot], None):
            heapq.heappush(coming, (now + round(step[1] * MS), slot, step[0]))

    for slot in range(len(workers)):
        sender = Sender()
        for batcher in batchers:
            batcher.join(slot, sender)
        ask(slot)
    while now < START + (seconds + 0.5) * 1000 * MS:
        timeout_ns, enough = scheduler.wait(now, 0)
        times = [at for at, _, _ in heapq.nsmallest(enough, coming)]
        now = max(now, min(now + timeout_ns, times[-1] if len(times) == enough else 1 << 62))
        while coming and coming[0][0] <= now:
            at, slot, model = heapq.heappop(coming)
            tables[model].read_ns[slot] = at
            batchers[model].add([slot])
        if batch := scheduler.close(now, 0):
            slots, _, _, model = batch
            now += batch_ms[model] * MS
            batchers[model].release(slots, now, batch_ms[model] * MS)
            for slot in slots:
                ask(slot)
            if now > START + 500 * MS:
                served.update(slots)
                batches[model].append(len(slots))
    return [served[slot] / seconds for slot in range(len(workers))], batches


def steady(think_ms, models=(0,), first_ms=0):
    thinks = itertools.chain([first_ms], itertools.repeat(think_ms))
    return zip(itertools.cycle(models), thinks)


def test_workers_that_start_in_two_halves_come_together():
    rates, (sizes,) = play([steady(0.1, first_ms=2 * (n % 2)) for n in range(8)])
    assert set(sizes) == {8} and rates == pytest.approx([1000 / 5.1] * 8, abs=1)


@pytest.mark.parametrize("wait", ["auto", 10, 100])
def test_an_idle_client_costs_nothing_for_long(wait):
    rates, _ = play([steady(0.1), iter([(0, 0)])], wait)
    assert rates[0] == pytest.approx(1000 / 5.1, abs=1)


@pytest.mark.parametrize("slow_ms", [4, 20, 200])
def test_fast_workers_do_not_wait_for_a_slow_one(slow_ms):
    rates, _ = play([*(steady(0.1) for _ in range(7)), steady(slow_ms)])
    assert rates[:7] == pytest.approx([1000 / 5.1] * 7, abs=1)


def test_workers_that_alternate_between_two_models_fill_each_batch():
    rates, sizes = play([steady(0.1, (n % 2, 1 - n % 2)) for n in range(8)], batch_ms=(5, 5))
    # Those that began with the other model catch up with the rest.
    assert set(sizes[0] + sizes[1]) == {8} and rates == pytest.approx([1000 / 5.1] * 8, abs=1)


@pytest.mark.parametrize("wait", ["auto", 0, 10])
def test_a_model_with_few_clients_does_not_starve(wait):
    rates, _ = play([*(steady(0) for _ in range(7)), steady(0, [1])], wait, batch_ms=(5, 1))
    assert rates[7] > 1000 / (10 + 5 + 5 + 1)


@pytest.mark.parametrize("think_ms", [0.1, 1, 5, 20, 100])
@pytest.mark.parametrize("models", [1, 3])
def test_auto_comes_near_the_best_fixed_wait_for_workers_that_think_at_random(think_ms, models):
    def rate(wait):
        def worker(rng):
            while True:
                yield rng.randrange(models), rng.expovariate(1 / think_ms)

        return sum(play([worker(random.Random(n)) for n in range(8)], wait, (5,) * models)[0])

    assert rate("auto") >= 0.9 * max(map(rate, (0, 0.5, 2, 10)))


def test_a_benchmark_measures_auto_and_a_league(measure, virtual):
    flags = ("--device", sim(".", 5), "--think_ms", 0.1, "--max_wait_ms", "0,auto")
    done = measure(*TIMED, *flags, "--model_copies", "1,2")
    found = {(r["max_wait_ms"], r["model_copies"]): r for r in done.results()}
    assert (found["auto", 1]["mean_batch"], found["auto", 2]["mean_batch"]) == (8, 4)
    assert found["auto", 1]["states_per_s"] == pytest.approx(8000 / 5.1, rel=0.01)
    assert found["auto", 2]["states_per_s"] == pytest.approx(4000 / 5, rel=0.01)
    done.write_files()


def test_each_copy_is_a_model_of_its_own_on_every_transport(measure):
    """The environment asserts that each game gets its own answer."""
    pytest.importorskip("gymnasium")
    done = measure(
        *("--transport", "rpc,shm,local", "--model_copies", 2, "--overlap", *QUICK),
        *("--observers", 2, "--in_flight", 3, "--max_wait_ms", "auto"),
        *("--model", f"{USERS}:counting", "--env", "tests.counting_env:Counting-v0"),
    )
    for index in range(3):
        group = done.group(index)
        slots = group.requests.game + (index < 2) * 3 * (group.requests.observer - 2)
        assert (group.of_batch(group.batches.model) == slots % 2).all()


def test_a_device_that_is_never_free_leaves_nothing_behind():
    pace, senders = Pace(), {0: Sender()}
    for now in range(START, START + 1000 * MS, 10 * MS):
        pace.answered([0], senders, now, batch_ns=MS)
        pace.arrived([0], senders, [now + 5 * MS])
    pace.forget(senders[0])
    assert len(pace._due_later) == 1 and not pace._due_soon
