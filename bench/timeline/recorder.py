"""The calls that a user's program makes. Each appends one tuple; a `Writer` does the rest."""

import atexit
import functools
import inspect
import os
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from threading import get_ident
from time import perf_counter_ns
from typing import Any, TypeVar

from bench.errors import BadInput
from bench.store.chunks import Arguments, BufferedEvent
from bench.store.tables import BATCH, IDLE_SPAN, MARK, RECEIVED, REQUEST, SPAN
from bench.timeline.writer import Writer, parse_address

Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_CACHED = 1024

_writer: Writer | None = None
# The writer's buffer, held here because a global is the quickest thing to reach.
_events: deque[BufferedEvent] | None = None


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
    if keep_last is not None and not (isinstance(keep_last, int) and keep_last > 0):
        raise BadInput(f"keep_last must be a positive whole number, not {keep_last!r}")
    addresses = parse_address("listen", listen), parse_address("connect", connect)
    stop()
    _use(Writer(str(name), Path(folder).absolute(), *addresses, keep_last and int(keep_last)))


def flush() -> None:
    """Write what has been recorded now, rather than within a second."""
    if _writer:
        _writer.flush()


def stop() -> None:
    """Write the rest and stop recording. A program that ends normally need not call this."""
    writer = _writer
    _use(None)
    if writer:
        writer.close()


def mark(name: str, /, **args: Any) -> None:
    """Record a moment."""
    if (events := _events) is not None:
        events.append((MARK, name, perf_counter_ns(), 0, get_ident(), args or None))


def received(key: object, /, **args: Any) -> None:
    """In the server: the request with this key has been read."""
    if (events := _events) is not None:
        events.append((RECEIVED, key, perf_counter_ns(), 0, get_ident(), args or None))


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
        if (events := _events) is not None:
            now_ns = perf_counter_ns()
            events.append((self.kind, self.name, self.start_ns, now_ns, get_ident(), self.args))

    def __call__(self, function: Function) -> Function:
        """Each call gets a span of its own, even if recording starts only later."""
        again = functools.partial(_open, self.kind, self.name, self.args)

        def timed(*args: Any, **kwargs: Any) -> Any:
            with again():
                return function(*args, **kwargs)

        async def timed_async(*args: Any, **kwargs: Any) -> Any:
            with again():
                return await function(*args, **kwargs)

        wrapper: Any = timed_async if inspect.iscoroutinefunction(function) else timed
        return functools.update_wrapper(wrapper, function)  # type: ignore[return-value]


class _PlainSpan(Span):
    """A span with only a name. It is the commonest, so it saves setting the other two fields."""

    __slots__ = ()
    kind, args = SPAN, None

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if (events := _events) is not None:
            events.append((SPAN, self.name, self.start_ns, perf_counter_ns(), get_ident(), None))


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
        if _writer and self.begun:
            row = (self.kind, self.name, self.start_ns, get_ident(), self.args)
            _writer.end_on_device(self.begun, row)
        super().__exit__(kind, error, trace)


_plain_unrecorded: dict[str, Span] = {}


def span(name: str, /, **args: Any) -> Span:
    """Record a stretch of time. `idle=True` marks waiting; `device="cuda:0"` times the GPU."""
    if args:
        kind, device = IDLE_SPAN if args.pop("idle", False) else SPAN, args.pop("device", None)
        return _open(kind, name, _with_device(args, device))
    if _events is not None:
        made = _PlainSpan()
        made.name = name
        return made
    try:
        return _plain_unrecorded[name]
    except KeyError:
        if len(_plain_unrecorded) == _MOST_CACHED:
            _plain_unrecorded.clear()
        return _plain_unrecorded.setdefault(name, _open(SPAN, name, None))


def request(key: object, /, **args: Any) -> Span:
    """In a worker: around sending the request with this key and waiting for its reply."""
    return _open(REQUEST, key, args or None)


def batch(keys: Iterable[object], /, device: object = None, **args: Any) -> Span:
    """In the server: around running these requests. `states=N` if that is not their number."""
    return _open(BATCH, tuple(keys) if _writer else (), _with_device(args, device))


def _with_device(args: Arguments, device: object) -> Arguments | None:
    return (args if device is None else args | {"device": str(device)}) or None


def _open(kind: int, name: object, args: Arguments | None) -> Span:
    on_cuda = args and kind != REQUEST and args.get("device", "").startswith("cuda")
    made = (_CudaSpan if on_cuda else Span)() if _writer else _Unrecorded()
    made.kind, made.name, made.args = kind, name, args
    return made


def _use(writer: Writer | None) -> None:
    global _writer, _events
    _writer, _events = writer, writer.events if writer else None


def _after_fork() -> None:
    if _writer:
        _use(_writer.for_child())


atexit.register(stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
