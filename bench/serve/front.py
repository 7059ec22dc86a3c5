"""The web front: openpi's WebSocket, the Open Inference Protocol, health and metrics.

It runs in a process of its own, so nothing that it decodes or waits for holds the engine up.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from http import HTTPStatus
from time import perf_counter
from typing import Any

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from prometheus_client import CONTENT_TYPE_LATEST

from bench.client.connect import WIRE_INFO_PATH
from bench.errors import BadInput, BenchError, ModelError
from bench.serve.arrays import Arrays
from bench.serve.backend import Backend, ServeOptions
from bench.serve.guard import Refused, check_caller
from bench.serve.metrics import render_metrics
from bench.serve.slots import Busy, Slot, Slots
from bench.version import VERSION
from bench.wire import oip, openpi

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_MIB = 1 << 20
_JSON_FOR_EACH_BYTE = 8
# Each limit grows to fit one state or reply in JSON, or in a wider dtype.
_LONGEST_BODY, _LONGEST_JSON, _LONGEST_FRAME = 64 * _MIB, 16 * _MIB, 4 * _MIB
_BODIES_AT_ONCE = 8  # the server buffers at most so many bodies of the greatest length
_TURN_S = 0.02
_MOST_STATES = 65_536  # in one request


class Front:
    def __init__(self, backend: Backend, options: ServeOptions, token: str) -> None:
        self._backend, self._options, self._token = backend, options, token
        self._arrays = Arrays(backend.description)
        self.slots = Slots(backend.take_web_slots())
        self.errors = {"bad_request": 0, "refused": 0}  # apart from the model's
        self.using_connection: Callable[[web.Request], AbstractContextManager[object]] = nullcontext
        codec = self._arrays.codec
        fitting = _JSON_FOR_EACH_BYTE * max(codec.state_bytes, codec.reply_bytes) + _MIB
        self._longest_body, self._longest_json, self._longest_frame = (
            max(usual, fitting) for usual in (_LONGEST_BODY, _LONGEST_JSON, _LONGEST_FRAME)
        )
        largest = max(codec.state_bytes, codec.reply_bytes)
        self._most_states = min(max(self._longest_body // largest, 1), _MOST_STATES)
        self._held_bytes, self._handlers, self._is_closing = 0, 0, False
        self._own_slots = weakref.WeakKeyDictionary[asyncio.Task, list[Slot]]()  # by connection
        self._waiting_sockets: set[web.WebSocketResponse] = set()  # with no request under way

    @property
    def clients(self) -> int:
        """The open connections that have asked the model."""
        return sum(not task.done() for task in list(self._own_slots))

    def application(self) -> web.Application:
        app, model = web.Application(middlewares=[self._guarded]), "/v2/models/{name}"
        app.router.add_get("/", self._openpi)
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get(WIRE_INFO_PATH, self._wire_info)
        app.router.add_get("/v2", self._server_metadata)
        app.router.add_get("/v2/health/{kind:live|ready}", self._is_ready)
        for path in (model, model + "/versions/{version}"):
            app.router.add_get(path, self._model_metadata)
            app.router.add_get(f"{path}/ready", self._is_ready)
            app.router.add_post(f"{path}/infer", self._infer)
        return app

    async def finish(self, on_waiting: Callable[[], None]) -> None:
        """Refuse new requests, and wait for those under way. A WebSocket closes after its reply."""
        self._is_closing = True
        closings = (each.close(code=WSCloseCode.GOING_AWAY) for each in list(self._waiting_sockets))
        await asyncio.gather(*closings)
        for turn in range(round(self._backend.timeout_s / _TURN_S)):
            if not self._handlers:
                return
            if turn == round(1 / _TURN_S):
                on_waiting()
            await asyncio.sleep(_TURN_S)

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._handlers += 1
        try:
            if self._is_closing:
                raise Busy("the server is shutting down")
            if request.path == "/healthz":
                return await handler(request)
            check_caller(request.headers, self._token, self._options.host)
            self._check_model(request)
            with self.using_connection(request):
                return await handler(request)
        except web.HTTPException as error:  # of the router
            return _json({"error": f"{error.reason}: {request.path[:200]}"}, error.status)
        except (Refused, BenchError) as error:
            return _json({"error": str(error)}, self._counted(error))
        finally:
            self._handlers -= 1

    def _counted(self, error: Refused | BenchError) -> HTTPStatus:
        """Count the error, and return its status."""
        if isinstance(error, ModelError):  # which the engine counts
            return HTTPStatus.INTERNAL_SERVER_ERROR
        self.errors["bad_request" if isinstance(error, BadInput) else "refused"] += 1
        if isinstance(error, Refused):
            return error.status
        is_the_callers = isinstance(error, BadInput)
        return HTTPStatus.BAD_REQUEST if is_the_callers else HTTPStatus.SERVICE_UNAVAILABLE

    def _check_model(self, request: web.Request) -> None:
        own, asked = self._options.name, request.match_info
        if asked.get("name", own) != own or asked.get("version", "1") != "1":
            raise Refused(HTTPStatus.NOT_FOUND, f"the only model is {own!r}, in version 1")

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="OK\n")

    async def _is_ready(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name")
        return _json({"name": name, "ready": True} if name else {request.match_info["kind"]: True})

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return _json(
            {"name": "actorbench", "version": VERSION, "extensions": ["binary_tensor_data"]}
        )

    async def _model_metadata(self, request: web.Request) -> web.Response:
        metadata = self._arrays.metadata(self._options.name)
        return _json(msgspec.structs.asdict(metadata) | {"versions": ["1"]})

    async def _wire_info(self, request: web.Request) -> web.Response:
        return _json(self._backend.wire_info())

    async def _metrics(self, request: web.Request) -> web.Response:
        totals = await asyncio.to_thread(self._backend.totals)
        body = render_metrics(self._options.name, totals, self.errors, self.slots.under_way)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        """Its bytes count as held until the client has taken the reply."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if self._held_bytes + size > _BODIES_AT_ONCE * self._longest_body:
                raise Busy("the server holds its limit of bytes for requests under way")
            held, self._held_bytes = held + size, self._held_bytes + size

        try:
            asked = self._decoded(request, await self._read(request, hold))
            wanted = asked.outputs or dict.fromkeys(self._arrays.outputs, asked.wants_binary)
            count = max((each.shape[0] for each in asked.inputs.values() if each.ndim), default=0)
            reply_bytes = count * self._arrays.codec.reply_bytes
            if not all(wanted.values()):
                reply_bytes *= _JSON_FOR_EACH_BYTE
            if count > self._most_states or reply_bytes > self._longest_body:
                raise _too_large(f"{self._most_states:,} states, and fewer for a reply in JSON")
            hold(reply_bytes)
            states = self._arrays.from_oip(asked.inputs)
            own = self._own_slots.setdefault(request.task, [])
            arrays = self._arrays.to_oip(await self.slots.ask(states, own))
            reply = oip.encode(
                "outputs",
                {name: arrays.pop(name) for name in wanted},
                [name for name, is_binary in wanted.items() if is_binary],
                model_name=self._options.name,
                model_version="1",
                id=asked.id or "",
            )
            return await self._sent(request, web.Response(body=reply.body, headers=reply.headers))
        finally:
            self._held_bytes -= held

    async def _read(self, request: web.Request, hold: Callable[[int], None]) -> bytearray:
        body = bytearray()
        try:
            async with asyncio.timeout(self._backend.timeout_s):
                while max(len(body), request.content_length or 0) <= self._longest_body:
                    if not (part := await request.content.readany()):
                        return body
                    hold(len(part))
                    body += part
        except (TimeoutError, ConnectionError, web.RequestPayloadError):
            raise BadInput("the request's body did not arrive whole") from None
        raise _too_large(f"{self._longest_body:,} bytes")

    def _decoded(self, request: web.Request, body: bytearray) -> oip.Request:
        try:
            asked = oip.decode_request(
                body, request.headers.get(oip.JSON_LENGTH), self._longest_json
            )
        except oip.LongJson:
            raise _too_large(f"{self._longest_json:,} bytes of JSON; send binary tensors") from None
        if unknown := asked.outputs.keys() - set(self._arrays.outputs):
            raise BadInput(f"the outputs are {self._arrays.outputs}, not {min(unknown)[:100]!r}")
        return asked

    async def _sent(self, request: web.Request, response: web.Response) -> web.Response:
        """A client that does not take its reply in time loses its connection."""
        try:
            async with asyncio.timeout(self._backend.timeout_s):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response

    async def _openpi(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=self._longest_frame, compress=False, timeout=1)
        if not socket.can_prepare(request):
            raise BadInput("/ is openpi's WebSocket; over plain HTTP, see /v2 and /metrics")
        own = self._own_slots.setdefault(request.task, [])
        code = WSCloseCode.GOING_AWAY
        try:
            await socket.prepare(request)
            about = {"model": self._options.name, "state": self._arrays.state.describe()}
            await socket.send_bytes(msgspec.msgpack.encode({"server": "actorbench", **about}))
            while not self._is_closing and (frame := await self._receive(socket)) is not None:
                try:
                    await socket.send_bytes(await self._answer_openpi(frame, own))
                except BenchError as error:
                    self._counted(error)
                    await socket.send_str(str(error).encode(errors="backslashreplace").decode())
                    code = WSCloseCode.INTERNAL_ERROR
                    break
            await socket.close(code=code)
        except ConnectionError:
            pass  # the client has left
        return socket

    async def _receive(self, socket: web.WebSocketResponse) -> bytes | None:
        """None once the socket has ended. A text frame becomes b"", which fails to decode."""
        self._waiting_sockets.add(socket)
        try:
            message = await socket.receive()
        finally:
            self._waiting_sockets.discard(socket)
        self.errors["refused"] += message.type is WSMsgType.ERROR  # such as too long a frame
        return {WSMsgType.BINARY: message.data, WSMsgType.TEXT: b""}.get(message.type)

    async def _answer_openpi(self, frame: bytes, own: list[Slot]) -> bytes:
        state = self._arrays.from_openpi(openpi.decode(frame))
        start_s = perf_counter()
        reply = self._arrays.to_openpi(await self.slots.ask(state, own))
        return openpi.encode(reply | {openpi.SERVER_MS: (perf_counter() - start_s) * 1e3})


def _json(content: Any, status: int = HTTPStatus.OK) -> web.Response:
    """A message may hold a lone surrogate from a request, which only `json` can write."""
    headers = {"Retry-After": "1"} if status == HTTPStatus.SERVICE_UNAVAILABLE else None
    return web.json_response(msgspec.to_builtins(content), status=status, headers=headers)


def _too_large(limit: str) -> Refused:
    return Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have at most {limit}")
