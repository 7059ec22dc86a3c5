import asyncio
import signal
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import bench
from bench import timeline
from bench.analysis.read.recordings import read_recordings
from bench.timeline import writer
from tests.launching import ROOT, Launch, free_port, launch, site, until


@pytest.fixture(autouse=True)
def stopped():
    yield
    timeline.stop()


def recorded():
    timeline.stop()
    return read_recordings([Path("tl")])


def names(process):
    return [event.name for event in process.events]


def program(code, **how):
    source = "import os, time\nfrom bench import timeline\n" + textwrap.dedent(code)
    env = how.pop("env", {})
    env["PYTHONPATH"] = f"{env.get('PYTHONPATH', '')}:{ROOT}"
    return Launch("-c", source, launcher=[sys.executable], env=env, **how)


def test_calls_before_start_do_nothing_but_a_decorator_works_later():
    @timeline.span("step", size=3)
    def step(depth):
        return depth and step(depth - 1)

    with timeline.span("early"), timeline.request(1), timeline.batch([1]):
        timeline.mark("early")
        timeline.received(1)
    step(0)
    with pytest.raises(KeyError), timeline.span("early"):
        raise KeyError
    timeline.start("p", folder="tl")
    step(1)
    outer, inner = recorded().processes[0].events
    assert outer.start < inner.start < inner.end < outer.end and inner.args == {"size": 3}


def test_threads_coroutines_exceptions_and_odd_arguments():
    @timeline.span("nap")
    async def nap():
        await asyncio.sleep(0.01)

    timeline.start("p", folder="tl")
    thread = threading.Thread(target=timeline.mark, args=["other"])
    thread.start()
    thread.join()
    asyncio.run(nap())
    with (
        pytest.raises(KeyError),
        timeline.span("fails", loss=float("nan"), n=np.int8(3), name=set()),
    ):
        raise KeyError
    other, slept, failed = recorded().processes[0].events
    assert other.thread != failed.thread and slept.end - slept.start >= 1e7
    assert failed.args == {"loss": "nan", "n": 3, "name": "set()"}


def test_keep_last_keeps_the_newest_in_a_bounded_file():
    timeline.start("p", folder="tl", keep_last=5)
    for number in range(200):
        timeline.mark(str(number))
        if number % 2:
            timeline.flush()
    found = recorded()
    assert names(found.processes[0]) == ["195", "196", "197", "198", "199"]
    assert found.notes == ["p dropped 195 of its 200 events."]
    assert next(Path("tl").iterdir()).stat().st_size < 20_000


def test_a_full_buffer_drops_the_oldest_and_counts_them(monkeypatch):
    monkeypatch.setattr(writer, "MOST_BUFFERED", 10)
    monkeypatch.setattr(writer, "FLUSH_S", 100)
    timeline.start("p", folder="tl")
    for number in range(100):
        timeline.mark(str(number))
    until(lambda: len(timeline.recorder._events) == 10)
    process = recorded().processes[0]
    assert process.dropped == 90 and names(process)[0] == "90"


def test_a_killed_program_keeps_what_was_flushed_and_a_torn_chunk_is_skipped():
    code = """
        timeline.start("p", folder="tl")
        timeline.mark("first")
        timeline.flush()
        timeline.mark("second")
        assert "torch" not in __import__("sys").modules
        time.sleep(2.5)
        os.kill(os.getpid(), 9)
    """
    program(code).finish(-signal.SIGKILL)
    assert names(recorded().processes[0]) == ["first", "second"]
    path = next(Path("tl").iterdir())
    path.write_bytes(path.read_bytes()[:-7])
    found = recorded()
    assert names(found.processes[0]) == ["first"] and "torn" in found.notes[0]


def test_forked_children_get_their_own_files_and_repeat_nothing():
    code = f"""
        import multiprocessing
        def renamed():
            timeline.start("worker", folder="tl")
            timeline.mark("renamed")
        timeline.start("p", folder="tl", listen={free_port()})
        timeline.mark("parent")
        for target in (lambda: timeline.mark("child"), renamed, int):
            child = multiprocessing.get_context("fork").Process(target=target)
            child.start()
            child.join()
        timeline.mark("parent again")
    """
    assert program(code).finish().err == ""
    found = sorted(names(process) for process in recorded().processes)
    assert found == [["child"], ["parent", "parent again"], ["renamed"]]


def test_a_full_disk_and_a_missing_clock_give_one_warning_each():
    code = f"""
        import resource
        timeline.start("p", folder="tl", connect={free_port()})
        timeline.mark("kept")
        timeline.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, -1))
        for _ in range(3):
            for _ in range(1000):
                timeline.mark("lost")
            timeline.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        with timeline.span("on the host", device="cuda:99"):
            pass
    """
    warnings = program(code).finish().err.splitlines()
    assert [line.split()[3:5] for line in warnings] == [
        *(["cannot", "write"], ["cannot", "time"], ["no", "clock"])
    ]
    process = recorded().processes[0]
    assert names(process) == ["kept", "on the host"] and process.dropped == 3000


def test_an_earlier_run_in_the_same_folder_is_left_out():
    for word in ("old", "new"):
        timeline.start("p", folder="tl")
        timeline.mark(word)
        timeline.stop()
        time.sleep(0.01)
    found = recorded()
    assert [names(each) for each in found.processes] == [["new"]] and "earlier" in found.notes[0]


def test_folders_of_several_hosts_merge(tmp_path):
    port, ahead_s = free_port(), 7200
    timeline.start("server", folder="a", listen=port)

    def elsewhere(host):
        return site(
            tmp_path,
            "import socket, time\nreal = time.perf_counter_ns\n"
            f"time.perf_counter_ns = lambda: real() + {ahead_s * 10**9}\n"
            f"socket.gethostname = lambda: {host!r}",
        )

    timeline.mark("before")
    code = 'timeline.start("{0}", folder="{0}", connect={1}); timeline.mark("between")'
    program(code.format("b", port), env=elsewhere("b")).finish()
    program(code.format("c", None), env=elsewhere("c")).finish()
    timeline.mark("after")
    timeline.stop()
    result = bench.load("a", "b", "c")["benchmark_results"][0]
    clock = result["clock"]
    assert abs(clock["offsets_s"]["b"] - ahead_s) <= clock["bounds_s"]["b"] < 0.01
    assert clock["offsets_s"]["c (uncorrected)"] is None
    assert result["findings"][0]["code"] == "clock_uncertain"
    lines = launch("report", "a", "b", "c", "--events").out.splitlines()[1:]
    assert [line.split("\t")[1] for line in lines] == ["server", "b", "c (uncorrected)", "server"]
