"""One process's recording: the thread that turns its buffered events into chunks.

Only that thread writes chunks. The user's threads ask it to, and share no lock with it, so a signal
handler can neither interrupt a write nor wait for the code that it interrupted.
"""

import contextlib
import logging
import multiprocessing.util
import queue
import threading
from pathlib import Path
from typing import Any

from bench.host.streams import printable_line
from bench.store import chunks, tail
from bench.timeline.buffer import Block, Buffer
from bench.timeline.reference_clock import Prober, listen_at, parse_address

FLUSH_S = 1.0
LONGEST_WAIT_S = 10.0  # of `flush` and `stop`; what is not written by then is still in the tail
_log = logging.getLogger("actorbench")


class Writer:
    """Writes one process's recording. An error gives one warning, and is never raised."""

    def __init__(
        self,
        name: str,
        folder: Path,
        listen: object = None,
        connect: object = None,
        keep_last: Any = None,
        is_inherited: bool = False,
    ) -> None:
        self._name, self._folder, self._is_inherited = name, folder, is_inherited
        self._warned: set[str] = set()
        self._keep_last = self._checked_count(keep_last)
        own_address = parse_address("listen", listen, self.warn)
        reference = parse_address("connect", connect, self.warn)
        self._server = listen_at(own_address, self.warn) if own_address else None
        self._prober = Prober(reference, self.warn) if reference else None
        process = chunks.describe_this_process(name, self._server is not None, self._keep_last)
        self._file = chunks.ChunkFile(folder, process)
        self.buffer = Buffer(folder, process, self._warn_of_disk)
        if not is_inherited:  # a forked child that records nothing leaves no file
            self.buffer.grow()
        self._probes: list[tuple[int, ...]] = []  # the last one saved, and those since
        self._saved = 0
        self._cuda: Any = None
        self.is_closed = False
        # Each is whether to write the last chunk, and a queue for the answer. Unlike the other
        # queues and events of the standard library, these may be used in a signal handler.
        self._commands: queue.SimpleQueue[tuple[bool, queue.SimpleQueue[None]]] = (
            queue.SimpleQueue()
        )
        self._thread = _start_thread(self._keep_writing)
        if self._prober:
            # Without a saved probe, a process that is killed early could not be corrected.
            _start_thread(self._prober.keep_probing, self.flush)
        # multiprocessing's children skip atexit, and forget finalizers made before they start.
        self._close_at_exit()
        multiprocessing.util.register_after_fork(self, Writer._close_at_exit)

    def for_child(self) -> "Writer":
        """After a fork: the parent keeps its files, its events and its port."""
        self.is_closed = True
        self.buffer.leave_to_parent()
        if self._server:
            self._server.close_sockets()
        return Writer(self._name, self._folder, keep_last=self._keep_last, is_inherited=True)

    def flush(self) -> None:
        if not self.is_closed:
            self._send_command(is_last=False)

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._send_command(is_last=True)

    def begin_on_device(self, device: str) -> object:
        """Start timing a span on the device. Returns None if it cannot be timed."""
        if "cuda" in self._warned:
            return None
        try:
            if self._cuda is None:
                from bench.timeline.cuda_spans import CudaSpans

                self._cuda = CudaSpans()
            return self._cuda.begin(device)
        except Exception as error:
            self.warn("cuda", f"cannot time {device} ({error}); its spans show the host's time")
            return None

    def end_on_device(self, begun: object, row: tuple[Any, ...]) -> None:
        with contextlib.suppress(Exception):  # a failed GPU is for the user's own code to meet
            self._cuda.end(begun, row)

    def warn(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning(printable_line(f"actorbench recorder ({self._name}): {text}"))

    def _checked_count(self, keep_last: Any) -> int | None:
        with contextlib.suppress(Exception):
            if keep_last == int(keep_last) > 0:
                return int(keep_last)
        if keep_last is not None:
            wanted = "keep_last must be a positive whole number"
            self.warn("keep_last", f"{wanted}, not {keep_last!r}; all events are kept")
        return None

    def _close_at_exit(self) -> None:
        multiprocessing.util.Finalize(None, self.close, exitpriority=-100)

    def _send_command(self, is_last: bool) -> None:
        answer: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._commands.put((is_last, answer))
        if threading.get_ident() != self._thread.ident:  # a __del__ may run on any thread
            with contextlib.suppress(queue.Empty):
                answer.get(timeout=LONGEST_WAIT_S)

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            answer = None
            with contextlib.suppress(queue.Empty):
                is_last, answer = self._commands.get(timeout=FLUSH_S)
            if is_last and self._prober:
                self._prober.finish()
            try:
                self._write(is_last)
            except Exception as error:
                self._warn_of_disk(error)
            if is_last and self._server:
                self._server.close()
            if answer:
                answer.put(None)

    def _write(self, is_last: bool) -> None:
        """Move the buffered events into chunks. After a failure, they stay for the next try."""
        for block in list(self.buffer.blocks):
            is_finished = is_last or block is not self.buffer.current
            if is_finished:
                block.seal()
            self._save(block)
            if is_finished:
                self.buffer.retire(block)
        on_device = self._passed_on_device(wait=is_last)
        has_probes = self._prober and self._prober.unsaved
        has_nothing = self._is_inherited and self._file.is_new
        if on_device or has_probes or (is_last and not has_nothing):
            self._append(on_device, 0, None, is_last)

    def _save(self, block: Block) -> None:
        if data := block.unsaved():
            events, undecodable = tail.decode_events(data)
            until = block.saved + len(data)
            self._append(events, len(events) + undecodable, (block.number, until), False)
            block.saved = until

    def _append(
        self,
        events: list[chunks.BufferedEvent],
        taken: int,
        from_tail: tuple[int, int] | None,
        is_last: bool,
    ) -> None:
        while self._prober and self._prober.unsaved:
            self._probes.append(self._prober.unsaved.popleft())
        total = self._saved + taken + self.buffer.dropped
        total += self._cuda.finished if self._cuda else 0
        self._file.append(events, self._probes, total, from_tail, is_last)
        self._saved += taken
        # Each chunk repeats the probe before it, since `keep_last` drops the older chunks.
        self._probes = self._probes[-1:]

    def _passed_on_device(self, wait: bool) -> list[chunks.BufferedEvent]:
        try:
            return list(self._cuda.resolve(wait)) if self._cuda else []
        except Exception as error:
            self.warn("cuda", f"cannot read CUDA events ({error}); spans show the host's time")
            return []

    def _warn_of_disk(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or error
        self.warn("write", f"cannot write to {self._folder} ({reason}); events may be lost")


def _start_thread(job: Any, *args: object) -> threading.Thread:
    thread = threading.Thread(target=job, args=args, name="actorbench recorder", daemon=True)
    thread.start()
    return thread
