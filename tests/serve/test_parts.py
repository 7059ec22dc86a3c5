"""The web front's limits, and what `bench.connect` and `--watch` refuse, with no server."""

import asyncio
import os
import pickle
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from aiohttp import web

from bench.client.description import unpickled
from bench.engine.staging import Entry, WeightFacts
from bench.errors import BadInput, RunFailed
from bench.serve.guard import ConnectionLimit
from bench.serve.slots import Busy, Slots
from bench.serve.watch import Watcher
from tests.launching import until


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
        slots = Slots([Echo(gate) for _ in range(8)])
        states, owns = [bytes(range(n, 2 * n + 1)) for n in range(16)], [[] for _ in range(16)]
        asked = [asyncio.ensure_future(slots.ask(*each)) for each in zip(states, owns)]
        await asyncio.sleep(0)
        with pytest.raises(Busy, match="limit of 16 requests"):
            await slots.ask(b"x", [])
        gate.set()
        assert await asyncio.gather(*asked) == states
        before = list(owns[0])
        assert (await slots.ask(b"x", owns[0]), owns[0]) == (b"x", before)
        stuck = asyncio.ensure_future(slots.ask(b"no", []))
        await asyncio.sleep(0)
        assert await slots.ask(b"y", []) == b"y" and not stuck.done()

    threads = set(threading.enumerate())
    asyncio.run(scenario())
    # No thread goes on waiting for the stuck request once the loop has ended.
    until(lambda: set(threading.enumerate()) <= threads)


def test_at_the_limit_idle_connections_make_room_and_then_a_new_one_is_refused():
    async def handle(request):
        with limit.using(request):
            response = web.StreamResponse() if request.path == "/stay" else web.Response()
            await response.prepare(request)
            await (ended.wait() if request.path == "/stay" else response.write_eof())
        return response

    async def connected(path=None):
        reader, writer = await asyncio.open_connection(*where)
        writers.append(writer)
        if path:
            writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        return reader, path and (await reader.readuntil(b"\r\n\r\n")).split()[1]

    async def scenario():
        nonlocal limit, where
        limit = ConnectionLimit(web.Server(handle), 2)
        async with await asyncio.get_running_loop().create_server(limit, "127.0.0.1", 0) as server:
            where = server.sockets[0].getsockname()
            (silent, _), (idle, _) = await connected(), await connected("/")
            assert (await connected("/stay"))[1] == b"200" and await silent.read() == b""
            assert (await connected("/stay"))[1] == b"200" and await idle.read() == b""
            assert (await connected("/"))[1] == b"503"
            ended.set()
            for writer in writers:
                writer.close()

    limit, where, writers, ended = None, None, [], asyncio.Event()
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


def test_watch_never_serves_a_file_with_a_hole_and_starts_only_on_a_whole_one(monkeypatch):
    monkeypatch.setattr("bench.serve.watch._WRITING_S", 0)
    updates = []
    backend = SimpleNamespace(weight_facts=WeightFacts, update=lambda w: updates.append(w) or 1)
    watcher = Watcher(backend, "w.pt")
    assert "not there yet" in watcher.start()
    torch.save({"weight": torch.full((64,), 2.0)}, "whole.pt")
    whole, data = Path("whole.pt").read_bytes(), np.full(64, 2, "f4").tobytes()
    Path("w.pt").write_bytes(whole.replace(data, bytes(len(data))))
    assert watcher.look() is None and "half written or damaged" in watcher.look()
    with pytest.raises(BadInput, match="half written or damaged"):
        Watcher(backend, "w.pt").start()
    assert not updates
    os.replace("whole.pt", "w.pt")
    assert [watcher.look(), watcher.look(), watcher.look()] == [
        None,
        "loaded w.pt as version 1",
        None,
    ]
