import asyncio
import shutil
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
from bench.timeline import buffer, writer
from tests.launching import ROOT, Launch, free_port, launch, site, until
from tests.timeline.recording import names, program, recorded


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
        timeline.span("fails", loss=float("nan"), n=np.int8(3), name=range(2)),
    ):
        raise KeyError
    other, slept, failed = recorded().processes[0].events
    assert other.thread != failed.thread and slept.end - slept.start >= 1e7
    assert failed.args == {"loss": "nan", "n": 3, "name": "range(0, 2)"}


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


def test_keep_last_bounds_a_process_that_only_probes(monkeypatch):
    monkeypatch.setattr("bench.timeline.reference_clock.PROBE_S", 0)
    port = free_port()
    timeline.start("p", folder="tl", listen=port, connect=port, keep_last=5)
    timeline.mark("only")
    prober, sizes = timeline.recorder._writer._prober, []
    for _ in range(60):
        until(lambda: prober.unsaved)
        timeline.flush()
        sizes.append(next(Path("tl").glob("*.timeline")).stat().st_size)
    assert max(sizes) < 25_000
    assert names(recorded().processes[0]) == ["only"]


def test_a_full_buffer_drops_events_and_counts_them(monkeypatch):
    monkeypatch.setattr(buffer, "MOST_BYTES", 1)
    monkeypatch.setattr(writer, "FLUSH_S", 100)
    timeline.start("p", folder="tl")
    for number in range(2000):
        timeline.mark(str(number))
    assert read_recordings([Path("tl")]).processes[0].ending == "cut_short"
    found = recorded()
    kept = names(found.processes[0])
    assert kept == [str(number) for number in range(len(kept))] and 300 < len(kept) < 2000
    assert found.notes == [f"p dropped {2000 - len(kept):,} of its 2,000 events."]


def test_threads_lose_and_repeat_nothing_while_blocks_change(monkeypatch):
    monkeypatch.setattr(buffer, "SMALLEST_BLOCK", 1024)
    monkeypatch.setattr(buffer, "LARGEST_BLOCK", 1024)
    monkeypatch.setattr(writer, "FLUSH_S", 0.001)
    timeline.start("p", folder="tl")

    def count(thread):
        for number in range(1000):
            timeline.mark(f"{thread}/{number}")

    threads = [threading.Thread(target=count, args=[each]) for each in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    found = names(recorded().processes[0])
    assert sorted(found) == sorted(f"{t}/{n}" for t in range(4) for n in range(1000))
    assert [path.suffix for path in Path("tl").iterdir()] == [".timeline"]


KILLED = """
    timeline.start("p", folder="tl")
    for number in range(3000):
        timeline.mark(str(number))
        if number in (10, 700):
            timeline.flush()
    assert "torch" not in __import__("sys").modules
    os.kill(os.getpid(), 9)
"""


def test_a_killed_program_keeps_every_event_once():
    program(KILLED).finish(-signal.SIGKILL)
    found, everything = recorded(), [str(number) for number in range(3000)]
    assert names(found.processes[0]) == everything and not found.processes[0].dropped
    assert found.notes[0].startswith("Killed or still running: p.")
    for path in Path("tl").glob("*.tail"):
        path.unlink()
    found = recorded()
    assert names(found.processes[0])[:701] == everything[:701]
    assert found.notes[0].startswith("The last events of p may be missing")


def test_a_torn_chunk_is_skipped_and_its_events_are_found_in_the_tail():
    timeline.start("p", folder="tl")
    for name in ("first", "second"):
        timeline.mark(name)
        timeline.flush()
    shutil.copytree("tl", "copy")
    path = next(Path("copy").glob("*.timeline"))
    path.write_bytes(path.read_bytes()[:-7])
    found = read_recordings([Path("copy")])
    assert names(found.processes[0]) == ["first", "second"] and "torn" in found.notes[0]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_workers_of_pools_lose_nothing_and_keep_their_signals(method):
    Path("games.py").write_text(
        textwrap.dedent(f"""
        import multiprocessing, signal
        from bench import timeline
        def game(number):
            with timeline.span("game", number=number):
                assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        def start():
            timeline.start("worker", folder="tl")
        if __name__ == "__main__":
            if "{method}" == "fork":
                start()
            for first in (0, 50):
                initializer = start if "{method}" == "spawn" else None
                with multiprocessing.get_context("{method}").Pool(2, initializer) as pool:
                    pool.map(game, range(first, first + 50))
        """)
    )
    Launch("games.py", launcher=[sys.executable], env={"PYTHONPATH": str(ROOT)}).finish()
    events = [event for process in recorded().processes for event in process.events]
    assert sorted(event.args["number"] for event in events) == list(range(100))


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
                timeline.mark("late")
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
    assert names(process) == ["kept", *["late"] * 3000, "on the host"] and not process.dropped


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
