"""One running server, and every kind of client, right and wrong."""

import json
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from socket import create_connection

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import bench
from tests.launching import Launch, until
from tests.serve.serving import INFER, OWN, Serving, ask, state, tensors
from tests.target.servers import pack, unpack


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serving("--model", f"{OWN}:robot", cwd=tmp_path_factory.mktemp("serve")) as serving:
        yield serving
        assert serving.err == ""


def test_openpi_gets_its_answer_and_a_bad_request_fails_alone(server):
    with server.socket() as good:
        for request, words in [
            (state(prompt="raise"), "ValueError: no such <task>"),
            ({"joints": [1, 2, 3]}, "lacks 'images.top', 'prompt'"),
            (state() | {"joints": np.zeros(4)}, "has shape (4,)"),
        ]:
            with server.socket() as bad:
                assert words in ask(bad, request)
                with pytest.raises(ConnectionClosed, match="1011"):
                    bad.recv(60)
        reply = ask(good, state(prompt="na\xefve") | {"joints": [1, 2, 3], "unused": "key"})
    assert (reply["actions"].tolist(), reply["info"]["letters"]) == ([3, 5, 7], 5)
    assert reply["server_timing"]["infer_ms"] > 0


def test_requests_of_all_connections_share_a_batch(server):
    with server.socket() as first, server.socket() as second:
        infer, holding = bench.connect(server.address), bench.connect(server.address)
        for socket in (first, second):  # so that each has its slot
            ask(socket, state())
        held = holding.submit(state(prompt="wait"))
        until((server.cwd / "waiting").exists)
        batches, pending = server.metric("actorbench_batch_size_count"), infer.submit(state(9))
        for joint, socket in enumerate((first, second)):
            socket.send(pack(state(joint)))
        until(lambda: server.metric("actorbench_web_requests_under_way") == 2)
        (server.cwd / "go").touch()
        assert [unpack(each.recv(60))["actions"][0] for each in (first, second)] == [1, 3]
    assert (pending.result()["actions"][0], held.result()["actions"][0]) == (19, 3)
    assert server.metric("actorbench_batch_size_count") - batches == 2


@pytest.mark.parametrize("count", [0, 1, 300])
def test_oip_takes_a_batch_axis_of_any_length(server, count):
    status, reply = server.http(INFER, tensors(range(count)) | {"id": "7"})
    actions, letters = reply["outputs"]
    assert (status, reply["id"], actions["shape"]) == (200, "7", [count, 3])
    assert actions["data"][::3] == [2 * joint + 1 for joint in range(count)]
    assert (letters["name"], letters["data"]) == ("info.letters", [4] * count)


def test_oip_describes_the_model_and_gives_the_outputs_that_are_asked_for(server):
    for path in (
        "/v2",
        "/v2/health/live",
        "/v2/health/ready",
        "/v2/models/default/ready",
        "/healthz",
    ):
        assert server.http(path)[0] == 200
    metadata = server.http("/v2/models/default/versions/1")[1]
    assert metadata["inputs"][1] == {
        "name": "images.top",
        "datatype": "UINT8",
        "shape": [-1, 4, 4, 3],
    }
    assert metadata["outputs"][1] == {"name": "info.letters", "datatype": "INT64", "shape": [-1]}
    wanted = {"outputs": [{"name": "actions", "parameters": {"binary_data": True}}]}
    body = server.http(INFER, tensors([2]) | wanted)[1]
    assert np.frombuffer(body[-12:], "f4").tolist() == [5, 5, 5] and b"letters" not in body


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        (INFER, tensors([1], "raise"), {}, 500, "ValueError: no such <task>"),
        (INFER, tensors([1], "\ud800"), {}, 400, "no valid text"),
        (INFER, tensors([1]) | {"id": "\ud800"}, {}, 400, "surrogate"),
        (INFER, {"inputs": tensors([1])["inputs"][:2]}, {}, 400, "the inputs are 'joints', "),
        (INFER, tensors([1]) | {"outputs": [{"name": "x"}]}, {}, 400, "the outputs are"),
        (INFER, "{", {}, 400, "breaks the Open Inference Protocol"),
        (INFER, " " * (17 << 20), {}, 413, "bytes of JSON"),
        (INFER, "{}", {"Content-Length": str(1 << 30)}, 413, "at most 67,108,864 bytes"),
        ("/v2/models/other/infer", tensors([1]), {}, 404, "the only model is 'default'"),
        ("/v2/models/default/versions/2", None, {}, 404, "in version 1"),
        ("/", None, {}, 400, "WebSocket"),
        (INFER, tensors([1]), {"Origin": "https://example.org"}, 403, "a web page"),
        ("/actorbench/connect", None, {"Sec-Fetch-Site": "cross-site"}, 403, "a web page"),
        (
            INFER,
            tensors([1]),
            {"Host": "a.example", "Origin": "http://a.example"},
            403,
            "localhost",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_a_status_and_the_cause(server, path, body, headers, status, words):
    found, reply = server.http(path, body, **headers)
    assert found == status and words in reply["error"]


def test_a_page_cannot_open_the_socket_and_a_long_frame_ends_only_its_own(server):
    with pytest.raises(InvalidStatus, match="403"), server.socket(origin="https://example.org"):
        pass
    with server.socket() as other, server.socket() as long:
        with pytest.raises(ConnectionClosed):
            long.send(bytes(5 << 20))
            long.recv(60)
        assert ask(other, state())["actions"][0] == 3


def test_clients_of_connect_cannot_take_the_web_s_slots(server):
    clients = []
    with pytest.raises(bench.RunFailed, match="larger --observers"):
        for _ in range(257):
            clients.append(bench.connect(server.address))
            clients[-1](state())
    assert server.http(INFER, tensors(range(100)))[0] == 200 and len(clients) > 250
    for client in clients:
        client.close()


def test_metrics_count_every_kind_of_client(server):
    names = [
        'actorbench_requests_total{model="default"}',
        'actorbench_latency_seconds_bucket{le="+Inf"',
        "actorbench_batch_size_sum",
        'actorbench_errors_total{kind="model"',
        'actorbench_errors_total{kind="bad_request"',
    ]
    before = [server.metric(name) for name in names]
    bench.connect(server.address)(state())
    for body in (tensors([1, 2]), tensors([1], "raise"), "{", "{"):
        server.http(INFER, body)
    until(lambda: [server.metric(n) - was for n, was in zip(names, before)] == [3, 3, 3, 1, 2], 10)
    assert server.metric("actorbench_device_seconds_total") > 0


def test_connect_imports_no_torch_and_can_be_pickled(server):
    code = f"""
import pickle, sys, bench
infer = pickle.loads(pickle.dumps(bench.connect({server.address!r})))
print(infer(infer.example)["info"]["letters"], "torch" in sys.modules, "aiohttp" in sys.modules)
"""
    assert Launch("-c", code, launcher=[sys.executable]).finish().out == "2 False False\n"
    with pytest.raises(bench.BadInput, match="has no model 'other'"):
        bench.connect(server.address, "other")
    with pytest.raises(bench.ModelError):
        pickle.loads(pickle.dumps(bench.connect(server.address)))(state(prompt="raise"))


@pytest.mark.parametrize("scheme", ["ws://{}", "http://{}/v2/models/default"])
def test_our_own_load_finds_the_model_s_answers(server, scheme, measure):
    words = "--model", f"{OWN}:robot", "--observers", 1, "--in_flight", 4, "--duration_s", 0.2
    (result,) = measure("--target", scheme.format(server.address), *words).results()
    assert (result["errors"], result["target_details"]["checked"]) == (0, "answers")


def test_any_bytes_give_an_answer_or_an_error(server):
    rng, (host, port) = random.Random(0), server.address.split(":")

    def damaged(data):
        data = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"09-e[]{}"])
        return bytes(data)

    def over_a_socket(frame):
        with server.socket() as each:
            each.send(frame)
            return type(each.recv(60))

    bodies = [damaged(json.dumps(tensors([1])).encode()) for _ in range(300)]
    frames = [damaged(pack(state())) for _ in range(150)]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda body: server.http(INFER, body)[0], bodies)) == {200, 400}
        assert set(pool.map(over_a_socket, frames)) == {str, bytes}
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()
    for _ in range(50):
        with create_connection((host, port)) as raw:
            raw.sendall(damaged(head))
    assert server.http(INFER, tensors([1]))[0] == 200
