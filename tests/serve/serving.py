"""Start `actorbench serve`, and call it with clients that share no code with it."""

import contextlib
import http.client
import json
from pathlib import Path

import numpy as np
from websockets.sync.client import connect

from tests.launching import Launch, until
from tests.target.servers import pack, unpack

OWN = Path(__file__).with_name("users_code.py")
INFER = "/v2/models/default/infer"


class Serving(Launch):
    def __init__(self, *words, address="127.0.0.1:0", **how):
        super().__init__("serve", "--json", "--address", address, *words, **how)

    def __enter__(self):
        until(lambda: self.out or self.process.poll() is not None)
        assert self.out, self.err
        self.address = "127.0.0.1:" + json.loads(self.out)["address"].rpartition(":")[2]
        return self

    def http(self, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.address, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        with connection.getresponse() as reply:
            is_json = "json" in reply.headers.get("Content-Type", "")
            status, content = reply.status, json.load(reply) if is_json else reply.read()
        connection.close()
        return status, content

    @contextlib.contextmanager
    def socket(self, **how):
        with connect(f"ws://{self.address}", proxy=None, max_size=None, **how) as socket:
            assert unpack(socket.recv(60))["server"] == "actorbench"
            yield socket

    def metric(self, line):
        text = self.http("/metrics")[1].decode()
        return float(next(each for each in text.splitlines() if each.startswith(line)).split()[-1])


def state(joint=1, prompt="pick"):
    return {
        "joints": np.full(3, joint, "f4"),
        "images": {"top": np.ones((4, 4, 3), "u1")},
        "prompt": prompt,
    }


def ask(socket, request):
    socket.send(pack(request))
    reply = socket.recv(60)
    return reply if isinstance(reply, str) else unpack(reply)


def tensors(joints, prompt="pick"):
    count = len(joints)
    inputs = [
        ("joints", "FP64", [count, 3], [[each] * 3 for each in joints]),
        ("images.top", "UINT8", [count, 4, 4, 3], [1] * 48 * count),
        ("prompt", "BYTES", [count, 1], [prompt] * count),
    ]
    return {"inputs": [dict(zip(("name", "datatype", "shape", "data"), each)) for each in inputs]}
