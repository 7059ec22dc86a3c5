"""Groups whose every stamp is known, made without processes."""

import numpy as np

from bench.analysis.read.events import (
    Batches,
    DeviceInfo,
    Events,
    Process,
    Profiled,
    Requests,
    Setup,
)
from bench.store.tables import CLOSE_REASONS

US = 1000
CPU = DeviceInfo("cpu", "a CPU")


def profiled(rows):
    """Each row is a kind, a name, a start and an end, on one thread and one device."""
    kind, name, start, end = zip(*rows)
    times = np.array([start, end], float)
    return Profiled(np.array(kind), np.array(name, object), *times, *np.zeros((2, len(rows)), int))


def lockstep(
    *,
    think=0,
    there=20,
    wait=0,
    prepare=5,
    forward=100,
    reply=5,
    back=20,
    rounds=2000,
    reason="all_in",
    device=CPU,
):
    """Four observers in step with one agent. Times are microseconds; `forward` may be an array."""
    steps = np.broadcast_arrays(think, there, wait, prepare, forward, reply, back, np.zeros(rounds))
    ends = np.cumsum(np.column_stack(steps[:-1]) * US, dtype=float).reshape(rounds, -1)
    sent, read, closed, started, ended, replied, received = ends.T
    count = np.full(rounds, 4)
    batches = Batches(
        agent=np.zeros(rounds, int),
        first_read=read,
        last_read=read,
        closed=closed,
        gathered=started,
        submitted=ended,
        awaited=ended,
        forward_start=started,
        forward_end=ended,
        ready=ended,
        done=replied,
        waited=closed - np.append(0, replied[:-1]),
        read_during_forward=np.zeros(rounds),
        requests=count,
        states=count,
        padded=count,
        reason=np.full(rounds, CLOSE_REASONS.index(reason)),
        model=np.zeros(rounds, int),
        version=np.zeros(rounds, int),
    )
    stamps = (sent - think * US, sent, sent, read, replied, received)
    requests = Requests(
        *(np.repeat(np.arange(1, 5), rounds), *np.zeros((2, 4 * rounds), int)),
        *(np.tile(np.arange(rounds), 4), np.ones(4 * rounds, int)),
        *(np.tile(stamp, 4) for stamp in stamps),
    )
    agent = Process(name="agent", role="agent", host="h", device=device)
    observers = [Process(name=f"observer{n}", role="observer", host="h") for n in range(2, 6)]
    return Events(
        source="run",
        setup=Setup(transport="tcp"),
        processes=[agent, *observers],
        requests=requests,
        batches=batches,
        wall_ns=0,
    )
