"""The engine and its transports together, against clients that break the rules."""

import contextlib
import random
import socket
import threading
import time

import numpy as np
import pytest
import torch

from bench.devices.cpu import CpuDevice, ThreadedCpuDevice
from bench.devices.protocol import Model
from bench.engine.device_setup import slots_of
from bench.engine.engine import Engine
from bench.engine.log import BatchLog
from bench.errors import PeerLost, RunFailed
from bench.plan.engine import engine_spec
from bench.plan.sweep import make_plan
from bench.wire.frames import HEADER, OK
from bench.wire.handshake import ANY_INDEX, HELLO, Full, join
from bench.wire.layout import Layout, Signature
from bench.wire.shm_client import ShmClient
from bench.wire.slots import Slots
from bench.wire.tcp_client import TcpClient
from bench.wire.transport import open_server
from tests.launching import until

NUMBER = Layout.of(np.int64(0))
NEGATES = Model(lambda inputs: [-inputs[0]], Signature(NUMBER, NUMBER, None))
MOST = 3
ODD_VALUES = [0, 1, 2, MOST + 1, 2**31, 2**63 - 1]


class Running:
    def __init__(self, transport, games=1, overlap=False, max_wait_ms=0.5):
        flags = {"observers": 5, "in_flight": games, "max_wait_ms": max_wait_ms}
        flags |= {"states_per_request": MOST, "think_from": "requests of any size"}
        spec = engine_spec(make_plan({k: str(v) for k, v in flags.items()}).points[0])
        self.slots, clock = slots_of(spec, NEGATES.signature), time.perf_counter_ns
        self.kind = TcpClient if transport == "tcp" else ShmClient
        self.transport = open_server(transport, "127.0.0.1", self.slots, clock)
        with torch.inference_mode():
            device = (ThreadedCpuDevice if overlap else CpuDevice)(NEGATES, spec.batch_limit, clock)
        self.engine = Engine(spec, self.transport.waiter, BatchLog(), clock)
        self.engine.add_copies(self.transport, [device], spec.batch_limit)
        self.transport.on_leave = lambda index, error: self.engine.between_batches(
            lambda: self._make_room(index)
        )
        self.thread = threading.Thread(
            target=torch.inference_mode()(self.engine.serve), daemon=True
        )

    def _make_room(self, index):
        """As a server does, but for clients with several games too."""
        batcher = self.engine._scheduler.batchers[0]
        for slot in range(self.slots.count)[self.slots.of(index)]:
            batcher.join(slot, batcher.leave(slot))
        self.transport.vacate(index)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *error):
        self.engine.stop()
        self.thread.join()

    def client(self):
        def joined():
            with contextlib.suppress(Full):  # until the engine has seen that another left
                return join(self.transport.address, ANY_INDEX, 10)

        return self.kind(until(joined), self.slots)

    def replies(self, client, count):
        found = {}
        while len(found) < count:
            assert self.thread.is_alive()
            for game in client.poll(10**7):
                found[game] = np.frombuffer(client.reply(game), np.int64).tolist()
        return found


def misbehave(client, games, rng):
    game, states = rng.randrange(games), bytes(8 * rng.randint(1, MOST))
    kind = rng.choice(["request", "request", "burst", "header", "header"])
    if kind != "header":  # with no regard for a request that is under way
        for each in range(games) if kind == "burst" else [game]:
            client.send(each, states)
    elif isinstance(client, TcpClient):
        fields = [game, 1, client._numbers[game] + 1, 0, OK]
        fields[rng.randrange(5)] = rng.choice(ODD_VALUES) % 2**32
        client._sock.send((HEADER.pack(*fields) + states)[: rng.choice([None, 5, 26])])
    else:
        client.send(game, states)
        client._announce()
        field = rng.choice([client._numbers, client._counts, client._sent_ns])
        field[game] = rng.choice(ODD_VALUES) % 256**field.itemsize
    client.flush()


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize(("games", "overlap"), [(1, False), (1, True), (3, False), (70, True)])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 20))]
)
def test_an_honest_client_always_gets_its_own_replies(transport, games, overlap, seed):
    rng = random.Random(seed)
    with Running(transport, games, overlap) as running:
        clients = [running.client() for _ in range(5)]
        for _ in range(40):
            rng.shuffle(clients)
            honest, offenders, due = clients[:3], clients[3:], []
            for client in honest:
                sizes = [rng.randint(1, MOST) for _ in range(games)]
                asked = {g: rng.sample(range(1, 10**9), size) for g, size in enumerate(sizes)}
                for game, states in asked.items():
                    client.send(game, np.array(states).tobytes())
                client.flush()
                due.append({game: [-x for x in states] for game, states in asked.items()})
                for offender in offenders:
                    with contextlib.suppress(PeerLost, OSError):
                        misbehave(offender, games, rng)
            offenders[0].close()  # perhaps with its request in a batch
            assert [running.replies(client, games) for client in honest] == due
            offenders[1].close()
            clients = [*honest, running.client(), running.client()]


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_second_request_on_a_busy_slot_is_refused_with_the_reason(transport):
    with Running(transport, max_wait_ms=50_000) as running:
        offender, *others = (running.client() for _ in range(5))
        for _ in range(2):
            offender.send(0, bytes(8))
            offender.flush()
            until(lambda: running.transport._due[offender.index] < 0)
        with pytest.raises(PeerLost, match="number 2 came out of turn"):
            running.replies(offender, 1)
        running.engine.drain()  # the offender's first request may have gone with it
        for client in others:
            client.send(0, np.int64(7).tobytes())
            client.flush()
        assert [running.replies(client, 1) for client in others] == [{0: [-7]}] * 4


def test_a_client_that_never_reads_cannot_fill_the_engine_s_memory():
    slots = Slots(observers=1, games=1, state_bytes=1, reply_bytes=16 << 20, most_states=1)
    transport = open_server("tcp", "127.0.0.1", slots, time.perf_counter_ns)
    with socket.create_connection(transport.address.where) as sock:
        sock.sendall(HELLO.pack(transport.address.token, 0))
        with pytest.raises(RunFailed, match="before the last reply was read"):
            for number in (1, 2, 3):
                sock.sendall(HEADER.pack(0, 1, number, 0, OK) + b"x")
                slots = until(lambda: transport.waiter.wait(0) or transport.take())
                transport.reply(slots, memoryview(bytes(16 << 20)))
