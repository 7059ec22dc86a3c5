import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.errors import PeerLost
from bench.serving.transports.choose import open_client, open_server
from bench.serving.transports.frames import HEADER
from bench.serving.transports.protocol import Slots
from bench.serving.transports.stream import HELLO
from tests.launching import ROOT

SLOTS = Slots(observers=2, games=2, state_bytes=4, reply_bytes=4 << 20, most_states=1)
MS = 1_000_000


def while_serving(server, job, *args):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(job, *args)
        while not future.done():
            assert not server.poll(MS)
        return future.result()


def connect(kind, server, observer, address=None):
    args = (kind, address or server.address, observer, SLOTS)
    return while_serving(server, open_client, *args)


def receive(server):
    while not (requests := server.poll(MS)):
        pass
    return [(slot, bytes(states)) for slot, states, *_ in requests]


@pytest.fixture(params=["tcp", "shm"])
def pair(request):
    return request.param, open_server(request.param, "127.0.0.1", SLOTS, time.perf_counter_ns)


def test_strangers_neither_get_in_nor_stall_the_loop(pair):
    kind, server = pair
    where, _ = server.address
    strangers = [socket.socket(socket.AF_INET if kind == "tcp" else socket.AF_UNIX) for _ in "abc"]
    for stranger, words in zip(strangers, (b"", b"half", b"GET / HTTP/1.1\r\n" * 9)):
        stranger.connect(where)
        stranger.send(words)
    with pytest.raises(PeerLost):
        connect(kind, server, 0, (where, bytes(32)))
    client = connect(kind, server, 1)
    client.send(1, b"real")
    assert receive(server) == [(3, b"real")]


def test_half_a_frame_holds_up_nobody():
    server = open_server("tcp", "127.0.0.1", SLOTS, time.perf_counter_ns)
    with socket.create_connection(server.address[0]) as slow:
        slow.send(HELLO.pack(server.address[1], 0) + HEADER.pack(1, 4) + b"ha")
        quick = connect("tcp", server, 1)
        quick.send(0, b"done")
        assert receive(server) == [(2, b"done")]
        slow.send(b"lf")
        assert receive(server) == [(1, b"half")]


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(pair):
    kind, server = pair
    slow, quick = connect(kind, server, 0), connect(kind, server, 1)
    rows = [bytes([n]) * SLOTS.reply_bytes for n in (1, 2)]
    server.reply([1, 0], rows)
    quick.send(0, b"next")
    assert receive(server) == [(2, b"next")]

    def read_both():
        replies = []
        while len(replies) < 2:
            replies += slow.poll(None)
        return [(game, bytes(reply)) for game, reply in replies]

    assert while_serving(server, read_both) == [(1, rows[0]), (0, rows[1])]


def test_descriptors_from_1024_up(many_files, pair):
    kind, server = pair
    client = connect(kind, server, 0)
    assert not server.poll(MS // 5) and not client.poll(MS // 5)
    client.send(1, b"high")
    assert receive(server) == [(1, b"high")]


def test_a_client_imports_no_torch():
    code = "import sys, bench.serving.transports.choose; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
