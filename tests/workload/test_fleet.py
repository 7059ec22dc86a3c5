"""Emulated workers: their timers, what they draw from, and what is said about them."""

import csv
import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from bench import timeline
from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.metrics.summary import summarise
from bench.analysis.result import CpuUse, Emulation, Times
from bench.analysis.think_source import read_think_times
from bench.errors import BadInput
from bench.plan.sweep import make_plan
from tests.analysis.synthetic import lockstep
from tests.launching import ROOT, sim

SMALL = ["--model", "noop", "--state_size", 4, "--max_wait_ms", 0, "--warmup_s", 0.1]
FLEET = [*SMALL, "--observers", 2, "--in_flight", 20]


def test_each_game_thinks_on_its_own_timer(measure, virtual):
    """40 workers each think for 50 ms, and then wait for a device that is free at once."""
    flags = ["--think", "parallel", "--think_ms", 50, "--device", sim(".", 0.001)]
    measured = measure(*FLEET, *flags, "--duration_s", 5, "--transport", "shm,tcp,rpc")
    for index, (result, transit_ms) in enumerate(zip(measured.results(), (0, 0.1, 1), strict=True)):
        assert result["requests_per_s"] == pytest.approx(40_000 / (50.001 + transit_ms), rel=0.001)
        assert result["emulation"]["workers"] == 40 and result["emulation"]["late_s"]["p95"] == 0
        group = measured.group(index)
        thought = group.requests.sent - group.requests.think_start
        assert set(thought[group.requests.episode >= 0]) == {50e6}
        due, _ = group.processes[-1].timers
        assert np.diff(due[:20]) == pytest.approx(2.5e6, abs=1), "they start out of step"


def test_real_timers_are_never_early_on_any_transport(measure):
    flags = ["--think", "parallel", "--think_ms", 50, "--device", sim(".", 1), "--duration_s", 0.4]
    measured = measure(*FLEET, *flags, "--transport", "shm,tcp,rpc")
    for index in range(3):
        requests = measured.group(index).requests
        thought = (requests.sent - requests.think_start)[requests.episode >= 0]
        # Games that slept one after another would take 20 times as long.
        assert thought.min() >= 50e6 and np.median(thought) < 100e6
        for observer, game in set(zip(requests.observer, requests.game)):
            own = (requests.observer == observer) & (requests.game == game)
            assert (np.diff(requests.sent[own]) >= 51e6).all()


def test_every_output_says_that_they_are_emulated(measuring_command):
    flags = ["--think", "parallel", "--think_ms", 5, "--env", "CartPole-v1", "--model", "mlp"]
    flags += ["--duration_s", 0.2, "--transport", "shm"]
    out = measuring_command(*FLEET, *flags, "--run_dir", "run").out
    said = "The 40 workers are emulated"
    assert said in out and "leaves out" in out
    for name in ("report.json", "report.html", "trace.json"):
        assert said in Path("run", name).read_text(), name
    (row,) = csv.DictReader(measuring_command("report", "run", "--csv").out.splitlines())
    assert said in row["emulated"]
    assert said in measuring_command("compare", "run", "run", code=3).out


def test_think_from_draws_a_worker_s_sizes_and_pauses(measuring_command, request):
    Path("w.py").write_text(
        "import time\n"
        "def play(infer, *, rank, seed):\n"
        "    time.sleep(0.04)\n"
        "    infer.many([[0] * 4] * 3)\n"
        "    for _ in range(4):\n"
        "        infer([0] * 4)\n"
    )
    real = ["--worker", "w.py:play", "--states_per_request", 8, "--observers", 1]
    shared = [*SMALL, "--transport", "shm", "--duration_s", 0.6]
    measuring_command(*shared, *real, "--run_dir", "real")
    request.getfixturevalue("virtual")
    shared += ["--duration_s", 3]
    drawn = ["--think_from", "real", "--observers", 1, "--in_flight", 20, "--run_dir", "drawn"]
    report = json.loads(measuring_command(*shared, *drawn, "--json").out)
    (result,) = report["benchmark_results"]
    assert (report["think"], report["states_per_request"]) == ("parallel", 3)
    assert result["states_per_s"] / result["requests_per_s"] == pytest.approx(7 / 5, rel=0.1)
    assert result["think_s"]["p50"] < 0.02 < 0.04 <= result["think_s"]["p95"]
    assert "think" not in [stall["stage"] for stall in result["stalls"]]

    Path("real").rename("gone")  # the run keeps what it drew from
    Path("drawn/raw/point1-repeat1.npz").unlink()
    assert json.loads(measuring_command("run", "--resume", "drawn", "--json").out)["complete"]
    serial = ["--think_from", "gone", "--think", "sleep", "--observers", 1, "--json"]
    (result,) = json.loads(measuring_command(*shared, *serial).out)["benchmark_results"]
    assert result["emulation"] is None and result["think_s"]["mean"] > 0.004


def test_think_from_reads_a_recording():
    def play():
        for step in range(12):
            time.sleep(0.03 if step % 4 == 3 else 0)
            with timeline.request(step, states=1 + step % 2):
                pass

    timeline.start("player", "tl")
    thread = threading.Thread(target=play)
    thread.start()
    thread.join()
    timeline.stop()
    times = read_think_times("tl")
    assert sum(times.counts) == 11 and set(times.states) == {1, 2}
    assert sum(n for n, us in zip(times.counts, times.think_us) if us >= 30_000) >= 3


def test_a_source_that_cannot_serve_says_why():
    with pytest.raises(BadInput, match="--think_from nowhere: there is no such folder"):
        read_think_times("nowhere")
    with pytest.raises(BadInput, match="`forward` wrote it"):
        read_think_times(str(ROOT / "tests/samples/format1/forward"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"think": "parallel", "worker": "w.py:w"}, "give that run's folder to --think_from"),
        ({"think": "parallel", "rate": "10"}, "cannot take --rate"),
        ({"think": "parallel", "transport": "local"}, "cannot take --transport local"),
        ({"think_from": "run", "think_ms": "1"}, "cannot take --think_ms"),
    ],
)
def test_settings_that_contradict_emulation_are_refused(flags, cause):
    with pytest.raises(BadInput, match=cause):
        make_plan(flags)


def findings_with(late_s, unread_s, cores, each_uses, late_p95_s=0):
    point = make_plan({"think": "parallel", "observers": "4", "in_flight": "64"}).points[0]
    used = dict.fromkeys(point.observer_names, each_uses)
    metrics = structs.replace(
        summarise(lockstep(think=1000, forward=1000)),
        emulation=Emulation(
            workers=256, late_s=Times(late_s, late_s, late_p95_s), unread_s=unread_s
        ),
        cpu=CpuUse(host="h", cores=cores, used=sum(used.values()), processes=used),
    )
    return {each.code: each.changes for each in find(RunEvidence(metrics, point))}


def test_late_emulation_is_named_and_the_server_is_not_blamed():
    assert "emulation_late" not in findings_with(20e-6, 0, cores=16, each_uses=0.1)
    assert findings_with(5e-4, 0, cores=16, each_uses=0.95) == {
        "emulation_late": {"observers": 8, "in_flight": 32}
    }
    assert findings_with(0, 5e-4, cores=4, each_uses=0.95) == {
        "emulation_late": {},
        "cpu_saturated": {},
    }
    assert "emulation_late" not in findings_with(0, 5e-4, cores=16, each_uses=0.1)


def test_timers_that_are_only_now_and_then_late_put_the_latency_in_doubt_and_not_the_load():
    found = findings_with(5e-5, 0, cores=16, each_uses=0.1, late_p95_s=0.002)
    assert "emulation_uneven" in found and "emulation_late" not in found and len(found) > 1
