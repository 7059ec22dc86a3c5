"""How a server starts, takes new weights, ends and comes back."""

import http.client
import json
import os
import pty
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from other_servers import MODEL, their_load
from websockets.exceptions import ConnectionClosedOK

import bench
from tests.launching import free_port, until
from tests.serve.serving import INFER, OWN, Serving, ask, state, tensors
from tests.target.servers import pack, unpack

ONES = np.ones(2, np.float32)


def test_a_signal_finishes_what_is_under_way_and_clients_come_back_after_a_restart():
    words, address = ("--model", f"{OWN}:robot", "--record", "tl"), f"127.0.0.1:{free_port()}"
    with Serving(*words, address=address) as server, ThreadPoolExecutor(1) as pool:
        busy, waiting, idle = (bench.connect(address) for _ in range(3))
        idle(state())
        with server.socket() as socket, server.socket() as quiet:
            running = busy.submit(state(prompt="wait"))
            until(Path("waiting").exists)
            queued, body = waiting.submit(state(2)), json.dumps(tensors([5])).encode()
            upload = http.client.HTTPConnection(address, timeout=60)
            upload.request("POST", INFER, body[:9], {"Content-Length": len(body)})
            socket.send(pack(state(3)))
            posted = pool.submit(server.http, INFER, tensors([4]))
            until(lambda: server.metric("actorbench_web_requests_under_way") == 2)
            server.process.terminate()
            with pytest.raises(ConnectionClosedOK, match="1001"):
                quiet.recv(60)
            Path("go").touch()
            upload.send(body[9:])
            assert json.load(upload.getresponse())["outputs"][0]["data"][0] == 11
            assert unpack(socket.recv(60))["actions"][0] == 7
        assert [each.result()["actions"][0] for each in (running, queued)] == [3, 5]
        assert posted.result()[1]["outputs"][0]["data"][0] == 9
        assert not server.finish().errors
    (recorded,) = bench.load("tl")["benchmark_results"]
    # A client that takes its reply after the server's end cannot hand its own stamps over.
    assert recorded["requests"] + recorded["unpaired"]["batch_keys"] == 6
    for _ in range(3):
        with pytest.raises(bench.RunFailed, match="no server answers at") as error:
            busy(state())
        assert not isinstance(error.value, bench.Stop)
    with Serving(*words, address=address) as server:
        assert [each(state())["actions"][0] for each in (busy, idle)] == [3, 3]
        server.named("agent").kill()
        assert "the server's agent died (signal 9)" in server.finish(1).errors[0]


def test_watch_loads_whole_files_that_fit_and_a_terminal_shows_a_live_line():
    torch.save({"weight": torch.full((1, 2), 2.0)}, "weights.pt")
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    shown = bytearray()

    def has_shown(text):
        try:
            shown.extend(os.read(ours, 1 << 16))
        except BlockingIOError:
            return text.encode() in shown

    with Serving("--model", f"{OWN}:linear", "--watch", "weights.pt", stderr=theirs) as server:
        infer = bench.connect(server.address)
        assert (infer(ONES), infer.version) == ([4], 1)
        whole = Path("weights.pt").read_bytes()
        for save, words in [
            (lambda: Path("weights.pt").write_bytes(whole[:-100]), "half written"),
            (lambda: torch.save({"weight": torch.ones(3)}, "weights.pt"), "has shape (3,)"),
            (lambda: torch.save(torch.nn.Linear(2, 1), "weights.pt"), "more than tensors"),
        ]:
            save()
            until(lambda words=words: has_shown(words))
            assert infer(ONES) == [4]
        torch.save({"weight": torch.full((1, 2), 3.0)}, "weights.pt")
        until(lambda: has_shown("as version 2") and has_shown("1 clients  0 errors"))
        with server.socket() as socket:
            assert ask(socket, {"state": ONES})["actions"] == infer(ONES) == [6]
        assert server.metric("actorbench_weights_version") == 2
        server.process.send_signal(signal.SIGINT)
        server.finish()
    os.close(ours), os.close(theirs)


def test_with_a_token_every_call_but_health_needs_it_and_an_environment_gets_actions(monkeypatch):
    words = "--env", "CartPole-v1", "--name", "pole", "--wire_port", free_port()
    with Serving(*words, env={"ACTORBENCH_TOKEN": "hunter2"}) as server:
        assert server.http("/healthz")[0] == 200
        for path in ("/", "/metrics", "/v2/health/live", "/actorbench/connect", "/nothing"):
            assert server.http(path, Authorization="Bearer hunter3")[0] == 401
        with pytest.raises(bench.BadInput, match="wants a token"):
            bench.connect(server.address)
        monkeypatch.setenv("ACTORBENCH_TOKEN", "hunter2")
        assert bench.connect(server.address, "pole")(np.zeros(4)) in (0, 1)
        with server.socket(additional_headers={"Authorization": "Api-Key hunter2"}) as socket:
            assert ask(socket, {"state": np.zeros(4)})["actions"] in (0, 1)
        through_a_proxy = {"Authorization": "Bearer hunter2", "Host": "policy.example"}
        assert server.http("/v2/models/pole", **through_a_proxy)[1]["outputs"][0]["shape"] == [-1]
        assert "hunter2" not in server.out + server.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--address", "192.0.2.1:8000"], "needs a token"),
        (["--address", "8000"], "expected HOST:PORT"),
        (["--name", "a/b"], "part of a URL"),
        (["--address", "127.0.0.1:0", "--max_batch", "1,2"], "--max_batch '1,2'"),
        (["--think_ms", "1"], "serve does not take --think_ms"),
    ],
)
def test_what_cannot_be_served_is_refused(words, message, command):
    assert message in command("serve", *words, code=2).err


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_the_clients_of_triton_and_of_openpi_work_unmodified():
    """Each checks the model's answer before it is timed."""
    with Serving("--model", MODEL, "--name", "policy") as server:
        port = server.address.partition(":")[2]
        assert their_load(1, "triton", "tritonclient", "--port", port)["requests_per_s"] > 0
    with Serving("--model", MODEL.replace("make_policy", "make_robot")) as server:
        port = server.address.partition(":")[2]
        assert their_load(1, "openpi", "openpiclient", "--port", port)["requests_per_s"] > 0
