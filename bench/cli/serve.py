"""`serve`: its flags, and what it prints."""

import argparse
import json
import re
import shutil
import socket
import sys
from typing import Any

from bench.analysis.units import duration, number, percent
from bench.cli.command import AddFlag, Command, say, typed
from bench.client.connect import TOKEN
from bench.client.greeting import DEFAULT_MODEL
from bench.host import extras
from bench.host.streams import say_on_stderr
from bench.plan import values
from bench.plan.server import SERVER_TAKES
from bench.serve.backend import Backend, ServeOptions

_ADDRESS = "127.0.0.1:8000"


def _address(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"([\w.-]*[^\W_])(?::(\d{1,5}))?", text)) or text.isdecimal():
        raise ValueError(f"expected HOST:PORT with IPv4, such as {_ADDRESS}")
    return found[1], values.whole(0, 65_535)(found[2] or _ADDRESS.partition(":")[2])


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", text, re.ASCII):
        raise ValueError("expected letters, digits, '_', '.' and '-', since it is part of a URL")
    return text


def _add_flags(add: AddFlag) -> None:
    text = f"where to listen; beyond loopback it needs {TOKEN} (default: {_ADDRESS})"
    add("--address", type=typed(_address), default=_ADDRESS, metavar="HOST:PORT", help=text)
    text = f"the model's name in URLs and metrics (default: {DEFAULT_MODEL})"
    add("--name", type=typed(_name), default=DEFAULT_MODEL, help=text)
    add("--watch", metavar="FILE", help="load this state dict whenever it changes")
    add("--record", metavar="DIR", help="keep a recording there, for `actorbench report`")
    text = "the megabytes that a recording keeps (default: 256)"
    add("--record_mb", type=typed(values.number(1, 1e9)), default=256, metavar="N", help=text)
    text = "the TCP port for bench.connect's requests (default: any, beyond loopback)"
    add("--wire_port", type=typed(values.whole(1, 65_535)), default=0, metavar="N", help=text)


class _Terminal:
    def __init__(self, options: ServeOptions, as_json: bool) -> None:
        self._options, self._as_json, self._is_live = options, as_json, sys.stderr.isatty()

    def started(self, backend: Backend, port: int, has_token: bool) -> None:
        options, signature = self._options, backend.description.signature
        address = f"{socket.gethostname() if options.host == '0.0.0.0' else options.host}:{port}"
        if self._as_json:
            say([json.dumps({"address": address, "name": options.name})])
            return
        state = backend.description.state().describe()
        lines = [
            f"Serving {backend.engine.model.model} on {options.host}:{port}. Ctrl-C ends it.",
            f"It takes {state}, and gives {signature.reply.describe()}.",
            f'  Python   infer = bench.connect("{address}")',
            f"  openpi   ws://{address}",
            f"  OIP      http://{address}/v2/models/{options.name}",
            f"  metrics  http://{address}/metrics",
        ]
        say(lines + [f"Every client needs the token in {TOKEN}."] * has_token)

    def status(self, stats: dict[str, Any]) -> None:
        line = (
            f"{number(stats['states_per_s'])} states/s  batch {number(stats['mean_batch'])}  "
            f"p50 {duration(stats['p50_s'])}  p95 {duration(stats['p95_s'])}  "
            f"device {percent(stats['device_share'])}  {stats['clients']:,} clients  "
            f"{stats['errors']:,} errors"
        )
        self._show(line[: shutil.get_terminal_size().columns - 1])

    def say(self, line: str) -> None:
        self.clear()
        say_on_stderr(line)

    def clear(self) -> None:
        self._show("")

    def _show(self, line: str) -> None:
        if self._is_live:
            sys.stderr.write(f"\r{line}\x1b[K")
            sys.stderr.flush()


def _serve(args: argparse.Namespace) -> int:
    extras.require("web", "serve")
    from bench.serve.running import serve

    options = ServeOptions(
        host=args.address[0],
        port=args.address[1],
        name=args.name,
        wire_port=args.wire_port,
        watch=args.watch,
        record=args.record,
        record_mb=args.record_mb,
    )
    terminal = _Terminal(options, args.json)
    try:
        serve(args.settings, options, terminal)
    finally:
        terminal.clear()
    return 0


SERVE = Command(
    name="serve",
    summary="serve a model on a port, for bench.connect and for openpi's and Triton's clients",
    examples=[
        "serve --model net.py:make",
        "serve --config reports/tuned/best.yaml --watch weights.pt",
    ],
    act=_serve,
    add_flags=_add_flags,
    measures=False,
    settings=(*SERVER_TAKES, "config"),
    common=("model", "config", "example", "env", "device", "max_batch"),
    unused=("world_size",),
    defaults={
        "transport": "shm, or beyond loopback tcp",
        "max_wait_ms": "auto",
        "max_batch": "what takes under 0.1 s, and at least 8 requests",
        "observers": "none; it only sizes the batches",
    },
)
