"""The web front's limits, and what `bench.connect` and `--watch` refuse, with no server."""

import asyncio
import os
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from aiohttp import web

from bench.client.description import unpickled
from bench.engine.staging import Entry, WeightFacts
from bench.errors import BadInput, RunFailed
from bench.serve.guard import ConnectionLimit
from bench.serve.slots import Busy, Slots
from bench.serve.watch import Watcher


class Echo:
    """A slot that answers a state with itself, once the gate is open."""

    codec = SimpleNamespace(max_states=2, state_bytes=1)

    def __init__(self, gate):
        self._gate = gate

    def send(self, request, deadline_ns):
        request.is_sent = True

    def receive(self, request, deadline_ns):
        if self._gate.wait(0.001) and request.states != b"no":
            request.outcome = bytearray(request.states), 0


def test_past_the_queue_comes_a_quick_refusal_and_a_connection_keeps_its_slots():
    async def scenario():
        gate = threading.Event()
        slots = Slots(lambda: Echo(gate), 8)
        states, owns = [bytes(range(n, 2 * n + 1)) for n in range(16)], [[] for _ in range(16)]
        asked = [asyncio.ensure_future(slots.ask(*each)) for each in zip(states, owns)]
        await asyncio.sleep(0)
        with pytest.raises(Busy, match="limit of 16 requests"):
            await slots.ask(b"x", [])
        gate.set()
        assert await asyncio.gather(*asked) == states
        before = list(owns[0])
        assert (await slots.ask(b"x", owns[0]), owns[0], slots.opened) == (b"x", before, 8)
        stuck = asyncio.ensure_future(slots.ask(b"no", []))
        await asyncio.sleep(0)
        assert await slots.ask(b"y", []) == b"y" and not stuck.done()

    asyncio.run(scenario())


def test_at_the_limit_a_silent_connection_makes_room_and_then_a_new_one_is_refused():
    async def handle(request):
        limit.admit(request)
        return web.Response()

    async def first_line(streams):
        streams[1].write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return await streams[0].readline()

    async def scenario():
        nonlocal limit
        limit = ConnectionLimit(web.Server(handle), 2)
        async with await asyncio.get_running_loop().create_server(limit, "127.0.0.1", 0) as server:
            where = server.sockets[0].getsockname()
            silent, first = [await asyncio.open_connection(*where) for _ in range(2)]
            assert b"200" in await first_line(first)
            second = await asyncio.open_connection(*where)
            assert b"200" in await first_line(second) and await silent[0].read() == b""
            assert b"503" in await first_line(await asyncio.open_connection(*where))

    limit = None
    asyncio.run(scenario())


class Calls:
    def __init__(self, *call):
        self._call = call

    def __reduce__(self):
        return self._call


@pytest.mark.parametrize("call", [(os.mkdir, ("made",)), (np.ndarray, (1, "O", bytes(8)))])
def test_connect_runs_no_code_that_a_server_names(call):
    with pytest.raises(RunFailed, match="runs no code"):
        unpickled(pickle.dumps(Calls(*call)), is_trusted=False)
    assert not os.path.exists("made")


@pytest.mark.parametrize(
    ("facts", "path", "message"),
    [
        (WeightFacts(extras={"mean": Entry((4,), "float64", 0)}), "w.pt", "normaliser"),
        (WeightFacts("it is no torch module"), "w.pt", "since it is no torch module"),
        (WeightFacts(), "typo/w.pt", "in a folder that exists"),
    ],
)
def test_watch_refuses_what_it_could_not_update_whole(facts, path, message):
    with pytest.raises(BadInput, match=message):
        Watcher(SimpleNamespace(weight_facts=lambda: facts), path)
