"""The remedy that a replay chooses, for workloads whose best setting is known."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.findings.replay import Overheads, replay
from bench.analysis.metrics.summary import summarise
from bench.analysis.metrics.workload import Workload, describe_workloads
from bench.analysis.read.events import DeviceInfo
from bench.analysis.result import AgentTime, CpuUse, FirstCalls, IdleSplit, OpenLoop
from bench.plan import changes
from bench.plan.settings import Options, Point
from bench.plan.sweep import make_plan
from bench.store.curve import Curve
from tests.analysis.synthetic import lockstep
from tests.launching import USERS, codes, sim

FREE = Overheads(0, 0, 0, 0)
FLAT = Curve("flat", [1, 1024], [1000, 1000])
LINEAR = Curve("linear", [1, 64], [500, 32_000])
STEPPED = Curve("stepped", [1, 32, 33, 64], [3500, 3800, 6200, 7500])


def point_of(**flags):
    flags = {"transport": "shm", **flags}
    return make_plan({name: str(value) for name, value in flags.items()}).points[0]


def workload_of(curve, *thinks):
    return Workload(curve, [list(think) for think in thinks or [[0]]], [1], 2000, 4)


@pytest.mark.parametrize(
    ("flags", "rate"),
    [({}, 2 / 0.002), ({"max_wait_ms": 0}, 2 / 0.0015), ({"batch": False}, 2 / 0.0015)],
)
def test_a_replay_gives_the_rates_that_arithmetic_does(flags, rate):
    """Without a wait, the first lone batch splits the observers up for good."""
    workload, point = workload_of(LINEAR, [1000], [1001]), point_of(observers=2, **flags)
    assert replay(workload, point, 0, FREE).requests_per_s == pytest.approx(rate, rel=0.02)


def test_a_replay_gives_a_known_queue_s_batches():
    """Inoue, arXiv 1912.06322: the exact mean batch at this rate is 5.63."""
    workload = workload_of(Curve("V100", [1, 1024], [2031.2, 149138.6]))
    played = replay(
        workload, point_of(rate=2086, max_wait_ms=0, observers=4, in_flight=32), 0, FREE
    )
    assert played.requests_per_s / played.batches_per_s == pytest.approx(5.63, rel=0.15)


def test_a_replay_lets_emulated_workers_think_at_once():
    point = point_of(observers=2, in_flight=24, think="parallel", max_wait_ms=0)
    played = replay(workload_of(FLAT, [10_000]), point, 0, FREE)
    assert played.requests_per_s == pytest.approx(48 / 0.0115, rel=0.07)


@pytest.mark.parametrize("max_batch", [16, 2048])
def test_a_replay_of_only_some_of_a_fleet_gives_the_rate_of_all(max_batch):
    point = point_of(observers=1, in_flight=2048, think="parallel", max_batch=max_batch)
    played = replay(workload_of(FLAT, [1e6]), point, 0, FREE)
    assert played.requests_per_s == pytest.approx(2048, rel=0.1)


def evidence_of(point, workload, think=0, **figures):
    metrics = summarise(lockstep(think=think, forward=1000, there=5, back=5))
    return RunEvidence(structs.replace(metrics, **figures), point, workloads=[workload])


@pytest.mark.parametrize(
    ("flags", "workload", "expected"),
    [
        ({"batch": False}, workload_of(FLAT), {"batch": True}),
        ({"max_batch": 2}, workload_of(FLAT), {"max_batch": 8}),
        ({"observers": 3, "in_flight": 11}, workload_of(STEPPED), {"max_batch": 32}),
        ({"observers": 3, "in_flight": 11, "max_batch": 32}, workload_of(STEPPED), None),
        ({}, workload_of(LINEAR), None),
        ({}, workload_of(FLAT), {"in_flight": 16}),
        ({"worker": "w.py:w"}, workload_of(FLAT), {"observers": 16}),
        ({"rate": 200}, workload_of(FLAT), {"max_wait_ms": 0}),
        ({"rate": 200, "max_wait_ms": 0}, workload_of(FLAT), None),
    ],
)
def test_the_server_s_settings_come_first_and_nothing_is_proposed_in_vain(
    flags, workload, expected
):
    remedy = evidence_of(point_of(**flags), workload).remedy
    assert (remedy and remedy.changes) == expected


def test_a_heavier_load_is_proposed_only_for_a_gain_that_is_worth_its_latency():
    """4 games each fill the batch. 16 would only hide the transit, at four times the latency."""
    metrics = summarise(lockstep(forward=1000, there=50, back=50))
    evidence = RunEvidence(
        metrics, point_of(observers=4, max_batch=16), workloads=[workload_of(FLAT)]
    )
    filled, flooded = (evidence.weigh({"in_flight": games}) for games in (4, 16))
    assert 1.05 < flooded.rate / filled.rate < 1.2
    assert evidence.remedy.changes == {"in_flight": 4}


@pytest.mark.parametrize(("one_us", "expected"), [(320, None), (440, {"in_flight": 8})])
def test_a_heavier_load_must_gain_more_than_a_change_of_the_server(one_us, expected):
    """With the first curve, sixteen times the batch gains 1.26."""
    curve = Curve("sloped", [1, 8], [one_us, 1000])
    metrics = summarise(lockstep(there=0, back=0, prepare=0, reply=0, forward=1000))
    evidence = RunEvidence(
        metrics, point_of(in_flight=2, observers=4), workloads=[workload_of(curve)]
    )
    assert evidence.weigh({"in_flight": 32}).rate > 1.25
    assert (evidence.remedy and evidence.remedy.changes) == expected


@pytest.mark.parametrize(("measured", "has_remedy"), [(2000.0, True), (3600.0, False)])
def test_idle_time_that_only_the_replay_has_is_no_gain(measured, has_remedy):
    """The device can do 4,000 a second. With this transit, the replay does 2,000."""
    metrics = structs.replace(summarise(lockstep(there=500, back=500)), requests_per_s=measured)
    point, workload = point_of(observers=4, max_batch=4), workload_of(FLAT)
    evidence = RunEvidence(metrics, point, workloads=[workload])
    assert evidence.weigh({"in_flight": 4}).rate == pytest.approx(4000 / measured, rel=0.03)
    assert evidence.weigh({"max_batch": 1}).rate == pytest.approx(0.5, rel=0.03)
    assert bool(evidence.remedy) == has_remedy


def test_a_run_that_beats_a_replay_without_idle_time_keeps_its_gain():
    point = point_of(observers=4, max_batch=2)
    evidence = evidence_of(point, workload_of(FLAT), requests_per_s=3000.0)
    assert evidence.weigh({"max_batch": 4}).rate == pytest.approx(2, rel=0.05)


def test_a_change_that_leaves_the_replay_as_idle_keeps_its_gain():
    metrics = summarise(lockstep(there=500, back=500, prepare=250, forward=1000, reply=250))
    point, workloads = point_of(observers=4, transport="tcp"), [workload_of(FLAT)]
    as_replayed, faster = (
        RunEvidence(structs.replace(metrics, requests_per_s=rate), point, workloads=workloads)
        for rate in (1600.0, 2000.0)
    )
    gain = as_replayed.weigh({"transport": "shm"}).rate
    assert gain > 1.3
    assert faster.weigh({"transport": "shm"}).rate == pytest.approx(gain, rel=0.1)


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_overlap_is_proposed_on_a_gpu_and_only_mentioned_on_a_cpu(device):
    events = lockstep(
        there=0, back=0, prepare=500, forward=1000, reply=500, device=DeviceInfo(device)
    )
    point = point_of(observers=4, in_flight=2, max_batch=4)
    workload = workload_of(Curve("linear", [1, 4], [250, 1000]))
    first = find(RunEvidence(summarise(events), point, workloads=[workload]))[0]
    if device == "cpu":
        assert "overlap" not in first.changes
        assert "only a run shows what --overlap True gives" in first.text
    else:
        assert first.changes == {"overlap": True}


def test_shm_is_proposed_where_tcp_takes_a_third_of_the_agent_s_time():
    metrics = summarise(lockstep(there=0, back=0, prepare=250, forward=1000, reply=250))
    point = point_of(observers=4, transport="tcp")
    workload = workload_of(Curve("linear", [1, 4], [250, 1000]))
    assert RunEvidence(metrics, point, workloads=[workload]).remedy.changes == {"transport": "shm"}


@pytest.mark.parametrize(
    ("state", "reply", "remedy"),
    [
        ("frames: float32[4, 84, 84], legal: bool[9]", "int64[]", "Each request carries 113 kB"),
        ("float32[8]", "float32[50000]", "Each reply carries 200 kB"),
        ("float32[8]", "int64[]", "Sending several states in each request"),
    ],
)
def test_larger_requests_are_no_remedy_for_the_cost_of_large_states(state, reply, remedy):
    device = DeviceInfo("sim", state=state, reply=reply)
    metrics = summarise(lockstep(there=0, back=0, prepare=70, forward=5, reply=10, device=device))
    first = find(RunEvidence(metrics, point_of(observers=4)))[0]
    assert first.code == "agent_bound" and remedy in first.text


def test_the_mention_of_overlap_keeps_what_to_do_if_it_fails():
    metrics = summarise(lockstep(there=0, back=0, prepare=500, forward=1000, reply=500))
    point = point_of(observers=4, in_flight=2, max_batch=4)
    workload = workload_of(Curve("linear", [1, 4], [250, 1000], [0, 0]))
    finding = RunEvidence(metrics, point, workloads=[workload]).with_remedy("x", "A.", "Send less.")
    assert finding.text.endswith("what --overlap True gives. Failing that, send less.")


def timed_workload(costs_us, device="cpu", **times):
    info = DeviceInfo(device, costs_ns=tuple((size, us * 1000) for size, us in costs_us.items()))
    return describe_workloads(lockstep(device=info, **times), [None])[0]


@pytest.mark.parametrize(
    ("device", "think", "alone_us", "share"),
    [
        ("cpu", 1000, 900, 0.9),
        ("cpu", 1000, 500, 0.85),
        ("cpu", 1000, 1100, 1),
        ("cpu", 0, 900, 1),
        ("cuda:0", 1000, 900, 1),
    ],
)
def test_a_cpu_that_paused_is_taken_to_be_faster_without_pauses(device, think, alone_us, share):
    workload = timed_workload({1: 400, 4: alone_us}, device, think=think, forward=1000)
    assert workload.warm_share == pytest.approx(share)
    point = point_of(observers=4)
    paused = replay(workload, point, 0, FREE)
    busy = replay(replace(workload, think_us=[[0]]), point, 0, FREE)
    overlapped = replay(replace(workload, think_us=[[0]]), replace(point, overlap=True), 0, FREE)
    assert overlapped.requests_per_s <= 4001
    assert paused.requests_per_s == pytest.approx(4e6 / (think + 1000), rel=0.01)
    assert busy.requests_per_s == pytest.approx(4000 / share, rel=0.01)


def on_a_gpu(graphed_us, launch=1000):
    """The findings of such a run. The host launches a batch for `launch` us."""
    graphed_ns = tuple((size, graphed_us * 1000) for size in (1, 4) if graphed_us)
    info = DeviceInfo("cuda:0", costs_ns=((1, 10**6), (4, 10**6)), graphed_ns=graphed_ns)
    events = lockstep(there=0, back=0, forward=1000, device=info)
    (workload,) = describe_workloads(events, [None])
    workload = replace(workload, curve=replace(workload.curve, host_us=[launch] * 2))
    return find(RunEvidence(summarise(events), point_of(observers=4), workloads=[workload]))


def test_graphs_are_proposed_where_the_gpu_waits_for_launches():
    first, second = on_a_gpu(200)[:2]
    assert first.changes == second.changes == {"cuda_graphs": True}
    assert second.code == "launch_bound"
    assert "Of the model's 1.00 ms a batch, its kernels need only 200 us" in second.text


def test_graphs_are_not_proposed_where_the_kernels_fill_the_time():
    assert not any("graphs" in finding.text for finding in on_a_gpu(950))


@pytest.mark.parametrize(("launch", "is_mentioned"), [(1000, True), (300, False)])
def test_graphs_of_unknown_cost_are_mentioned_if_launching_takes_long(launch, is_mentioned):
    first = on_a_gpu(None, launch)[0]
    assert "cuda_graphs" not in first.changes
    assert ("only a run shows whether --cuda_graphs True works" in first.text) == is_mentioned


@pytest.mark.parametrize(("device", "is_proposed"), [("sim", True), ("cuda:0", False)])
def test_overlap_costs_a_gpu_more_than_it_gains_on_quick_batches(device, is_proposed):
    times = {"there": 0, "back": 0, "prepare": 30, "forward": 60, "reply": 30}
    metrics = summarise(lockstep(device=DeviceInfo(device), **times))
    workload = workload_of(Curve("linear", [1, 4], [15, 60]))
    evidence = RunEvidence(metrics, point_of(observers=4), workloads=[workload])
    assert ("overlap" in find(evidence)[0].changes) == is_proposed


def test_on_a_gpu_overlap_must_clearly_beat_a_simpler_change():
    times = {"there": 0, "back": 0, "prepare": 100, "forward": 4000, "reply": 100, "think": 1800}
    metrics = summarise(lockstep(device=DeviceInfo("cuda:0"), **times))
    workload = workload_of(Curve("linear", [1, 4], [1000, 4000]), [1800])
    evidence = RunEvidence(metrics, point_of(observers=4), workloads=[workload])
    lead = evidence.weigh({"overlap": True}).rate / evidence.weigh(evidence.remedy.changes).rate
    assert "overlap" not in evidence.remedy.changes and 1.05 < lead < 1.2


def test_a_lone_observer_without_a_server_is_told_of_graphs():
    info = DeviceInfo(
        "cuda:0", costs_ns=((1, 10**6), (4, 10**6)), graphed_ns=((1, 10**5), (4, 10**5))
    )
    events = lockstep(there=0, back=0, forward=1000, device=info)
    point = point_of(observers=1, transport="local", device="cuda", worker=f"{USERS}:check_echo")
    evidence = RunEvidence(summarise(events), point, workloads=describe_workloads(events, [None]))
    assert find(evidence)[0].changes == {"cuda_graphs": True}


def test_without_a_server_a_gpu_s_copies_count_as_the_model_s_cost():
    times = {"there": 0, "back": 0, "prepare": 40, "forward": 40, "reply": 40, "think": 20}
    metrics = summarise(lockstep(device=DeviceInfo("cuda:0"), **times))
    first = find(RunEvidence(metrics, point_of(observers=4, transport="local", device="cuda")))[0]
    assert first.code == "device_bound" and "a request costs 30.0 us in the model" in first.text


def test_a_flat_end_of_a_timed_curve_does_not_make_larger_batches_free():
    curve = timed_workload({1: 250, 2: 990, 4: 1000}, forward=1000).curve
    assert [curve.cost_us(size) for size in (2, 4, 16)] == pytest.approx([990, 1000, 4000])


def test_pauses_are_blamed_on_the_wait_and_not_on_too_few_observers():
    pausing = [30] * 63 + [50_000]
    workload = workload_of(
        Curve("quick", [1], [100]), *(pausing[n:] + pausing[:n] for n in (0, 9, 30, 50))
    )
    waiting = {
        "agent_time": AgentTime(0.02, 0.02, 0.9, 0.06),
        "filling_while": IdleSplit(0.9, 0, 0, 0),
    }
    first = find(evidence_of(point_of(observers=4), workload, **waiting))[0]
    assert (first.code, first.changes) == ("slow_observer", {"max_wait_ms": 0})


def test_more_observers_are_not_proposed_for_cores_that_are_full():
    point, workload = (
        point_of(observers=4, think_ms=9),
        workload_of(Curve("quick", [1], [10]), [9000]),
    )
    for each, expected in ((0.01, {"observers": 8}), (0.5, None)):
        use = CpuUse(host="h", cores=2, used=4 * each, processes=dict.fromkeys(point.ranks, each))
        remedy = evidence_of(point, workload, 9000, cpu=use, requests_per_s=444.0).remedy
        assert (remedy and remedy.changes) == expected


def test_first_calls_come_before_any_forecast():
    calls = FirstCalls(count=3, time_s=0.9, warmed_up_to=5)
    first, *others = find(evidence_of(point_of(), workload_of(FLAT), first_calls=calls))
    assert (first.code, first.changes) == ("first_calls", {"max_batch": 5})
    assert not any(each.changes for each in others)


def test_a_change_must_be_one_and_be_accepted():
    worker = Point(worker="w.py:w")
    for bad in ({"observers": 8}, {"in_flight": 4}, {"observers": 1000}, {"max_batch": 0}):
        assert not changes.is_valid(worker, bad, Options())
    assert changes.apply(worker, {"observers": 3}) == replace(worker, observers=3, world_size=5)


def test_each_point_of_a_sweep_gets_its_own_valid_remedy(measure, virtual, tmp_path):
    done = measure(
        *("--observers", "2,4", "--max_batch", "1,4", "--transport", "shm", "--state_size", 4),
        *("--device", sim(tmp_path, 3), "--duration_s", 0.25, "--warmup_s", 0.05),
    )
    for point, max_batch in ((1, 2), (3, 4)):
        first = done.results()[point - 1]["findings"][0]
        assert first["changes"] == {"max_batch": max_batch}
        assert f"device_bound (point {point})" in done.out
    assert done.report()["best_point"] == 4
    assert "Best: point 4 (observers=4 max_batch=4)" in done.out
    for result in done.results():
        point, proposed = point_of(observers=result["observers"], max_batch=result["max_batch"]), {}
        for finding in result["findings"]:
            assert changes.is_valid(point, finding["changes"], Options())
            assert all(proposed.setdefault(k, v) == v for k, v in finding["changes"].items())


def test_stalls_are_measured_and_marked_in_the_trace(measure, virtual):
    """Three of 1,000 batches take 100 ms, and the others 1 ms."""
    virtual.slowdown = lambda point, repeat, batch: 100 if batch in (200, 500, 800) else 1
    flags = ("--observers", 2, "--transport", "shm", "--warmup_s", 0)
    done = measure("--device", sim(".", 1), *flags)
    (result,) = done.results()
    (worst,) = result["stalls"]
    assert (worst["process"], worst["stage"]) == ("agent", "forward") and "stalls" in codes(result)
    assert (worst["count"], worst["mean_s"]) == (3, pytest.approx(0.1))
    assert result["window_s"] == 1.297 and result["observer latency (seconds)"]["max"] == 0.1
    done.write_files()
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "stall in forward" for event in events) == 3


def test_a_curve_of_another_model_is_named_in_every_output(measure, command):
    flags = ("--device", "sim:rtx3090", "--observers", 1, "--transport", "shm", "--steps", 5)
    done = measure(*flags, "--warmup_s", 0)
    done.write_files()
    texts = [Path("run", name).read_text() for name in ("report.json", "report.html", "trace.json")]
    texts += [done.out, command("report", "run", "--csv").out]
    texts.append(command("compare", "run", "run", code=3).out)
    assert all("723,990 against" in " ".join(text.split()) for text in texts)
    assert 'class="warning">WARNING' in texts[1] and "<code>--episodes" in texts[1]
    own = measure("--config", "deep_cfr", *flags, "--warmup_s", 0, "--run_dir", "own")
    assert own.results()[0]["warnings"] == []


def test_an_overload_is_named_even_when_another_cause_comes_first():
    load = OpenLoop(offered_per_s=1e5, achieved_per_s=4000, never_sent=9, quarters_p50_s=[1] * 4)
    cpu = CpuUse(host="h", cores=2, used=1, processes={})
    evidence = evidence_of(
        point_of(rate=1e5, threads=4), workload_of(FLAT), open_loop=load, cpu=cpu
    )
    first, second, *_ = find(evidence)
    assert (first.code, second.code, second.changes) == ("too_many_threads", "overloaded", {})
