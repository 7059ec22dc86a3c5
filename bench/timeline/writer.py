"""One process's recording: the background work that empties its buffer and probes its clock."""

import contextlib
import logging
import multiprocessing.util
import os
import secrets
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from bench.errors import BadInput
from bench.host.clock import clock_host
from bench.host.probes import ClockServer, probe
from bench.store import chunks

Address = tuple[str, int]
MOST_BUFFERED = 500_000  # events between two flushes; past that, the oldest are dropped
FLUSH_S, PROBE_S = 1.0, 2.0
_TRIM_S, _RETRY_S, _PATIENCE_S, _PROBE_TIMEOUT_S = 0.1, 0.1, 10, 1.0
_log = logging.getLogger("actorbench")


def parse_address(what: str, value: int | str | None) -> Address | None:
    if value is None:
        return None
    host, _, port = str(value).rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 65_536):
        raise BadInput(f'{what} must be a port or "host:port", not {value!r}')
    return host or "127.0.0.1", int(port)


class Writer:
    """Whatever goes wrong here gives one warning, and never reaches the user's code."""

    def __init__(
        self,
        name: str,
        folder: Path,
        listen: Address | None,
        connect: Address | None,
        keep_last: int | None,
    ) -> None:
        self.events: deque[chunks.BufferedEvent] = deque()
        self._name, self._folder, self._connect, self._keep_last = name, folder, connect, keep_last
        self._warned: set[str] = set()
        self._server = self._listen(listen) if listen else None
        process = chunks.RecordedProcess(
            id=secrets.token_hex(4),
            name=name,
            host=socket.gethostname(),
            clock_host=clock_host(),
            pid=os.getpid(),
            listens=self._server is not None,
            keep_last=keep_last,
            started_ns=time.perf_counter_ns(),
            started_wall_ns=time.time_ns(),
        )
        self._file = chunks.ChunkFile(folder, process)
        self._probes: deque[tuple[int, ...]] = deque(maxlen=1000)
        self._last_probe: list[tuple[int, ...]] = []
        self._rounds = self._taken = self._dropped = self._on_device = 0
        self._cuda: Any = None
        self._is_inherited = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        jobs = [self._keep_flushing, self._keep_trimming]
        if connect:
            jobs.append(self._keep_probing)
        for job in jobs:
            threading.Thread(target=job, name="actorbench recorder", daemon=True).start()
        # multiprocessing's children skip atexit, and forget finalizers made before they start.
        self._close_at_exit()
        multiprocessing.util.register_after_fork(self, Writer._close_at_exit)

    def for_child(self) -> "Writer":
        """After a fork: the parent keeps its file, its events and its port."""
        self._closed = threading.Event()
        self._closed.set()
        if self._server:
            self._server.close_sockets()
        child = Writer(self._name, self._folder, None, None, self._keep_last)
        child._is_inherited = True
        return child

    def flush(self, is_last: bool = False) -> None:
        with self._lock:
            try:
                self._write(is_last)
            except Exception as error:
                reason = getattr(error, "strerror", None) or error
                self._warn("write", f"cannot write to {self._folder} ({reason}); events are lost")

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        if self._connect and not self._probe() and not self._rounds:
            self._warn_of_clock()
        self.flush(is_last=True)
        if self._server:
            self._server.close()

    def begin_on_device(self, device: str) -> object:
        """None if the device cannot be timed."""
        if "cuda" in self._warned:
            return None
        try:
            if self._cuda is None:
                from bench.timeline.cuda_spans import CudaSpans

                self._cuda = CudaSpans()
            return self._cuda.begin(device)
        except Exception as error:
            self._warn("cuda", f"cannot time {device} ({error}); its spans show the host's time")
            return None

    def end_on_device(self, begun: object, row: tuple[Any, ...]) -> None:
        with contextlib.suppress(Exception):  # a failed GPU is for the user's own code to meet
            self._cuda.end(begun, row)

    def _close_at_exit(self) -> None:
        multiprocessing.util.Finalize(None, self.close, exitpriority=-100)

    def _write(self, is_last: bool) -> None:
        events = []
        with contextlib.suppress(IndexError):  # another thread may be dropping some
            for _ in range(len(self.events)):
                events.append(self.events.popleft())
        self._taken += len(events)
        if self._cuda:
            try:
                resolved = self._cuda.resolve(wait=is_last)
                self._on_device = self._cuda.finished
                events += resolved
            except Exception as error:
                self._warn("cuda", f"cannot read CUDA events ({error}); spans show the host's time")
        probes = [self._probes.popleft() for _ in range(len(self._probes))]
        if events or probes or ((self._file.is_new or is_last) and not self._is_inherited):
            # Each chunk repeats the probe before it, since `keep_last` drops the older chunks.
            probes = self._last_probe + probes
            self._last_probe = probes[-1:]
            self._file.append(events, probes, self._taken + self._dropped + self._on_device)

    def _keep_trimming(self) -> None:
        """Drop the oldest events of a full buffer.

        This has its own thread, because the flusher may be stuck on a disk, and a check in every
        call of the recorder would slow the user's program.
        """
        while not self._closed.wait(_TRIM_S):
            with contextlib.suppress(IndexError):
                while len(self.events) > MOST_BUFFERED:
                    for _ in range(len(self.events) - MOST_BUFFERED):
                        self.events.popleft()
                        self._dropped += 1

    def _keep_flushing(self) -> None:
        while not self._closed.wait(FLUSH_S):
            self.flush()

    def _listen(self, address: Address) -> ClockServer | None:
        try:
            return ClockServer(*address)
        except OSError as error:
            self._warn("listen", f"cannot listen on {address[0]}:{address[1]} ({error.strerror})")
            return None

    def _keep_probing(self) -> None:
        """The reference may start later than we do."""
        impatient_s, pause_s = time.monotonic() + _PATIENCE_S, 0.0
        while not self._closed.wait(pause_s):
            has_answered = self._probe()
            is_early = not self._rounds and time.monotonic() < impatient_s
            if not (has_answered or is_early):
                self._warn_of_clock()
            pause_s = _RETRY_S if is_early else PROBE_S

    def _probe(self) -> bool:
        assert self._connect is not None
        try:
            rows = probe(self._connect, time.perf_counter_ns, _PROBE_TIMEOUT_S)
        except (OSError, UnicodeError):
            return False
        self._probes.append((self._rounds, *min(rows, key=lambda row: row[2] - row[0])))
        self._rounds += 1
        return True

    def _warn_of_clock(self) -> None:
        assert self._connect is not None
        host, port = self._connect
        self._warn("clock", f"no clock answers at {host}:{port}; recording goes on")

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("actorbench recorder (%s): %s", self._name, text)
