"""The two ends of `tcp` and `shm`, in one process."""

import socket
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.errors import PeerLost
from bench.wire.frames import HEADER
from bench.wire.handshake import HELLO, Address, Listener, join
from bench.wire.slots import Slots
from bench.wire.tcp_server import TcpServer, TcpWaiter
from bench.wire.transport import open_client, open_server
from tests.launching import ROOT

SLOTS = Slots(observers=2, games=2, state_bytes=4, reply_bytes=4 << 20, most_states=1)
MS = 1_000_000


def poll(server, timeout_ns, enough=1):
    server.waiter.wait(timeout_ns, enough)
    return server.take()


def while_serving(server, job, *args):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(job, *args)
        while not future.done():
            assert not poll(server, MS)
        return future.result()


def connect(kind, server, observer, address=None):
    args = (kind, address or server.address, observer, SLOTS)
    return while_serving(server, open_client, *args)


def ask(client, game, states):
    client.send(game, states)
    client.flush()


def receive(server):
    while not (slots := poll(server, MS)):
        pass
    return [(slot, server.table.states[slot].tobytes()) for slot in slots]


@pytest.fixture(params=["tcp", "shm"])
def pair(request):
    return request.param, open_server(request.param, "127.0.0.1", SLOTS, time.perf_counter_ns)


def test_unauthenticated_connections_neither_get_in_nor_stall_the_loop(pair):
    kind, server = pair
    where, _ = server.address
    outsiders = [socket.socket(socket.AF_INET if kind == "tcp" else socket.AF_UNIX) for _ in "abc"]
    for outsider, words in zip(outsiders, (b"", b"half", b"GET / HTTP/1.1\r\n" * 9)):
        outsider.connect(where)
        outsider.send(words)
    with pytest.raises(PeerLost):
        connect(kind, server, 0, Address(where, bytes(32)))
    client = connect(kind, server, 1)
    ask(client, 1, b"real")
    assert receive(server) == [(3, b"real")]


def test_half_a_frame_holds_up_nobody():
    server = open_server("tcp", "127.0.0.1", SLOTS, time.perf_counter_ns)
    with socket.create_connection(server.address[0]) as slow:
        slow.send(HELLO.pack(server.address[1], 0) + HEADER.pack(1, 1, 1, 0, 0) + b"ha")
        quick = connect("tcp", server, 1)
        ask(quick, 0, b"done")
        assert receive(server) == [(2, b"done")]
        slow.send(b"lf")
        assert receive(server) == [(1, b"half")]


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(pair):
    kind, server = pair
    slow, quick = connect(kind, server, 0), connect(kind, server, 1)
    for game in (0, 1):
        ask(slow, game, b"slow")
        receive(server)
    rows = [bytes([n]) * SLOTS.reply_bytes for n in (1, 2)]
    server.reply([0, 1], memoryview(b"".join(rows)))
    ask(quick, 0, b"next")
    assert receive(server) == [(2, b"next")]

    def read_both():
        replies = []
        while len(replies) < 2:
            replies += slow.poll(None)
        return [(game, bytes(slow.reply(game))) for game in replies]

    assert while_serving(server, read_both) == [(0, rows[0]), (1, rows[1])]


@pytest.mark.parametrize("stamps_arrivals", [False, True])
def test_reading_large_frames_allocates_no_buffer(stamps_arrivals):
    """A fresh buffer's cost depends on the allocator's state, and so would the figures."""
    slots = Slots(observers=1, games=32, state_bytes=40_000, reply_bytes=40_000, most_states=1)
    server = TcpServer(TcpWaiter(time.perf_counter_ns, stamps_arrivals=stamps_arrivals), slots)
    server.listen(Listener.on_port("127.0.0.1"))
    client = while_serving(server, open_client, "tcp", server.address, 0, slots)
    row = bytes(range(250)) * 160

    def allocated_by(read):
        tracemalloc.start()
        try:
            while not read(MS):
                pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    ask(client, 3, row)
    time.sleep(0.001)  # a waiter asks for the kernel's stamps only after it was away
    assert allocated_by(lambda timeout_ns: poll(server, timeout_ns)) < 500_000
    server.reply([3], server.table.states[3].data)
    assert allocated_by(client.poll) < 500_000
    assert client.reply(3) == row


def test_descriptors_from_1024_up(many_files, pair):
    kind, server = pair
    client = connect(kind, server, 0)
    assert not poll(server, MS // 5) and not client.poll(MS // 5)
    ask(client, 1, b"high")
    assert receive(server) == [(1, b"high")]


def test_a_client_imports_no_torch():
    code = "import sys, bench.wire.transport; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_requests_keep_their_own_stamps_and_their_order_over_shm():
    server = open_server("shm", "", SLOTS, lambda: time.perf_counter_ns() + 10**12)
    first, second = connect("shm", server, 0), connect("shm", server, 1)
    sent = []
    for client, game in ((second, 1), (first, 0), (second, 0)):
        sent.append(time.perf_counter_ns() + 10**12)
        ask(client, game, b"data")
        time.sleep(0.05)
    slots = poll(server, 0)
    assert slots == [3, 0, 2]
    assert all(0 <= server.table.read_ns[slot] - at < 40 * MS for slot, at in zip(slots, sent))


def test_a_request_that_lay_unread_over_tcp_keeps_the_time_of_its_arrival():
    server = TcpServer(TcpWaiter(time.perf_counter_ns, stamps_arrivals=True), SLOTS)
    server.listen(Listener.on_port("127.0.0.1"))
    client = connect("tcp", server, 0)
    time.sleep(0.05)  # the kernel starts stamping a moment after it is asked to
    before_ns = time.perf_counter_ns()
    ask(client, 0, b"data")
    sent_ns = time.perf_counter_ns()
    time.sleep(0.2)
    assert poll(server, 0) == [0] and before_ns - MS < server.table.read_ns[0] < sent_ns + 100 * MS


def test_a_reply_that_is_half_sent_outlives_its_model():
    server = open_server("tcp", "127.0.0.1", SLOTS, time.perf_counter_ns)
    client, reply = connect("tcp", server, 0), b"x" * SLOTS.reply_bytes
    for game in (0, 1):
        ask(client, game, b"data")
        receive(server)
    server.reply([0, 1], memoryview(reply * 2))
    server.dismiss()

    def read_all():
        with pytest.raises(PeerLost, match="the model was removed"):
            while True:
                client.poll(None)

    while_serving(server, read_all)
    assert client.reply(1) == reply


def test_an_observer_gets_all_its_replies_at_once(pair):
    kind, _ = pair
    slots = Slots(observers=2, games=3, state_bytes=1, reply_bytes=2, most_states=2)
    server = open_server(kind, "127.0.0.1", slots, time.perf_counter_ns)
    clients = [while_serving(server, open_client, kind, server.address, n, slots) for n in (0, 1)]
    for client, game, states in ((0, 0, b"a"), (0, 2, b"bb"), (1, 1, b"c")):
        ask(clients[client], game, states)
    arrived = []
    while len(arrived) < 3:
        arrived += poll(server, MS)
    stamps = server.reply(sorted(arrived), memoryview(b"AABBBBCC"))
    assert stamps[0] == stamps[1] < stamps[2]
    answers = [{g: bytes(client.reply(g)) for g in client.poll(10**9)} for client in clients]
    assert answers == [{0: b"AA", 2: b"BBBB"}, {1: b"CC"}]


def test_each_end_notices_that_the_other_is_gone(pair):
    kind, server = pair
    leaving, staying = connect(kind, server, 0), connect(kind, server, 1)
    leaving.close()
    with pytest.raises(PeerLost):
        receive(server)
    server.close()
    with pytest.raises(PeerLost):
        while not staying.poll(None):
            pass


def test_another_thread_can_end_the_server_s_sleep(pair):
    _, server = pair
    threading.Timer(0.05, server.waiter.wake).start()
    assert poll(server, 1000 * 10**9, enough=4) == []  # or the test's own time limit ends it


def test_a_busy_agent_reads_most_requests_while_the_last_are_on_their_way():
    slots = Slots(observers=8, games=1, state_bytes=4, reply_bytes=4, most_states=1)
    server = open_server("shm", "127.0.0.1", slots, lambda: 0)  # so every wait is brief
    clients = [
        while_serving(server, open_client, "shm", server.address, i, slots) for i in range(8)
    ]
    for _ in range(2):
        assert poll(server, 0) == []
        for part, lacking in ((range(6), 8), (range(6, 8), 2)):
            for index in part:
                ask(clients[index], 0, b"next")
            assert poll(server, 1000 * 10**9, lacking) == list(part)  # or the time limit ends it
        server.reply(list(range(8)), memoryview(bytes(32)))
        assert [client.poll(MS) for client in clients] == [[0]] * 8


def test_joining_a_server_that_never_answers_has_a_deadline(pair):
    _, server = pair
    with pytest.raises(PeerLost, match="timed out"):
        join(server.address, 0, timeout_s=0.05)
