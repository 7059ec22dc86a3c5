"""Servers of known cost and known faults. They share no code with the product's codecs."""

import asyncio
import contextlib
import http.server
import itertools
import json
import threading
import time

import msgpack
import numpy as np
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

DTYPES = {"FP32": "f4", "FP64": "f8", "INT64": "i8", "INT32": "i4", "UINT8": "u1", "BOOL": "?"}
DATATYPES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def pack(value):
    def array(each):
        keys = b"__ndarray__", b"data", b"dtype", b"shape"
        return dict(zip(keys, (True, each.tobytes(), each.dtype.str, each.shape)))

    return msgpack.packb(value, default=array)


def unpack(data):
    def array(each):
        if b"__ndarray__" in each:
            return np.ndarray(each[b"shape"], each[b"dtype"], each[b"data"])
        return np.dtype(each[b"dtype"]).type(each[b"data"]) if b"__npgeneric__" in each else each

    return msgpack.unpackb(data, object_hook=array)


def doubled(state):
    return {"actions": next(iter(state.values())).ravel()[:2] * 2}


class Openpi:
    """`answer` gets a request, and `fault` its number. A fault is a frame, "close" or "hang"."""

    def __init__(self, answer=doubled, fault=lambda number: None, key=None, tls=None):
        self.answer, self.fault, self.key, self.tls = answer, fault, key, tls
        self.requests, self._numbers = [], itertools.count(1)

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self, started):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        how = {"process_request": self._admit, "max_size": None, "ssl": self.tls}
        async with serve(self._talk, "127.0.0.1", 0, close_timeout=0.1, **how) as server:
            scheme = "wss" if self.tls else "ws"
            self.url = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            started.set()
            await self._stopping.wait()

    def _admit(self, connection, request):
        given = request.headers.get("Authorization")
        if self.key and given != f"Api-Key {self.key}":
            return connection.respond(401, f"no entry with {given}")

    async def _talk(self, connection):
        with contextlib.suppress(ConnectionClosed):
            await connection.send(pack({"robot": "test"}))
            async for data in connection:
                self.requests[3:] = [unpack(data)]
                fault = self.fault(next(self._numbers))
                if fault is None:
                    await connection.send(pack(self.answer(self.requests[-1])))
                elif fault == "close":
                    connection.transport.abort()
                elif fault != "hang":
                    await connection.send(fault)
                    if isinstance(fault, str):
                        await connection.close(1011, "Internal server error")


class Oip:
    """A fault is the bytes of a whole HTTP reply, "close" or "hang"."""

    def __init__(
        self,
        answer=lambda inputs: {"scores": next(iter(inputs.values()))[:, :2] * 2},
        inputs=(("state", "FP32", [-1, 4]),),
        fault=lambda number: None,
        takes_binary=True,
        key=None,
        tls=None,
        unready=0,
    ):
        self.answer, self.inputs, self.fault, self.takes_binary = (
            answer,
            inputs,
            fault,
            takes_binary,
        )
        self.key, self.tls, self.unready = key, tls, unready
        self.requests, self.numbers = [], itertools.count(1)

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.own, port = self, self._server.server_port
        if self.tls:
            self._server.socket = self.tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(self.tls)}://127.0.0.1:{port}/v2/models/policy"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()


def reply_of(status, body=b"", **headers):
    headers = {"Content-Length": len(body)} | headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *details):
        pass


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        own = self.server.own
        if own.key and self.headers["Authorization"] != f"Bearer {own.key}":
            self.wfile.write(
                reply_of(401, f"no entry with {self.headers['Authorization']}".encode())
            )
        elif self.path.endswith("/ready"):
            own.unready -= 1
            self.wfile.write(reply_of(503 if own.unready >= 0 else 200))
        else:
            inputs = [dict(zip(("name", "datatype", "shape"), each)) for each in own.inputs]
            self.wfile.write(
                reply_of(200, json.dumps({"name": "policy", "inputs": inputs}).encode())
            )

    def do_POST(self):
        own, body = self.server.own, self.rfile.read(int(self.headers["Content-Length"]))
        length = int(self.headers["Inference-Header-Content-Length"] or 0)
        fault = own.fault(next(own.numbers))
        if length and not own.takes_binary:
            fault = reply_of(500, b"Internal Server Error")
        if fault == "hang":
            self.rfile.read(1)
        if fault:
            self.close_connection = fault in ("close", "hang") or b"HTTP/1.1" not in fault
            self.wfile.write(b"" if isinstance(fault, str) else fault)
            return
        own.requests[3:] = [_inputs(body, length)]
        self.wfile.write(_reply(own.answer(own.requests[-1]), bool(length)))


def _inputs(body, length):
    inputs, rest = {}, body[length:]
    for tensor in json.loads(body[: length or None])["inputs"]:
        size = tensor.get("parameters", {}).get("binary_data_size", 0)
        data, rest = rest[:size], rest[size:]
        if tensor["datatype"] == "BYTES":
            array = np.array([data[4:].decode()] if length else tensor["data"])
        else:
            dtype = DTYPES[tensor["datatype"]]
            array = np.frombuffer(data, dtype) if length else np.array(tensor["data"], dtype)
        inputs[tensor["name"]] = array.reshape(tensor["shape"])
    return inputs


def _reply(arrays, is_binary):
    outputs = [
        {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        | (
            {"parameters": {"binary_data_size": array.nbytes}}
            if is_binary
            else {"data": array.tolist()}
        )
        for name, array in arrays.items()
    ]
    header = json.dumps({"outputs": outputs}).encode()
    if not is_binary:
        return reply_of(200, header)
    body = header + b"".join(array.tobytes() for array in arrays.values())
    return reply_of(200, body, **{"Inference-Header-Content-Length": len(header)})


def timed(cost_s):
    """An answer for `Openpi` that holds its whole server up, as the stock one's does."""

    def answer(state):
        start = time.perf_counter()
        time.sleep(cost_s)
        return doubled(state) | {"server_timing": {"infer_ms": (time.perf_counter() - start) * 1e3}}

    return answer
