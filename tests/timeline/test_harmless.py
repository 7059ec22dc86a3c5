"""The recorder never changes what its host does."""

import asyncio
import contextlib
import enum
import inspect
import itertools
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import bench
from bench import timeline
from bench.store import tables
from tests.timeline.recording import names, program, recorded


class Hostile:
    def _refuse(self, *args):
        raise RuntimeError

    __str__ = __repr__ = __bool__ = __iter__ = __hash__ = __eq__ = __getattr__ = _refuse


@dataclass(frozen=True)
class Record:
    field: int = 1


CYCLE = []
CYCLE.append(CYCLE)
ODD = [None, 5, 10**5000, "\udc80", b"\xff", [1], {Record(): 2}, CYCLE, np.ones(3), Hostile(), int]


@pytest.mark.parametrize("is_started", [False, True])
def test_no_argument_raises(is_started, command):
    if is_started:
        timeline.start("p", folder="tl")
    for odd in ODD:
        for call in (timeline.mark, timeline.received):
            call(odd, odd, value=odd)
        for call in (timeline.span, timeline.request, timeline.batch):
            with call(odd), call("a", odd, odd), call():
                pass
            with call([odd], idle=odd, device=odd, states=odd, iteration=odd):
                pass
    if is_started:
        process = recorded().processes[0]
        assert len(process.columns) == len(ODD) * 14 and not process.dropped
        assert command("report", "tl").out and command("report", "tl", "--events").out


@pytest.mark.parametrize("option", ["listen", "connect", "keep_last"])
def test_a_wrong_option_of_start_gives_a_warning_and_recording_goes_on(option, caplog):
    for value in ("soon", 0, [3]):
        timeline.start("p", folder="tl", **{option: value})
        timeline.mark("kept")
        assert names(recorded().processes[0]) == ["kept"]
        assert f"{option} must be" in caplog.messages[-1]
    timeline.start("p", folder=None)
    timeline.mark("nowhere")
    assert "cannot start" in caplog.messages[-1]


def test_names_by_keyword_enums_and_a_decorator_without_brackets():
    @timeline.span
    def double(number):
        return 2 * number

    timeline.start("p", folder="tl")
    timeline.mark(name="a")
    timeline.mark(enum.Enum("Phase", "TRAIN").TRAIN)
    with timeline.span(name="b"), timeline.request(key=7), timeline.batch(keys=[7]):
        assert double(2) == 4
    process = recorded().processes[0]
    assert names(process) == ["a", "Phase.TRAIN", "b", "7", "batch", double.__qualname__]
    assert process.events[4].keys == ("7",)


def test_a_tensor_on_a_gpu_is_never_read():
    tensor = SimpleNamespace(is_cpu=False, device="cuda:0", shape=(), item=lambda: 1.5)
    timeline.start("p", folder="tl")
    timeline.mark("a", loss=tensor)
    assert recorded().processes[0].events[0].args == {"loss": "<SimpleNamespace on cuda:0>"}


def test_the_caller_s_iterator_is_left_alone_and_a_temporary_is_read(caplog):
    timeline.start("p", folder="tl")
    held = [iter([1, 2]), (key for key in [1, 2]), map(int, "12"), itertools.chain([1], [2])]
    for keys in held:
        with timeline.batch(keys):
            assert list(keys) == [1, 2]
    with timeline.batch(key for key in [1, 2]), timeline.batch(np.array([1, 2])):
        pass
    keys = [event.keys for event in recorded().processes[0].events]
    assert keys == [("1", "2"), (), (), (), ("1", "2"), ("1", "2")] and len(caplog.messages) == 1
    assert "3 batch(es) have neither" in bench.load("tl")["benchmark_results"][0]["notes"][0]


@pytest.fixture
def clock(monkeypatch):
    """A list whose one item is the recorder's time."""
    timeline.start("p", folder="tl")
    now = [time.perf_counter_ns()]
    monkeypatch.setattr(timeline.recorder, "perf_counter_ns", lambda: now[0])
    return now


def lengths():
    events = recorded().processes[0].events
    return [event.end - event.start for event in events if event.kind == tables.SPAN]


def test_a_generator_is_timed_over_its_own_steps(clock):
    @timeline.span("produce")
    def produce():
        try:
            clock[0] += 1
            sent = yield "first"
            clock[0] += 2
            yield sent
        except KeyError:
            clock[0] += 3
            return "caught"

    steps = produce()
    assert inspect.isgeneratorfunction(produce) and next(steps) == "first"
    clock[0] += 100
    assert steps.send("echo") == "echo"
    with pytest.raises(StopIteration, match="caught"):
        steps.throw(KeyError())
    assert lengths() == [1, 2, 3]


def test_coroutines_and_async_generators_are_timed_and_closed(clock):
    closed = []

    @timeline.span("produce")
    async def produce():
        try:
            while True:
                await asyncio.sleep(0)
                clock[0] += 2
                yield
        finally:
            closed.append(True)

    class Handler:
        async def __call__(self):
            async with contextlib.aclosing(produce()) as steps:
                await anext(steps)
                clock[0] += 100
            assert closed

    asyncio.run(timeline.span("handle")(Handler())())
    assert sorted(lengths()) == [0, 2, 102]


def test_a_signal_handler_may_record_flush_stop_and_raise():
    code = """
        import signal
        def handle(*_):
            timeline.mark("signal")
            timeline.flush()
            raise TimeoutError
        timeline.start("p", folder="tl")
        signal.signal(signal.SIGALRM, handle)
        for turn in range(30):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                while True:
                    timeline.mark("step")
                    if turn % 2:
                        timeline.flush()
            except TimeoutError:
                pass
        signal.signal(signal.SIGALRM, lambda *_: (timeline.stop(), exit()))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while True:
            timeline.mark("step")
            timeline.flush()
    """
    assert program(code).finish().err == ""
    process = recorded().processes[0]
    assert names(process).count("signal") == 30 and process.ending == "stopped"
