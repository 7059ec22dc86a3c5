"""`bench.Server` with real processes: its clients and its updates."""

import dataclasses
import multiprocessing
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bench
from bench.client.client import Client
from bench.wire.frames import HEADER, OK
from bench.wire.handshake import read_to_end
from tests.launching import until
from tests.server import clients
from tests.server.clients import SLOW, STAMPED, ask, state, weights

FORK = multiprocessing.get_context("fork")
MAIN, SLOTS = threading.main_thread().ident, 4
SETTINGS = {
    "shm": {"observers": 2, "in_flight": 2, "max_wait_ms": 20},
    "tcp": {"observers": SLOTS, "max_wait_ms": 20, "overlap": True, "states_per_request": 3},
}


@pytest.fixture(scope="module", params=SETTINGS)
def running(request):
    with bench.Server(STAMPED, transport=request.param, **SETTINGS[request.param]) as server:
        yield server


@pytest.fixture
def server(running):
    until(lambda: not running.stats()["clients"], 10)
    return running


def start(target, *args, context=FORK):
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def test_clients_work_under_every_start_method_without_torch(server):
    joined = server.client()
    ask(joined)
    processes = [start(ask, joined, 1000)]  # the child must not share its parent's slot
    for first, method in ((2000, "spawn"), (3000, "forkserver")):
        context = multiprocessing.get_context(method)
        processes.append(start(clients.ask_without_torch, joined, first, context=context))
    ask(joined)
    joined.close()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0, 0]


def test_a_pool_s_tasks_come_and_go(server):
    with FORK.Pool(SLOTS) as pool:
        tasks = [(server.client(), 100 * task, 2) for task in range(40)]
        assert len(pool.starmap(ask, tasks, chunksize=1)) == 40


def test_each_reply_matches_its_version_under_a_stream_of_updates(server):
    first = server.stats()["version"]
    last, shared = first + 40, server.client()
    with FORK.Pool(2) as pool, ThreadPoolExecutor(3) as threads:
        tasks = [(server.client(), x, last) for x in (100, 200)]
        in_processes = pool.starmap_async(clients.ask_until, tasks, chunksize=1)
        own = [(shared, 300), (shared, 400), (server.client(), 500)]
        in_threads = [threads.submit(clients.ask_until, *each, last) for each in own]
        until(lambda: server.stats()["clients"] == SLOTS)
        for version in range(first + 1, last + 1):
            assert server.update(weights(version)) == version
            assert ask(shared, 600, 1) == [version]
        seen = in_processes.get(60) + [future.result(60) for future in in_threads]
    assert all(len(versions) > 5 for versions in seen)
    stats = server.stats()
    assert stats["version"] == last and 1 < stats["mean_batch"] <= SLOTS
    assert stats["states_per_s"] > 0 and 0 < stats["device_share"] <= 1


def test_wrong_weights_and_bad_states_harm_nobody_else(server):
    infer, version = server.client(), server.stats()["version"]
    assert infer.version == 0
    for wrong, cause in (
        ({"first": [9]}, "lacks 'last'"),
        (weights(9) | {"last": np.zeros(2)}, r"'last' has shape \(2,\)"),
    ):
        with pytest.raises(bench.BadInput, match=cause):
            server.update(wrong)
    with pytest.raises(bench.BadInput, match="has shape"):
        infer(np.zeros(3))
    assert ask(infer, count=1) == [version]
    replies = infer.many([state(x) for x in range(infer.max_states)])
    assert [reply[0] for reply in replies] == list(range(infer.max_states))


def test_one_too_many_is_refused_until_a_slot_is_free(server):
    *joined, extra = (server.client() for _ in range(SLOTS + 1))
    for infer in joined:
        ask(infer, count=1)  # the others are idle, and hold each batch up for max_wait_ms
    with pytest.raises(bench.BadInput, match=r"4 slot\(s\) for clients are all taken"):
        extra(state(0))
    joined[0].close()
    ask(extra, count=1)


@pytest.mark.parametrize("how", [clients.idle, clients.be_slow])
def test_a_killed_client_leaves_its_slot_clean(how, server):
    has_joined = FORK.Event()
    victim = start(how, server.client(), has_joined)
    assert has_joined.wait(30)
    time.sleep(0.1)  # for its slow request to reach the device
    victim.kill(), victim.join()
    heirs = [server.client() for _ in range(SLOTS)]
    for infer in heirs:
        ask(infer, count=1)


def test_after_ctrl_c_a_call_gets_its_own_reply(server):
    infer, before = server.client(), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as threads, pytest.raises(KeyboardInterrupt):
            ask(infer, count=1)
            threads.submit(lambda: time.sleep(0.1) or signal.pthread_kill(MAIN, signal.SIGVTALRM))
            infer(state(-1, SLOW))
    finally:
        signal.signal(signal.SIGVTALRM, before)
    ask(infer, count=2)


def test_only_the_token_gets_in_and_only_states_are_read(server):
    info, control = server._info, server.control()
    (address,) = info.addresses
    for token in (bytes(32), control._address.token):
        with pytest.raises(bench.RunFailed, match="token is wrong"):
            Client(dataclasses.replace(info, addresses=(address._replace(token=token),)), "default")
    with pytest.raises(bench.RunFailed, match="not from this client's server"):
        Client(dataclasses.replace(info, key=bytes(32)), "default")
    control._address = control._address._replace(token=address.token)
    with pytest.raises(bench.RunFailed, match="token is wrong"):
        control.stats()
    if not isinstance(address.where, str):
        assert address.where[0] == "127.0.0.1"
        with server.client()._connection._connect(server._first_description[:32], 10).sock as sock:
            sock.sendall(HEADER.pack(7, 1, 1, 0, OK) + pickle.dumps(state(0)))
            assert b"invalid request: there is no game 7" in read_to_end(sock)
    ask(server.client(), count=1)


def test_any_process_updates_and_only_the_owner_closes(server):
    with pytest.raises(TypeError, match=r"client\(\) or control\(\)"):
        pickle.dumps(server)

    def leave_the_with():
        with server:
            server.stats()

    version, spawn = server.stats()["version"], multiprocessing.get_context("spawn")
    children = [start(leave_the_with), start(clients.publish, server.control(), context=spawn)]
    for child in children:
        child.join(30)
    assert [child.exitcode for child in children] == [0, 0]
    assert ask(server.client(), count=1) == [version + 1]
