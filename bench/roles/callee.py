"""How a process takes control calls, whether they come over torch RPC or a plain socket."""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from bench.errors import Declined


class Callee:
    """Another process calls its methods by name, through `submit`.

    Most run in order, on the thread that is in `work`. Those in `INSTANT` run at once on the
    thread that received the call, so that they can reach a process that is busy with its load.
    """

    INSTANT: ClassVar[set[str]] = set()
    SETTING_UP = ("configure", "inspect_target")
    LAST_CALL = "collect"

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...], Future[Any]]]
        self._calls = queue.SimpleQueue()
        self._running: str | None = None

    def submit(self, method: str, args: tuple[Any, ...]) -> Future[Any]:
        future: Future[Any] = Future()
        if method not in self.INSTANT:
            self._calls.put((method, args, future))
            return future
        try:
            result = getattr(self, method)(*args)
        except Declined as declined:
            future.set_exception(declined.reason)
            return future
        future.set_result(result)
        return result if isinstance(result, Future) else future

    def work(self, setting_up: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Returns after `LAST_CALL`. An exception is the process's failure, and answers no call."""
        method = ""
        while method != self.LAST_CALL:
            method, args, future = self._calls.get()
            self._running = method
            with setting_up() if method in self.SETTING_UP else nullcontext():
                result = getattr(self, method)(*args)
            self._running = None
            future.set_result(result)
