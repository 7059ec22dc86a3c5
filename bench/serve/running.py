"""The life of `serve`: start, show how it goes, and end on a signal or when the engine fails."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bench.client.greeting import DEFAULT_MODEL
from bench.errors import BadInput, Interrupted
from bench.host import process
from bench.serve.backend import Backend, ServeOptions
from bench.serve.front import Front
from bench.serve.guard import FEWEST_CONNECTIONS, ConnectionLimit, read_token

if TYPE_CHECKING:  # it imports torch
    from bench.serve.watch import Watcher

_LOOK_S = 0.5
_BACKLOG = 128


class Display(Protocol):
    def started(self, backend: Backend, port: int, has_token: bool) -> None: ...

    def status(self, stats: dict[str, Any]) -> None:
        """Takes `Server.stats`, with the web's clients and errors."""

    def say(self, line: str) -> None: ...


def serve(settings: Mapping[str, str], options: ServeOptions, display: Display) -> None:
    """Returns after a signal. Raises the cause if the engine fails."""
    token = read_token(options)
    process.raise_file_limit()
    try:  # first, since loading a model may take long
        sock = socket.create_server((options.host, options.port))
    except (OSError, UnicodeError) as error:
        raise BadInput(f"cannot listen on {options.host}:{options.port}: {error}") from None
    with sock, Backend(settings, options) as backend:
        watcher = None
        if options.watch:
            from bench.serve.watch import Watcher

            watcher = Watcher(backend, options.watch)
            display.say(watcher.start())
        asyncio.run(_serve(sock, backend, options, watcher, display, token))


async def _serve(
    sock: socket.socket,
    backend: Backend,
    options: ServeOptions,
    watcher: "Watcher | None",
    display: Display,
    token: str,
) -> None:
    loop, should_end = asyncio.get_running_loop(), asyncio.Event()

    def on_signal() -> None:
        if should_end.is_set():  # the supervisor ends the agents once this process is gone
            display.say("error: interrupted")
            os._exit(Interrupted.exit_code)
        should_end.set()

    for signum in process.ending_signals():
        loop.add_signal_handler(signum, on_signal)
    front = Front(backend, options, token)
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(front.application(), access_log=None, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    limit = ConnectionLimit(runner.server, max(FEWEST_CONNECTIONS, 2 * backend.web_slots))
    front.using_connection = limit.using
    listener = await loop.create_server(limit, sock=sock, backlog=_BACKLOG)
    process.freeze_objects()
    display.started(backend, sock.getsockname()[1], bool(token))

    async def show() -> None:
        stats = await asyncio.to_thread(backend.stats)  # which raises if the engine has failed
        stats["clients"] = max(stats["clients"] - backend.web_slots, 0) + front.clients
        stats["errors"] += sum(front.errors.values())
        display.status(stats)

    async def watch() -> None:
        if watcher and (line := await asyncio.to_thread(watcher.look)):
            display.say(line)

    async def repeat(step: Callable[[], Any]) -> None:
        while not should_end.is_set():
            await step()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(should_end.wait(), _LOOK_S)

    try:
        await asyncio.gather(repeat(show), repeat(watch))
    finally:
        should_end.set()
        listener.close()
        await front.finish(
            lambda: display.say("finishing the requests under way; Ctrl-C stops now")
        )
        await runner.cleanup()
    await asyncio.to_thread(backend.remove, DEFAULT_MODEL)  # which answers what still waits


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp would log a traceback for each request that is no HTTP, or that was cut off."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError | web.RequestPayloadError)
