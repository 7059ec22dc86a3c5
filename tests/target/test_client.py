"""The client of a target, in this process, against servers that misbehave in every way."""

import json
import ssl
import tracemalloc
from pathlib import Path
from time import perf_counter_ns

import numpy as np
import pytest
import trustme

from bench.engine.activity import SetUp
from bench.errors import BadInput, RunFailed, WrongAnswers
from bench.plan.engine import engine_spec
from bench.plan.sweep import make_plan
from bench.plan.target import KEY, Target
from bench.store.tables import FAILURE_KINDS
from bench.target.client import TargetClient
from bench.target.inspection import inspect
from tests.launching import free_port
from tests.target.servers import Oip, Openpi, pack, reply_of

OWN = Path(__file__).with_name("users_code.py")
STATE = np.arange(4, dtype=np.float32)


def looked_at(url, timeout_s=30, said=None, **flags):
    plan = make_plan({"target": url, "state_size": "4"} | flags)
    spec = engine_spec(plan.points[0], model_args=plan.options.model_args)
    return inspect(
        Target.of(url), spec, timeout_s, SetUp(Path(), said.append if said is not None else print)
    )


def client_of(server, timeout_s=30, give_up=lambda: None):
    contract = looked_at(server.url)
    return TargetClient(Target.of(server.url), contract, 1, timeout_s, perf_counter_ns, give_up)


def ask(client, state=STATE):
    client.send(0, state.tobytes())
    while not client.poll(None):
        pass
    reply = client.reply(0)
    return reply and np.frombuffer(reply, np.float32).tolist()


def tensor(**changes):
    output = {"name": "scores", "datatype": "FP32", "shape": [1, 2], "data": [0, 0]} | changes
    return reply_of(200, json.dumps({"outputs": [output]}).encode())


FAULTS = {
    "a text frame": (
        Openpi,
        "Traceback:\n  ValueError: broke",
        "error",
        "Traceback: ValueError: broke",
    ),
    "a binary error": (
        Openpi,
        pack({"type": "error", "message": "broke", "code": 5}),
        "error",
        "broke",
    ),
    "a status of error": (
        Openpi,
        pack({"status": "error", "code": 500, "message": "oom"}),
        "error",
        "oom",
    ),
    "only a code": (Openpi, pack({"code": 500}), "malformed", "no array"),
    "many maps": (Openpi, pack([[{}] * 100_000] * 5), "malformed", "too many maps"),
    "no arrays": (Openpi, pack({"server_timing": {"infer_ms": 1.0}}), "malformed", "no array"),
    "another shape": (Openpi, pack({"actions": np.zeros(3, "f4")}), "shape", "(3,), where (2,)"),
    "another key": (Openpi, pack({"action": np.zeros(2, "f4")}), "shape", "lacks the output"),
    "objects": (Openpi, pack({"actions": np.zeros(2, object)}), "malformed", "'|O'"),
    "no msgpack": (Openpi, b"\xc1", "malformed", "not openpi's msgpack"),
    "a long frame": (Openpi, bytes(2 << 20), "malformed", "longer than"),
    "a closed socket": (Openpi, "close", "closed", "connection"),
    "a status": (Oip, reply_of(500, b'{"error": "broke"}'), "status", "status 500: broke"),
    "a redirect": (Oip, reply_of(307, Location="/elsewhere"), "status", "status 307"),
    "an error under 200": (Oip, reply_of(200, b'{"error": "broke"}'), "error", "broke"),
    "two rows": (Oip, tensor(shape=[2, 2], data=[0] * 4), "shape", "has shape (2, 2)"),
    "too few values": (Oip, tensor(shape=[1, 10**12]), "malformed", "has 2 values"),
    "no JSON": (Oip, reply_of(200, b"<html>"), "malformed", "breaks the Open Inference"),
    "no HTTP": (Oip, b"SSH-2.0\r\n", "malformed", "not HTTP"),
    "two replies": (Oip, tensor() * 2, "malformed", "two replies"),
    "a closed connection": (Oip, "close", "closed", "closed the connection"),
}


@pytest.mark.parametrize(("kind", "fault", "failure", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_no_answer_and_the_next_request_gets_its_own(kind, fault, failure, words):
    with kind() as server:
        client, faults = client_of(server), [fault]
        assert ask(client) == [0, 2]
        server.fault = lambda number: faults.pop() if faults else None
        assert (ask(client), ask(client, STATE + 1)) == (None, [2, 4])
        client.close()
    assert client.tables()["outcomes"]["failure"].tolist() == [-1, FAILURE_KINDS.index(failure), -1]
    assert words in client.first_failure


@pytest.mark.parametrize("kind", [Openpi, Oip])
def test_a_silent_server_times_out_and_is_given_up(kind):
    given_up = []
    with kind() as server:
        client = client_of(server, 0.1, lambda: given_up.append(True))
        server.fault = lambda number: "hang"
        assert (ask(client), given_up) == (None, [])
        assert (ask(client), given_up) == (None, [True])
    assert client.first_failure == "no reply came within --timeout_s 0.1"


def test_an_endless_reply_takes_little_memory():
    endless = reply_of(200, bytes(40 << 20))
    with Oip() as server:
        client, server.fault = client_of(server), lambda number: endless
        tracemalloc.start()
        assert ask(client) is None
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize(
    "whole",
    [
        b"HTTP/1.0 200 OK\r\n\r\n%s",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 86\r\n\r\n%s",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n56\r\n%s\r\n0\r\n\r\n",
    ],
)
def test_every_way_to_end_a_reply_is_read(whole):
    body = tensor(data=[1, 2]).partition(b"\r\n\r\n")[2].ljust(86)
    with Oip() as server:
        client, server.fault = client_of(server), lambda number: whole % body
        assert [ask(client), ask(client)] == [[1, 2]] * 2


@pytest.mark.parametrize("takes_binary", [True, False])
def test_shapes_come_from_the_metadata(takes_binary):
    inputs = ("x", "FP32", [-1, 3, 2]), ("mask", "BOOL", [-1, 1]), ("prompt", "BYTES", [-1, 1])
    with Oip(lambda got: {"y": got["x"][:, 0]}, inputs, takes_binary=takes_binary) as server:
        header = looked_at(server.url).header
    assert header.state == "x: float32[3, 2], mask: bool[1], prompt: text"
    assert (header.reply, header.is_binary) == ("y: float32[2]", takes_binary)
    assert [each.shape for each in server.requests[0].values()] == [(1, 3, 2), (1, 1), (1, 1)]


def test_an_example_travels_as_openpi_s_own_client_would_send_it():
    with Openpi() as server:
        looked_at(server.url, example=f"{OWN}:observation")
    sent = server.requests[0]
    assert (sent["prompt"], sent["state"].shape) == ("pick <it>", (8,))
    assert (sent["images"]["wrist"].shape, sent["images"]["base"].dtype) == ((224, 224, 3), "uint8")


@pytest.mark.parametrize(
    ("inputs", "flags", "message"),
    [
        (
            [("x", "FP32", [-1, 5])],
            {"model": f"{OWN}:doubling"},
            "x: FP32[-1, 5], but the state is float32[4]",
        ),
        ([("x", "INT64", [-1, 4])], {"model": f"{OWN}:doubling"}, "x: INT64[-1, 4], but"),
        ([("x", "FP32", [1, 4])], {"states_per_request": "2"}, "no batch axis"),
        ([("x", "BF16", [-1, 4])], {}, "NumPy has no such datatype"),
        ([("x", "FP32", [-1, 10**9])], {}, "past the limit"),
        ([("x", "FP32", [-1, -1]), ("y", "FP32", [-1, 1])], {}, "give its arrays those names"),
    ],
)
def test_states_that_the_target_cannot_take_are_refused(inputs, flags, message):
    with Oip(inputs=inputs) as server, pytest.raises(BadInput) as error:
        looked_at(server.url, **flags)
    assert message in str(error.value)


@pytest.mark.parametrize("kind", [Openpi, Oip])
def test_answers_are_checked_against_the_model(kind):
    with kind() as server:
        other = {"model": f"{OWN}:doubling", "model_args": '{"times": 2.1}'}
        assert looked_at(server.url, model=f"{OWN}:doubling").header.checked == "answers"
        assert looked_at(server.url, model=f"{OWN}:sampling").header.checked == "samples"
        assert looked_at(server.url, **other, check="False").header.checked == "shapes"
        with pytest.raises(WrongAnswers, match="answers otherwise than --model"):
            looked_at(server.url, **other)


def test_the_order_of_a_request_s_rows_is_checked_too():
    with Oip(lambda got: {"y": got["state"][::-1, :2] * 2}) as server, pytest.raises(WrongAnswers):
        looked_at(server.url, model=f"{OWN}:doubling", states_per_request="4")


@pytest.mark.parametrize("kind", [Openpi, Oip])
def test_a_key_is_sent_and_never_shown(kind, monkeypatch):
    with kind(key="hunter2") as server:
        with pytest.raises(RunFailed, match=f"wants a key; set {KEY}"):
            looked_at(server.url)
        monkeypatch.setenv(KEY, "hunter3")
        with pytest.raises(RunFailed, match=r"refuses the key .* no entry with \S+ \*\*\*"):
            looked_at(server.url)
        monkeypatch.setenv(KEY, "hunter2\n")
        assert ask(client_of(server)) == [0, 2]


@pytest.mark.parametrize("kind", [Openpi, Oip])
def test_certificates_are_verified(kind, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path("authority.pem")
    with kind(tls=tls) as server:
        with pytest.raises(RunFailed, match="its certificate is not trusted"):
            looked_at(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", "authority.pem")
        assert ask(client_of(server)) == [0, 2]
        server.inputs = ()
        assert looked_at(server.url, state_size="1000000").header.state == "float32[1000000]"
        with pytest.raises(RunFailed, match=r"(?i)not trusted .hostname mismatch"):
            looked_at(server.url.replace("127.0.0.1", "localhost"))


def test_a_server_that_is_absent_or_not_ready_gets_one_line():
    with pytest.raises(RunFailed, match=r"^nothing listened at ws://\S+ within 0.1 s; start"):
        looked_at(f"ws://127.0.0.1:{free_port()}", 0.1)
    said = []
    with Oip(unready=2) as server:
        looked_at(server.url, said=said)
        assert said == [f"waiting for {server.url}, which is not ready yet"]
        server.unready = 10**6
        with pytest.raises(RunFailed, match="was not ready within 1 s"):
            looked_at(server.url, 1)
