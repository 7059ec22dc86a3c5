"""The recorder's spans lie where the GPU ran them. On the mock, a cycle of `_sleep` takes 1 ns."""

import threading
from pathlib import Path

import pytest
import torch

import bench
from bench import timeline
from bench.analysis.read.recordings import read_recordings
from bench.store import tables

MS = 1_000_000


@pytest.fixture(autouse=True)
def recording():
    timeline.start("p", folder="tl")
    yield
    timeline.stop()
    torch.cuda.synchronize()


def events_by_kind():
    timeline.stop()
    process = read_recordings([Path("tl")]).processes[0]
    assert not process.dropped
    return {event.kind: event for event in process.events}


def test_a_span_waits_behind_earlier_work_and_the_host_does_not():
    with torch.cuda.device(1):
        torch.cuda._sleep(500 * MS)
        with timeline.span("backward", device="cuda:1"), timeline.batch([1], device="cuda:1"):
            torch.cuda._sleep(20 * MS)
        timeline.flush()
        assert not torch.cuda.current_stream().query()
    events = events_by_kind()
    host, device = events[tables.SPAN], events[tables.DEVICE_SPAN]
    assert 400 * MS < device.start - host.start <= 500 * MS
    assert device.end - device.start == pytest.approx(20 * MS, abs=1000)
    assert events[tables.DEVICE_BATCH].host_start == events[tables.BATCH].start
    result = bench.load("tl")["benchmark_results"][0]
    assert result["agent_time"]["forward"] * result["window_s"] == pytest.approx(0.02, abs=1e-6)


def test_on_a_shared_gpu_a_span_begins_when_the_gpu_turns_to_it(monkeypatch):
    monkeypatch.setenv("MOCK_CUDA_SHARED_MS", "20")
    with timeline.span("forward", device="cuda:0"):
        torch.cuda._sleep(MS)
    events = events_by_kind()
    assert events[tables.DEVICE_SPAN].start - events[tables.SPAN].start > 10 * MS


def test_no_stream_of_the_user_s_is_waited_for():
    streams = [torch.cuda.Stream(priority=p) for p in (0, -1) for _ in range(32)]  # torch's pools
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(3000 * MS)
    torch.cuda._sleep(200 * MS)
    with timeline.span("forward", device="cuda:0"):
        torch.cuda._sleep(MS)
    events = events_by_kind()
    assert not any(stream.query() for stream in streams)
    assert 100 * MS < events[tables.DEVICE_SPAN].start - events[tables.SPAN].start <= 200 * MS


def test_reading_spans_spoils_no_capture():
    with timeline.span("before", device="cuda:0"):
        values = torch.ones(2, device="cuda")
    graph, flusher = torch.cuda.CUDAGraph(), threading.Thread(target=timeline.flush)
    with torch.cuda.graph(graph), timeline.span("captured", device="cuda:0"):
        doubled = 2 * values
        flusher.start()
        flusher.join()
    graph.replay()
    assert doubled.tolist() == [2, 2] and events_by_kind()[tables.DEVICE_SPAN].name == "before"
