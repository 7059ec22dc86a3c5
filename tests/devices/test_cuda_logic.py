import ast
import itertools
import time
from pathlib import Path

import pytest
import torch

from bench.devices import cuda
from bench.devices.cuda import CudaDevice, padded_sizes
from bench.devices.protocol import run_batch
from bench.models.load import load_model
from bench.plan.engine import engine_spec
from bench.plan.settings import Point
from tests.devices.fake_cuda import FakeCuda
from tests.launching import USERS

CPU = torch.device("cpu")
ECHO = load_model(engine_spec(Point(model=f"{USERS}:echo")), CPU)


@pytest.fixture
def fake(monkeypatch):
    return FakeCuda(monkeypatch)


def test_padded_sizes_always_hold_the_largest():
    assert [padded_sizes(n) for n in (1, 8, 11)] == [[1], [1, 2, 4, 8], [1, 2, 4, 8, 11]]
    assert padded_sizes(640, unit=128) == [128, 256, 512, 640]


def test_a_large_batch_is_padded_by_at_most_a_ninth():
    sizes = padded_sizes(65_536)
    assert len(sizes) < 100 and sizes[:7] == [1, 2, 4, 8, 16, 24, 32]
    assert all(
        1 - (low + 1) / high <= 1 / 9 for low, high in itertools.pairwise(sizes) if low >= 64
    )


def opened(model, pairs, graphs):
    device = CudaDevice(model, 11, time.perf_counter_ns, CPU, pairs)
    if graphs:
        device.capture(padded_sizes(11))
    return device


def fill(device, buffer, count, first_tag):
    states = [{"tag": first_tag + n, "pixels": [n, 0, 0], "flag": True} for n in range(count)]
    data = device.signature.state.encode(states)
    device.buffers[buffer].states[: len(data)] = data
    return [state["tag"] + 1 for state in states]


def tags_in(device, buffer, count):
    replies = device.signature.reply.decode(device.buffers[buffer].replies)[:count]
    return [reply["tag"] for reply in replies]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_batch_crosses_and_returns_with_one_synchronise(fake, graphs):
    with fake:
        device = opened(ECHO, 1, graphs)
        for count, padded in ((11, 11), (3, 4), (1, 1)):
            expected = fill(device, 0, count, count)
            fake.calls.clear()
            before = time.perf_counter_ns()
            start, end = run_batch(device, count)
            assert before <= start < end <= time.perf_counter_ns()
            assert fake.calls == ["replay"] * graphs + ["synchronize"]
            assert device.padded(count) == (padded if graphs else count)
            assert tags_in(device, 0, count) == expected


def serve_batches(fake, pairs, graphs):
    """Keep every buffer busy, as the loop does, and check each answer and its stamps."""
    with fake:
        device, running, last_end = opened(ECHO, pairs, graphs), [], 0
        for turn, count in enumerate([11, 3, 1, 7, 11, 2, 0, 0]):
            if count:
                expected, before = (
                    fill(device, turn % pairs, count, 100 * turn),
                    time.perf_counter_ns(),
                )
                running.append((turn % pairs, expected, before, device.submit(turn % pairs, count)))
            if running and (len(running) == pairs or not count or device.ready(running[0][3])):
                buffer, expected, before, ticket = running.pop(0)
                start, end = device.wait(ticket)
                assert tags_in(device, buffer, len(expected)) == expected
                assert max(before, last_end) <= start < end <= time.perf_counter_ns()
                last_end = end
        device.run_back_to_back(3, 2)
        assert fake.is_idle


def serve_in_every_way(monkeypatch, skipped=None):
    for seed, pairs, graphs in itertools.product(range(6), (1, 2), (False, True)):
        serve_batches(FakeCuda(monkeypatch, seed, skipped), pairs, graphs)


def test_answers_are_right_in_any_order_that_cuda_allows(monkeypatch):
    serve_in_every_way(monkeypatch)


WAITS = [
    node.lineno
    for node in ast.walk(ast.parse(Path(cuda.__file__).read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("synchronize", "wait_event", "wait_stream")
]


@pytest.mark.parametrize("line", WAITS)
def test_no_wait_can_be_taken_out(line, monkeypatch):
    assert len(WAITS) >= 5
    with pytest.raises((AssertionError, RuntimeError)):
        serve_in_every_way(monkeypatch, skipped=line)
