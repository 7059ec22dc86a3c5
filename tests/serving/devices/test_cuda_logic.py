import time
from pathlib import Path

import pytest
import torch

import bench
from bench import timeline
from bench.analysis.read.recordings import read_recordings
from bench.errors import BadInput
from bench.plan.settings import Point
from bench.roles.device_setup import select
from bench.serving.devices.cuda import CudaDevice, padded_sizes
from bench.serving.devices.protocol import Model, run_batch
from bench.store import tables
from bench.workload.models.load import load_model
from tests.launching import USERS
from tests.serving.devices.fake_cuda import FakeCuda

CPU = torch.device("cpu")


@pytest.fixture
def fake(monkeypatch):
    return FakeCuda(monkeypatch)


def test_padded_sizes_always_hold_the_largest():
    assert [padded_sizes(n) for n in (1, 8, 11)] == [[1], [1, 2, 4, 8], [1, 2, 4, 8, 11]]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_crosses_and_returns_with_one_synchronise(fake, graphs):
    model = load_model(Point(model=f"{USERS}:echo"), None, CPU)
    device = CudaDevice(model, 11, time.perf_counter_ns, CPU)
    if graphs:
        device.capture(padded_sizes(11))
    for count, padded in ((11, 11), (3, 4), (1, 1)):
        states = [{"tag": count + n, "pixels": [n, 0, 0], "flag": True} for n in range(count)]
        data = model.signature.state.encode(states)
        device.buffers[0].states[: len(data)] = data
        fake.calls.clear()
        before = time.perf_counter_ns()
        start, end = run_batch(device, count)
        assert before <= start < end <= time.perf_counter_ns()
        assert fake.calls == [f"replay {padded}"] * graphs + ["synchronize"]
        assert device.padded(count) == (padded if graphs else count)
        replies = model.signature.reply.decode(device.buffers[0].replies)[:count]
        assert [reply["tag"] for reply in replies] == [state["tag"] + 1 for state in states]


def test_a_model_that_cannot_be_captured_is_told_why(fake):
    model = load_model(Point(), None, CPU)

    def call(inputs):
        if fake.capturing:
            raise RuntimeError("operation not permitted when stream is capturing\nmore")
        return model.call(inputs)

    device = CudaDevice(Model(call, model.signature), 4, time.perf_counter_ns, CPU)
    with pytest.raises(BadInput, match=r"not permitted when stream is capturing\. .*\.item\(\)"):
        device.capture([4])


def test_agents_share_out_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    assert [str(select(Point(agents=3), k)) for k in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert str(select(Point(agents=2, device="cuda:1+cpu"), 0)) == "cuda:1"
    assert str(select(Point(transport="local"), 0)) == "cpu"


def test_a_span_is_placed_where_the_device_ran_it_without_a_synchronise(fake):
    fake.lag_ns = 200_000_000
    timeline.start("p", folder="tl")
    with timeline.span("backward", device="cuda:0"), timeline.batch([1], device="cuda:0"):
        time.sleep(0.01)
    timeline.flush()
    assert fake.calls == []
    timeline.stop()
    process = read_recordings([Path("tl")]).processes[0]
    events = {event.kind: event for event in process.events}
    host, device = events[tables.SPAN], events[tables.DEVICE_SPAN]
    assert device.start - host.start == pytest.approx(fake.lag_ns, rel=0.25)
    assert device.end - device.start >= 1e7 and not process.dropped
    batch = events[tables.DEVICE_BATCH]
    assert batch.host_start == events[tables.BATCH].start
    result = bench.load("tl")["benchmark_results"][0]
    assert result["agent_time"]["forward"] * result["window_s"] == pytest.approx(
        (batch.end - batch.start) / 1e9
    )
