"""The calls that a user's program makes. Each writes one event to a buffer, and none raises.

The hot ones repeat a few lines instead of sharing a function, whose call would cost a fifth more.
"""

import atexit
import contextlib
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from time import perf_counter_ns
from typing import Any, TypeVar

from bench.host.streams import printable_line
from bench.store.chunks import Arguments
from bench.store.tables import BATCH, IDLE_SPAN, MARK, RECEIVED, REQUEST, SPAN
from bench.store.tail import END, encode_event
from bench.store.user_values import key_text, plain
from bench.timeline.batch_keys import REFERENCES_TO_A_TEMPORARY, read_keys
from bench.timeline.decorating import decorate
from bench.timeline.writer import Writer

Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_CACHED = 1024
_LONGEST_EVENT = 10_000  # bytes; past that, its arguments are shortened at once

_writer: Writer | None = None
# Writes to the buffer's current block. It is held here because a global is the quickest to reach.
_write: Callable[[bytes], int] | None = None


def start(
    name: str,
    folder: str | os.PathLike[str] = "timeline",
    *,
    listen: int | str | None = None,
    connect: int | str | None = None,
    keep_last: int | None = None,
) -> None:
    """Record this process as `name`, into a file of its own in `folder`.

    `listen` (a port, or "address:port") makes this the reference clock, and `connect`
    ("host:port") probes one. `keep_last` keeps only that many of the newest events.
    """
    stop()
    _begin(lambda: Writer(key_text(name), Path(folder).absolute(), listen, connect, keep_last))


def flush() -> None:
    """Write what has been recorded now, rather than within a second."""
    if writer := _writer:
        writer.flush()


def stop() -> None:
    """Write the rest and stop recording. A program that ends normally need not call this."""
    writer = _writer
    _use(None)
    if writer:
        writer.close()


def mark(name: object = None, /, *_: object, **args: Any) -> None:
    """Record a moment."""
    if _write is not None:
        if type(name) is not str and name is not None:
            name = key_text(name)
        event = (MARK, name, perf_counter_ns(), 0, get_ident(), args, END)
        try:
            _write(encode_event(event))
        except Exception as error:
            _write_slowly(event, error)


def received(key: object = None, /, *_: object, **args: Any) -> None:
    """In the server: the request with this key has been read."""
    if _write is not None:
        event = (RECEIVED, key, perf_counter_ns(), 0, get_ident(), args, END)
        try:
            _write(encode_event(event))
        except Exception as error:
            _write_slowly(event, error)


class Span:
    """A context manager, and a decorator."""

    __slots__ = ("args", "kind", "name", "start_ns")
    args: Arguments | None
    kind: int
    name: Any
    start_ns: int

    def __enter__(self) -> None:
        self.start_ns = perf_counter_ns()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if _write is not None:
            now_ns = perf_counter_ns()
            event = (self.kind, self.name, self.start_ns, now_ns, get_ident(), self.args, END)
            try:
                _write(encode_event(event))
            except Exception as failure:
                _write_slowly(event, failure)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: Function) -> Function:
        """Each call gets a span of its own, even if recording starts only later."""
        name = getattr(function, "__qualname__", None) if self.name is None else self.name
        timed: Function = decorate(function, functools.partial(_open, self.kind, name, self.args))
        return timed


class _PlainSpan(Span):
    """A span with only a name. It is the commonest, so it saves setting the other two fields."""

    __slots__ = ()
    kind, args = SPAN, None


class _Unrecorded(Span):
    __slots__ = ()
    # Before `start`, a span does nothing. These two built-ins accept the arguments and return
    # something false, as empty methods would, at a third of the cost.
    __enter__: Any = type(None)
    __exit__: Any = "".format


class _CudaSpan(Span):
    __slots__ = ("begun",)

    def __enter__(self) -> None:
        self.start_ns = perf_counter_ns()
        self.begun = _writer and self.args and _writer.begin_on_device(self.args["device"])

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if (writer := _writer) and self.begun:
            row = (self.kind, self.name, self.start_ns, get_ident(), self.args)
            writer.end_on_device(self.begun, row)
        super().__exit__(kind, error, trace)


_plain_unrecorded: dict[str, Span] = {}


def span(name: Any = None, /, *_: object, **args: Any) -> Span:
    """Record a stretch of time. `idle=True` marks waiting; `device="cuda:0"` times the GPU."""
    if type(name) is not str:
        if inspect.isfunction(name):  # `@span`, without brackets
            return span(name.__qualname__, **args)(name)  # type: ignore[return-value]
        name = args.pop("name", None) if name is None else name
        name = None if name is None else key_text(name)
    if args or name is None:
        kind = IDLE_SPAN if "idle" in args and plain(args.pop("idle")) else SPAN
        return _open(kind, name, _with_device(args, args.pop("device", None)))
    if _write is not None:
        made = _PlainSpan()
        made.name = name
        return made
    try:
        return _plain_unrecorded[name]
    except KeyError:
        if len(_plain_unrecorded) == _MOST_CACHED:
            _plain_unrecorded.clear()
        return _plain_unrecorded.setdefault(name, _open(SPAN, name, None))


def request(key: object = None, /, *_: object, **args: Any) -> Span:
    """In a worker: around sending the request with this key and waiting for its reply."""
    return _open(REQUEST, key, args or None)


def batch(keys: Any = (), /, device: object = None, *_: object, **args: Any) -> Span:
    """In the server: around running these requests. `states=N` if that is not their number."""
    if args and "keys" in args:
        keys = args.pop("keys")
    if (writer := _writer) is None:
        keys = ()
    elif type(keys) in (list, tuple, dict):
        keys = tuple(keys)
    else:
        is_temporary = sys.getrefcount(keys) <= REFERENCES_TO_A_TEMPORARY
        if (keys := read_keys(keys, is_temporary)) is None:
            keys = ()
            writer.warn("keys", "a batch's keys cannot be read harmlessly; pass them in a list")
    return _open(BATCH, keys, _with_device(args, device))


def _with_device(args: Arguments, device: object) -> Arguments | None:
    if device is not None:
        args["device"] = device if type(device) is str else key_text(device)
    return args or None


def _open(kind: int, name: object, args: Arguments | None) -> Span:
    on_cuda = args and kind != REQUEST and args.get("device", "").startswith("cuda")
    made = (_CudaSpan if on_cuda else Span)() if _writer else _Unrecorded()
    made.kind, made.name, made.args = kind, name, args
    return made


def _write_slowly(event: tuple[Any, ...], error: Exception) -> None:
    """The block was full, or the event holds a value that the encoder refuses."""
    data = b""
    with contextlib.suppress(type(error)):
        data = encode_event(event)
    if data and error.__traceback__ and error.__traceback__.tb_next:
        # It has a frame of its own and does not come again, so a signal handler raised it.
        raise error
    if (writer := _writer) and not writer.is_closed:
        is_usable = 0 < len(data) <= _LONGEST_EVENT
        writer.buffer.add(data if is_usable else encode_event(_simplified(*event)))
    _follow_the_buffer()


def _simplified(kind: int, name: Any, *rest: Any) -> tuple[Any, ...]:
    start_ns, end_ns, thread, args, _ = rest
    name = [key_text(key) for key in name] if kind == BATCH else plain(name, limited=False)
    return kind, name, start_ns, end_ns, thread, plain(args), END


def _use(writer: Writer | None) -> None:
    global _writer
    _writer = writer
    _follow_the_buffer()


def _follow_the_buffer() -> None:
    global _write
    writer = _writer
    _write = writer.buffer.writing_function() if writer and not writer.is_closed else None


def _begin(make_writer: Callable[[], Writer]) -> None:
    try:
        _use(make_writer())
    except Exception as error:
        _use(None)
        text = printable_line(f"actorbench recorder: cannot start ({error})")
        logging.getLogger("actorbench").warning(text)


def _after_fork() -> None:
    if _writer:
        _begin(_writer.for_child)


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
