"""A server's recording and its report, on made-up stamps with known answers."""

import json
import os
import queue
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench import timeline
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.events import Correction
from bench.analysis.read.saved_run import open_run
from bench.analysis.think_source import read_think_times
from bench.store import chunks, codec, tables
from bench.store.folder import RunFolder
from bench.store.headers import SweepHeader
from tests.launching import ROOT, codes, written
from tests.store.made_up_server import MadeUpServer

AUTO = {"max_wait_ms": "auto"}
STAGES = {
    "backlog": 0,
    "to_agent": 1,
    "queue": 0,
    "prepare": 1,
    "forward": 4,
    "reply": 1,
    "to_observer": 2,
    "unread": 0,
}


def result(**how):
    return bench.load("tl", **how)["benchmark_results"][0]


def stages_ms(found, figure="mean"):
    return {name: round(t[figure] * 1e3, 6) for name, t in found["stages_s"].items() if t}


def shares(found, of_ms):
    return {name: round(share * of_ms, 6) for name, share in found["agent_time"].items()}


def finding(found, code):
    (own,) = (each for each in found["findings"] if each["code"] == code)
    return own


def steady(server, rounds=range(10), slots=(0,), period=20, **how):
    """A chunk for each round."""
    for number in rounds:
        server.batch(dict.fromkeys(slots, number * period), **how)
        server.hand_over()


def one_client(**settings):
    server = MadeUpServer(**settings)
    server.join(0)
    return server


def drop_chunks(pattern, unwanted):
    (path,) = Path("tl").glob(pattern)
    data, ends = path.read_bytes(), np.cumsum([0, *(n for _, n in chunks.read_chunks(path))])
    kept = [data[ends[n] : ends[n + 1]] for n in range(len(ends) - 1) if n not in unwanted]
    path.write_bytes(b"".join(kept))


def test_every_stage_share_and_close_reason_is_exact():
    server = MadeUpServer()
    for slot in (0, 1):
        server.join(slot)
    for start in range(0, 200, 20):
        server.batch({0: start, 1: start + 2}, states=3, reason="full" if start else "all_in")
    server.close()
    found = result()
    assert stages_ms(found) == STAGES | {"queue": 1}
    assert shares(found, 191) == {"forward": 40, "host": 20, "filling": 20, "no_requests": 111}
    assert found["close_reasons"] == {"all_in": 1, "full": 9, "deadline": 0}
    assert found["think_s"]["mean"] == pytest.approx(0.010)
    assert found["states_per_s"] == pytest.approx(60 / 0.191) and found["mean_batch"] == 6
    assert (found["resolved"]["transport"], found["resolved"]["max_batch"]) == ("tcp", 8)
    assert not found["notes"] and not any(found["unpaired"].values())


def test_a_run_s_own_stamps_give_the_run_s_figures():
    run = open_run(RunFolder(ROOT / "tests/samples/0.2.0/run"), SweepHeader)
    events, stamps = run.read_events(1, 0), run.folder.load(1, 0).tables
    events.requests.episode[:] = 0  # a recording measures every request
    unprobed = [replace(process, clock=Correction()) for process in events.processes]
    expected = codec.to_json(summarise(replace(events, processes=unprobed)))
    with pytest.MonkeyPatch.context() as patch:  # the recording starts before its stamps
        patch.setattr("time.perf_counter_ns", lambda: 0)
        server = MadeUpServer()
    server.served, server.batches = (stamps[f"agent/{k}"].copy() for k in ("served", "batches"))
    server.served["slot"] += 1  # the connection
    for slot, name in enumerate(("observer2", "observer3")):
        server.join(slot)
        times = zip(stamps[f"{name}/sends"]["sent"], stamps[f"{name}/receipts"]["received"])
        server.client_stamps += [
            (slot + 1, n, *each, tables.ALL_ALONG) for n, each in enumerate(times, 1)
        ]
    server.close()
    found = result()
    for key in ("requests_per_s", "close_reasons", "agent_time", "agent latency (seconds)"):
        assert found[key] == pytest.approx(expected[key])
    assert stages_ms(found) == stages_ms(expected)


@given(st.lists(st.lists(st.integers(1, 3))))
def test_each_served_request_gets_its_number_on_its_connection(handfuls):
    agent, sent = MadeUpServer().agent, Counter()
    for connections in handfuls:
        expected = [sent.update([each]) or sent[each] for each in connections]
        assert agent._numbers(np.array(connections, int))["number"].tolist() == expected
    agent.close()


def test_a_killed_client_s_unrecorded_requests_shift_none_of_its_successor_s():
    server = one_client()
    steady(server, range(3))
    steady(server, range(3, 5), forward=9, unrecorded=[0])
    server.join(0)
    steady(server, range(5, 10))
    server.close()
    found = result()
    assert found["requests"] == 8 and found["batches"] == 10
    assert stages_ms(found) == stages_ms(found, "p95") == STAGES
    assert found["think_s"]["p95"] == pytest.approx(0.011)
    assert found["unpaired"] == {"requests": 0, "receipts": 0, "batch_keys": 2}
    assert found["notes"][0].startswith("2 of the 10 requests that agent served have no stamps")


def test_stamps_that_come_a_chunk_after_their_request_are_joined_to_it():
    server, late = one_client(), []
    for start in range(0, 200, 20):
        server.batch({0: start})
        server.client_stamps, late = late, server.client_stamps
        server.hand_over()
    server.client_stamps = late
    server.close()
    found = result()
    assert found["requests"] == 10 and stages_ms(found) == STAGES and not found["notes"]


def test_the_time_in_which_a_submitted_reply_lay_ready_is_thinking():
    server = one_client()
    for start in range(0, 400, 40):  # each is answered after 7, and taken up in the 2 after 37
        server.batch({0: start})
        server.client_stamps[-1] = (*server.client_stamps[-1][:3], server.ns(start + 39), 2000)
    server.close()
    found = result()
    assert stages_ms(found) == STAGES and found["think_s"]["mean"] == pytest.approx(0.031)
    assert codes(found)[0] == "observer_bound"


def test_failed_requests_are_counted_and_not_measured():
    server = one_client()
    steady(server, range(4))
    steady(server, range(4, 6), forward=0, failed=1)
    steady(server, range(6, 10))
    server.close()
    found = result()
    assert found["requests"] == 8 and stages_ms(found) == STAGES
    assert found["notes"][0].startswith("The model raised for 2 of the 10 requests")


def test_a_recording_keeps_its_newest_part_and_says_what_it_dropped():
    server = one_client(most_bytes=10**6)
    for first in range(0, 20_000, 2000):
        for number in range(first, first + 2000):
            server.batch({0: number * 20})
        server.hand_over()
    server.close()
    assert 0.75e6 < sum(path.stat().st_size for path in Path("tl").iterdir()) <= 1e6
    found = result()
    dropped = 20_000 - found["batches"]
    assert found["requests"] == found["batches"] and stages_ms(found) == STAGES
    assert found["notes"] == [
        f"To stay within record_mb, agent dropped its oldest {dropped:,} of 20,000 batches."
    ]
    assert found["window"]["end_s"] > 400


def test_a_request_without_its_client_s_stamps_gives_no_wrong_stage():
    server = one_client()
    steady(server, range(3))
    steady(server, [3], unrecorded=[0])
    steady(server, range(4, 7))
    server.close()
    found = result()
    assert stages_ms(found) == STAGES and found["clock"]["out_of_order"] == 0
    assert found["unpaired"] == {"requests": 0, "receipts": 0, "batch_keys": 1}


@pytest.mark.parametrize("cause", ["a stuck disk", "a lost chunk", "the oldest are dropped"])
def test_lost_stamps_are_outside_the_window(cause, monkeypatch):
    def is_full(entry):
        raise queue.Full

    server = one_client()
    steady(server, range(2), forward=9)
    with monkeypatch.context() as patch:
        if cause == "a stuck disk":
            patch.setattr(server.agent._backlog, "put_nowait", is_full)
        server.join(0)
        steady(server, range(2, 4), forward=9)
    steady(server, range(4, 10))
    server.close()
    if cause == "a lost chunk":
        drop_chunks("agent*", [2, 3])
    if cause == "the oldest are dropped":
        drop_chunks("agent*", range(4))
    found = result()
    assert found["requests"] == found["batches"] == 6 and stages_ms(found) == STAGES
    assert shares(found, 109) == {"forward": 24, "host": 12, "filling": 0, "no_requests": 73}
    assert "its longest complete part: 6 of 10 batches" in found["notes"][0]


def test_a_recording_that_is_still_being_written():
    server = one_client()
    steady(server)
    server.close()
    drop_chunks("agent*", range(8, 11))
    (path,) = Path("tl").glob("agent*")
    path.write_bytes(path.read_bytes()[:-50])
    found = result()
    assert found["requests"] == 7 and stages_ms(found) == STAGES
    assert shares(found, 129)["host"] == 14 and not any(found["unpaired"].values())
    assert "is torn" in found["notes"][0] and "of agent may be missing" in found["notes"][1]


def test_without_the_clients_stamps_the_agent_s_side_is_reported():
    server = one_client()
    steady(server, wait=10, reason="deadline", period=30, unrecorded=[0])
    server.close()
    found = result()
    assert found["requests_per_s"] is None and found["close_reasons"]["deadline"] == 10
    assert "10 of the 10 requests" in found["notes"][0] and codes(found) == ["waiting_to_fill"]
    assert found["findings"][0]["changes"] == {"max_wait_ms": "auto"}
    assert "of the mean agent latency of 15.0 ms" in found["findings"][0]["text"]
    assert result(skip=4)["batches"] == 6


def test_a_remote_client_s_clock_is_fitted_to_its_own_requests():
    server = MadeUpServer()
    server.join(0, ahead_ns=10**12)
    steady(server)
    server.close()
    found = result()
    assert found["requests"] == 10 and not any(found["unpaired"].values())
    # No probe can tell the way there from the way back, so each gets half of their sum.
    assert stages_ms(found) == STAGES | {"to_agent": 1.5, "to_observer": 1.5}
    assert found["clock"]["offsets_s"]["client"] == pytest.approx(1000.0005, abs=1e-9)


def test_servers_in_one_folder_keep_their_own_requests_and_settings():
    waiting = one_client(max_wait_ms=20)
    prompt = one_client(origin_ns=waiting.origin_ns, max_wait_ms=5, transport="shm")
    steady(waiting, wait=20, reason="deadline", period=40)
    steady(prompt, forward=6, period=40)
    waiting.close(), prompt.close()
    found = result()
    assert stages_ms(found) == STAGES | {"queue": 10, "forward": 5}
    assert [round(a["agent_time"]["filling"] * 389) for a in found["per_agent"]] == [200, 0]
    text = finding(found, "waiting_to_fill")["text"]
    assert f"100% of batches of {found['per_agent'][0]['name']} waited out max_wait_ms=20" in text
    assert found["resolved"]["transport"] is None and not found["notes"]


def test_an_earlier_server_is_left_out_with_all_its_clients():
    earlier = one_client()
    steady(earlier, forward=9)
    earlier.close()
    later = one_client()
    steady(later)
    later.close()
    found = result()
    assert found["requests"] == 10 and stages_ms(found) == STAGES
    assert found["notes"][0].startswith("1 recording(s) of an earlier run")


def test_what_one_server_lost_is_outside_every_server_s_window():
    whole = one_client()
    lossy = one_client(origin_ns=whole.origin_ns)
    steady(lossy)
    lossy.close()
    drop_chunks("agent*", [3])
    steady(whole)
    whole.close()
    found = result()
    assert found["requests"] == 12
    assert shares(found, 109) == {"forward": 24, "host": 12, "filling": 0, "no_requests": 73}


@pytest.mark.parametrize("has_batches", [False, True])
def test_a_folder_may_also_hold_the_user_s_own_recording(has_batches, monkeypatch):
    timeline.start("learner", "tl")
    server = one_client()
    steady(server, wait=10, reason="deadline", period=30)
    times = iter([server.ns(19), server.ns(29)])
    monkeypatch.setattr("bench.timeline.recorder.perf_counter_ns", lambda: next(times))
    with timeline.batch([0]) if has_batches else timeline.span("train"):
        pass
    server.close()
    timeline.stop()
    found = result()
    expected = STAGES | {"queue": 10}
    if has_batches:  # `bench.timeline` has no stamp for the reply
        expected = {"to_agent": 1, "queue": 10, "prepare": 1, "forward": 4, "to_observer": 3}
    assert stages_ms(found) == expected and "waiting_to_fill" in codes(found)
    assert found["batches"] == 10 + has_batches


def test_updates_are_spans_in_the_trace_and_every_event_is_listed(command):
    server = one_client()
    for start in range(0, 200, 20):
        server.batch({0: start})
        server.update(start + 9, start + 19)
    server.close()
    assert "call update less often" in " ".join(command("report", "tl").out.split())
    events = json.loads(Path("tl/trace.json").read_text())["traceEvents"]
    updates = [(each["dur"], each["args"]) for each in events if each["name"] == "update"]
    assert updates == [
        (10_000, {"model": "default", "version": version}) for version in range(1, 11)
    ]
    (found,) = written("tl")["benchmark_results"]
    assert shares(found, 199)["host"] == 120 and "agent_bound" not in codes(found)
    lines = [line.split("\t")[1:] for line in command("report", "tl", "--events").out.splitlines()]
    assert len(lines) - 1 == sum(each["events"] for each in written("tl")["recordings"]) == 40
    assert lines[1:5] == [
        ["client", "-", "request", 'model="default" version=0 states=1 duration_us=9000.0'],
        ["agent", "-", "received", "states=1"],
        ["agent", "-", "batch", 'model="default" version=0 requests=1 states=1 duration_us=6000.0'],
        ["agent", "-", "update", 'model="default" version=1 duration_us=10000.0'],
    ]


def test_each_request_in_the_trace_names_its_model_and_version(command):
    server = one_client()
    server.batch({0: 0}, version=3)
    server.batch({0: 20}, model=1, version=5)
    server.close()
    command("report", "tl")
    events = json.loads(Path("tl/trace.json").read_text())["traceEvents"]
    assert [each["args"] for each in events if each["name"] == "request" and "dur" in each] == [
        {"model": "default", "version": 3},
        {"model": 'the "old" one', "version": 5},
    ]


def test_skip_and_think_from_read_a_server_s_recording():
    server = one_client()
    steady(server, states=3)
    server.close()
    assert result(skip=4)["requests"] == 6
    assert vars(read_think_times("tl")) == {"think_us": [11_000], "states": [3], "counts": [9]}


@pytest.mark.parametrize(
    ("apart", "forward", "changes"),
    [(0.5, 1, AUTO), (0.5, 10, AUTO), (6, 6, None), (0.5, 30, None)],
    ids=["cheap batches", "costly batches", "requests trickle in", "a small part"],
)
def test_another_wait_is_proposed_only_where_it_must_help(apart, forward, changes):
    server = one_client()
    server.join(1)
    period = 15 + forward + 0.1
    for start in np.arange(10) * period:
        server.batch({0: start, 1: start + apart}, wait=10, forward=forward, reason="deadline")
    server.close()
    found = result()
    if changes is None:
        assert "waiting_to_fill" not in codes(found)
        return
    own = finding(found, "waiting_to_fill")
    assert own["changes"] == changes and "--" not in own["text"]
    assert f"about 9.75 ms of the mean latency of {14.75 + forward:.1f} ms" in own["text"]
    assert not {"transport_bound", "observer_bound"} & set(codes(found))


def test_waiting_for_a_client_that_then_leaves_is_not_the_agent_s_work():
    server = one_client()
    steady(server, wait=8, period=20, reason="client_left")
    server.close()
    found = result()
    assert shares(found, 197) == {"forward": 40, "host": 20, "filling": 80, "no_requests": 57}
    assert found["filling_while"]["thinking"] == pytest.approx(80 / 197) and not found["stalls"]
    assert found["close_reasons"] == {"all_in": 10, "full": 0, "deadline": 0}


def test_an_agent_that_wakes_late_does_not_blame_its_clients():
    server = one_client()
    steady(server, wait=8, period=20)
    server.close()
    assert shares(result(), 197) == {"forward": 40, "host": 100, "filling": 0, "no_requests": 57}


@pytest.mark.parametrize(
    ("times", "code", "words"),
    [
        ({"period": 20, "forward": 14}, "device_bound", "70%"),
        ({"period": 20, "forward": 1, "reply": 14}, "agent_bound", "15.0 ms a request"),
        ({"period": 40}, "observer_bound", "31.0 ms a request"),
        ({"period": 5, "forward": 0.5, "reply": 0.1}, "transport_bound", "1.00 ms there"),
    ],
)
def test_the_bottleneck_is_named(times, code, words):
    server = one_client()
    steady(server, **times)
    server.close()
    found = result()
    assert codes(found) == [code, "short_run"] and words in found["findings"][0]["text"]


def test_clients_that_each_ask_once_have_no_think_time():
    server = MadeUpServer()
    for start in range(0, 400, 40):
        server.join(0, pid=7)
        server.batch({0: start})
    server.close()
    found = result()
    assert stages_ms(found) == STAGES and found["think_s"] is None


def test_a_stall_of_the_model_is_found():
    server = one_client()
    steady(server)
    server.batch({0: 200}, forward=100)
    server.close()
    assert "agent stalls in `forward`: 1 time(s)" in finding(result(), "stalls")["text"]


def test_a_newer_format_is_refused(monkeypatch):
    monkeypatch.setattr(chunks, "SERVER_FORMAT", 3)
    one_client().close()
    with pytest.raises(bench.BadInput, match="has format 3, newer than our 2"):
        result()


def test_batches_that_contradict_their_requests_are_damage():
    server = one_client()
    server.batch({0: 0})
    server.served.clear()
    server.close()
    with pytest.raises(bench.BadInput, match=r"is damaged.*do not hold the requests"):
        result()


def test_a_server_that_served_nothing_has_an_empty_report():
    one_client().close()
    assert result()["requests"] == result()["batches"] == 0


def test_a_client_s_idle_spans_are_blocked_time_and_replies_know_their_weights_age(monkeypatch):
    timeline.start("actor", folder="tl")
    server, now = MadeUpServer(), [0]
    monkeypatch.setattr(timeline.recorder, "perf_counter_ns", lambda: server.ns(now[0]))
    server.join(0, pid=os.getpid())
    for version, start in enumerate(range(0, 1000, 100)):
        server.batch({0: start}, version=version)
        now[0] = start + 9
        with timeline.span("put", idle=True):
            now[0] = start + 99
        server.update(start + 69, start + 70)
    timeline.stop()
    server.close()
    found = result()
    assert found["observer_time"]["blocked"] == pytest.approx(0.9, abs=0.01)
    assert found["think_s"]["mean"] == pytest.approx(0.001)
    assert found["weights_age_s"] == pytest.approx(dict.fromkeys(("mean", "p50", "p95"), 0.039))
