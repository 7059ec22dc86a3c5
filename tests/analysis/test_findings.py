from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from bench.analysis.findings.catalogue import find, without_repetition
from bench.analysis.findings.evidence import NO_SERVER_SETTING, RunEvidence
from bench.analysis.metrics.profile import summarise_profile
from bench.analysis.metrics.summary import summarise
from bench.analysis.metrics.workload import describe_workloads
from bench.analysis.result import AgentTime, CpuUse, Finding, OpenLoop
from bench.plan.settings import Point
from bench.store import tables
from bench.store.curve import Curve
from tests.analysis.synthetic import lockstep, profiled
from tests.launching import codes, sim

POINT = Point(observers=4, world_size=6, transport="tcp")


PLAIN = summarise(lockstep(rounds=20))


def found(result=None, point=POINT, profile=None, replayed=False, curve=None, rates=(), **stamps):
    events = lockstep(**stamps)
    metrics = structs.replace(summarise(events), **(result or {}))
    workloads = describe_workloads(events, [curve]) if replayed else []
    return [
        each.code for each in find(RunEvidence(metrics, point, profile, workloads, list(rates)))
    ]


def cpu(used, others=None, each_observer=0):
    processes = dict.fromkeys(POINT.observer_names, each_observer)
    return {"cpu": CpuUse(host="h", cores=2, used=used, others=others, processes=processes)}


def load(offered, quarters=(0.01, 0.3, 0.02, 0.01)):
    rates = {"offered_per_s": offered, "achieved_per_s": 1000}
    return {"open_loop": OpenLoop(**rates, never_sent=5, quarters_p50_s=list(quarters))}


def agents(*busy):
    each = [
        structs.replace(
            PLAIN.per_agent[0], name=f"a{k}", agent_time=AgentTime(share, 0, 0, 1 - share)
        )
        for k, share in enumerate(busy)
    ]
    return {"per_agent": each}


def bound(seconds):
    return {"clock": structs.replace(PLAIN.clock, offsets_s={"agent": 5}, worst_bound_s=seconds)}


def profile(launch_us, kernel_us):
    group = lockstep(rounds=10)
    rows = [
        (kind, name, start + after_us * 1000, start + (after_us + length_us) * 1000)
        for start in group.batches.forward_start
        for kind, name, after_us, length_us in (
            (tables.API, "cudaLaunchKernel", 0, launch_us),
            (tables.API, "cudaStreamSynchronize", 70, 30),
            (tables.KERNEL, "gemm", 0, kernel_us),
        )
    ]
    group.processes[0] = replace(group.processes[0], profiled=profiled(rows))
    return summarise_profile(group)


def test_a_plain_run_has_only_its_limit():
    assert found() == ["device_bound"]


SLOWING = np.linspace(100, 140, 2000).round()
SPARSE = {"point": replace(POINT, rate=100, in_flight=64), "replayed": True}
IN_TURN = {"think": 2000, "forward": 2000, "replayed": True}  # at a flat cost, turns lose nothing
STALLING = np.where(np.arange(2000) % 500 == 250, 20_000, 100)


@pytest.mark.parametrize(
    ("code", "provoked", "spared"),
    [
        ("device_bound", {}, {"there": 200}),
        ("agent_bound", {"reply": 150}, {"reply": 50}),
        ("transport_bound", {"back": 150}, {"back": 50}),
        ("observer_bound", {"think": 150}, {"think": 50}),
        (
            "cpu_bound",
            {"think": 150, "back": 200, "result": cpu(2, each_observer=0.4)},
            {"think": 150, "back": 200, "result": cpu(2, each_observer=0.1)},
        ),
        (
            "agent_bound",
            {"think": 20, "reply": 300, "result": cpu(2, each_observer=0.4)},
            {"think": 250, "reply": 300, "result": cpu(2, each_observer=0.4)},
        ),
        (
            "transport_bound",
            {"think": 20, "back": 300, "result": cpu(1.5, each_observer=0.3)},
            {"think": 250, "back": 300, "result": cpu(1.5, each_observer=0.3)},
        ),
        (
            "batch_cannot_fill",
            {"point": replace(POINT, max_batch=5)},
            {"point": replace(POINT, max_batch=4)},
        ),
        (
            "waiting_to_fill",
            {"wait": 10_000, "reason": "deadline", **SPARSE},
            {"wait": 10_000, **SPARSE},
        ),
        (
            "waiting_to_fill",
            {"wait": 300, "reason": "deadline", **SPARSE},
            {"wait": 30, "reason": "deadline", **SPARSE},
        ),
        ("taking_turns", {**IN_TURN, "curve": Curve("linear", [1, 4], [500, 2000])}, IN_TURN),
        ("stalls", {"forward": STALLING}, {"forward": STALLING // 4 + 100}),
        ("keeps_up", {"result": load(1020)}, {"result": load(1500)}),
        ("machine_busy", {"result": cpu(1, others=0.8)}, {"result": cpu(1, others=0.1)}),
        ("cpu_saturated", {"result": cpu(1, others=0.8)}, {"result": cpu(1, others=0.1)}),
        ("repeats_disagree", {"rates": [100, 130, 101]}, {"rates": [100, 110, 101]}),
        (
            "too_many_threads",
            {"point": replace(POINT, threads=3), "result": cpu(1)},
            {"point": replace(POINT, threads=2), "result": cpu(1)},
        ),
        ("agents_unbalanced", {"result": agents(0.95, 0.2)}, {"result": agents(0.95, 0.7)}),
        ("launch_bound", {"profile": profile(10, 34)}, {"profile": profile(68, 60)}),
        ("overloaded", {"result": load(1500)}, {"result": load(1020)}),
        ("overloaded", {"result": load(1040, (0.1, 0.2, 0.3, 0.4))}, {"result": load(1040)}),
        ("cpu_saturated", {"result": cpu(1.9)}, {"result": cpu(1.2)}),
        ("cpu_saturated", {"result": cpu(0.2, others=1.8)}, {"result": cpu(0.04, others=1.8)}),
        ("unstable", {"forward": SLOWING}, {"forward": 100 + SLOWING // 10}),
        ("short_run", {"rounds": 30, "forward": 10_000}, {"rounds": 60, "forward": 10_000}),
        ("short_run", {"rounds": 1000}, {}),
        ("clock_uncertain", {"result": bound(15e-6)}, {"result": bound(2e-6)}),
    ],
)
def test_each_code_is_provoked_and_spared(code, provoked, spared):
    assert code in found(**provoked) and code not in found(**spared)


def texts(point=POINT, resolved=None, **stamps):
    events = lockstep(**stamps)
    metrics = summarise(events)
    metrics = structs.replace(metrics, resolved=structs.replace(metrics.resolved, **resolved or {}))
    return find(RunEvidence(metrics, point, None, describe_workloads(events, [None])))


def test_shm_is_advised_only_on_one_host_and_says_so_after_tcp():
    assert "On one host, try --transport shm" in texts(there=400, back=400)[0].text
    over_rpc = replace(POINT, transport="rpc")
    assert ". Try --transport shm" in texts(over_rpc, there=400, back=400)[0].text
    for apart in ({"hosts": ["a", "b"]}, {"master_addr": "10.0.0.1"}):  # which may share a name
        assert "shm" not in texts(POINT, apart, there=400, back=400)[0].text
        assert texts(over_rpc, apart, there=400, back=400)[0].changes["transport"] == "tcp"


def test_headroom_comes_from_the_mean_cost_and_is_one_figure(virtual, measure):
    virtual.cpu = Curve("flat", [1, 64], [100, 100])
    virtual.slowdown = lambda point, repeat, batch: 1 if batch % 25 else 200
    virtual.reply_us = 40
    (result,) = measure("--observers", 4, "--transport", "shm", "--duration_s", 3).results()
    finding = result["findings"][0]
    # A batch takes 896 us on average, and replying 160 more.
    assert finding["code"] == "device_bound" and "at most 1.18 times" in finding["text"]
    assert finding["text"].count(" times") == 1 and "in_flight" in finding["changes"]


def test_findings_that_say_the_same_are_shown_as_one():
    remedy, changes = "Try --in_flight 4, which should raise the rate.", {"in_flight": 4}
    found = [
        Finding("device_bound", f"It is busy. {NO_SERVER_SETTING}{remedy}", changes),
        Finding("batch_cannot_fill", f"It is small. {NO_SERVER_SETTING}{remedy}", changes),
        Finding("unstable", "It varies."),
        Finding("repeats_disagree", "They vary."),
    ]
    assert [each.text for each in without_repetition(found)] == [
        f"It is busy. It is small. {NO_SERVER_SETTING}{remedy}",
        "They vary.",
    ]
    assert without_repetition(found[1:3]) == found[1:3]


BASE = ("--observers", 3, "--duration_s", 1, "--warmup_s", 0.1)


@pytest.mark.parametrize(
    ("code", "words", "figures"),
    [
        # The model takes 0.1 ms, and each reply 0.01 ms.
        ("device_bound", "--transport shm", "agent's time: 77%, on batches of 3.00"),
        ("agent_bound", "--transport shm --in_flight 30", "90% of its time, 10.0 us a request"),
        ("transport_bound", "--transport rpc", "500 us there and 500 us back"),
        ("observer_bound", "--transport shm --think_ms 20", "would gain at most 0.5%"),
    ],
)
def test_each_limit_comes_first_with_its_figures(code, words, figures, measure, virtual):
    virtual.reply_us = 10
    done = measure(*BASE, "--device", sim(".", 0.1), *words.split())
    first = done.results()[0]["findings"][0]
    assert first["code"] == code and figures in first["text"] and f"- {code}: " in done.out


def test_it_says_why_more_load_helps_an_agent_that_is_the_limit():
    (first, *_) = texts(replace(POINT, transport="shm"), reply=150)
    assert first.code == "agent_bound" and "in_flight" in first.changes
    assert "more load makes larger batches" in first.text


def test_real_processes_show_rpc_as_the_limit_of_a_free_model(measure):
    """The findings are the median repeat's."""
    flags = ("--observers", 3, "--model", "noop", "--transport", "rpc_tcp", "--repeats", 3)
    done = measure(*flags, "--duration_s", 0.5, "--warmup_s", 0.1)
    assert codes(done.results()[0])[0] == "transport_bound" and "- transport_bound: " in done.out


def test_following_a_remedy_fills_the_batch(measure, virtual):
    """A round takes 3 ms on the device and 0.1 ms in transit, whatever the batch."""
    words = ["--device", sim(".", 3), "--transport", "tcp", "--max_batch", 12, *BASE]
    (before,) = measure(*words).results()
    (finding,) = (each for each in before["findings"] if each["code"] == "batch_cannot_fill")
    assert finding["changes"] == {"in_flight": 4}
    assert finding["text"].endswith("Try --in_flight 4, which should raise the rate.")
    (after,) = measure(*words, "--in_flight", 4, "--run_dir", "after").results()
    assert after["mean_batch"] == 12 and "batch_cannot_fill" not in codes(after)
    rates = [result["requests_per_s"] for result in (before, after)]
    assert rates == pytest.approx([3 / 0.0031, 12 / 0.0031], rel=0.004)


def test_the_gain_of_a_faster_device_is_its_share_of_the_rest():
    result = summarise(lockstep(think=550, there=0, prepare=0, forward=450, reply=0, back=0))
    assert "gain at most 82%" in find(RunEvidence(result, POINT))[0].text
