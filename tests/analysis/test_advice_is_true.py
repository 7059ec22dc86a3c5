"""Follow the findings on the virtual clock, where the engine itself shows what each change does."""

from pathlib import Path

import pytest
import remedies
from remedy_setups import CURVES, SETUPS

from bench.analysis.findings.replay import Overheads, replay
from bench.cli import flags
from bench.experiment import run

pytestmark = pytest.mark.usefixtures("virtual")
# The others are about what a virtual machine lacks: real models, workers, bytes and few cores.
SIMULATED = [
    *("unbatched_device", "small_limit", "past_a_step", "full_device", "no_wait", "taking_turns"),
    *("games", "few_sleepers", "rpc_thinking", "light_load", "light_load_rpc", "keeps_up"),
    *("overloaded", "hopeless", "slow_learner", "fast_learner", "learner_in_turns"),
]


def session_of(supervisor, words, duration_s):
    for name, costs in CURVES.items():
        Path(name).write_text(f"name: {name}\nforward_us: {costs}\n")
    given = {"duration_s": str(duration_s), "warmup_s": "0.1", "run_dir": "run"}
    return run.begin(supervisor, given | flags.parse(words.split())[1].settings)


@pytest.mark.parametrize("name", SIMULATED)
def test_a_remedy_helps_and_is_near_the_best_single_change(name, supervisor, virtual):
    virtual.transit_us["shm"] = 10
    passes, line = remedies.try_setup(session_of(supervisor, SETUPS[name], 0.3), repeats=1)
    assert passes, line


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "words",
    [
        "--device sim:stepped --observers 2 --in_flight 10",
        "--device sim:stepped --observers 2 --in_flight 10 --max_batch 16",
        "--device sim:linear --observers 8 --think_ms 3 --max_wait_ms 0",
        "--device sim:flat --observers 4 --batch False",
        "--device sim:sloped --observers 2 --rate 2000 --max_wait_ms 0",
        "--device sim:sloped --observers 2 --rate 2000 --max_wait_ms 5",
        "--device sim:sloped --observers 2 --in_flight 30 --think parallel --think_ms 20",
        "--device sim:sloped --observers 2 --in_flight 8 --think parallel --think_ms 30",
    ],
)
def test_a_replay_gives_the_engine_s_rate_and_p95(words, overlap, supervisor):
    session = session_of(supervisor, f"{words} --transport tcp --overlap {overlap}", 3)
    (point,) = session.run.plan.points
    result = session.measure(point)
    played = replay(session.workloads(0)[0], point, 0, Overheads(50, 50, 0, 0))
    # A fleet's batches may take seconds to settle, which is longer than a replay lasts.
    tolerance = 0.05 if point.is_emulated else 0.015
    assert played.requests_per_s == pytest.approx(result.requests_per_s, rel=tolerance)
    assert played.p95_us / 1e6 == pytest.approx(result.observer_latency.p95, rel=0.025)
