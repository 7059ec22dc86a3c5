"""Where events wait for the writer's thread: in mapped files, so that a kill loses none.

There is no lock here, since a signal handler may record while its own thread does. Each write to a
block is one step for Python, and fails if the block is full or has been retired. Threads that find
no room at the same moment each make a block, which wastes space and loses nothing.
"""

import contextlib
import itertools
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from bench.store import tail
from bench.store.chunks import RecordedProcess, thread_names
from bench.store.upgrade import FORMAT

# A killed process leaves its block behind, so the first is small. Each next is twice as large.
SMALLEST_BLOCK, LARGEST_BLOCK = 2**14, 2**20
MOST_BYTES = 2**26  # that wait for the writer; past that, new events are dropped
_NO_ROOM = mmap.mmap(-1, 1)


class Block:
    def __init__(self, number: int, memory: mmap.mmap, path: Path | None) -> None:
        self.number, self.memory, self.path, self.size = number, memory, path, len(memory)
        self.saved = memory.tell()  # the events before this offset are in chunks

    def unsaved(self) -> bytes:
        last = self.memory.rfind(tail.END_BYTES, self.saved, self.memory.tell())
        return self.memory[self.saved : last + len(tail.END_BYTES)] if last >= 0 else b""

    def seal(self) -> None:
        """A thread that still holds this block finds it full, and turns to the current one."""
        self.memory.seek(0, os.SEEK_END)

    def note_gap(self) -> None:
        with contextlib.suppress(ValueError):  # it was retired just now
            self.memory[tail.GAP_FOLLOWS] = True


class Buffer:
    def __init__(
        self, folder: Path, process: RecordedProcess, on_error: Callable[[OSError], None]
    ) -> None:
        self._folder, self._process, self._on_error = folder, process, on_error
        self._numbers = itertools.count()
        self.blocks: list[Block] = []
        self.current: Block | None = None
        self.dropped = 0

    def writing_function(self) -> Callable[[bytes], int]:
        """The fast path: the current block's `write`, which raises ValueError if it is full."""
        return (self.current.memory if self.current else _NO_ROOM).write

    def add(self, data: bytes) -> None:
        """The slow path, which adds a block if the current one is full."""
        with contextlib.suppress(ValueError):
            self.writing_function()(data)
            return
        if sum(block.size for block in self.blocks) < MOST_BYTES and self.grow(data):
            return
        self.dropped += 1
        if self.current:
            self.current.note_gap()

    def grow(self, first_event: bytes = b"") -> bool:
        """Add a block, in a file or else in memory. Returns False if neither is possible."""
        number, before = next(self._numbers), self.current
        header = tail.encode_header(
            tail.BlockHeader(
                **structs.asdict(self._process),
                format=FORMAT,
                number=number,
                # Not all of them: listing threads takes a lock that the writer's thread needs.
                threads=thread_names([threading.main_thread(), threading.current_thread()]),
            )
        )
        size = min(2 * before.size, LARGEST_BLOCK) if before else SMALLEST_BLOCK
        size = max(size, len(header) + len(first_event))
        path = self._folder / f"{self._process.file_stem()}.{number}{tail.SUFFIX}"
        memory = self._attempt(lambda: _mapped(path, header, size))
        is_in_file = memory is not None
        if before and not is_in_file:
            before.note_gap()
        if memory is None:
            memory = self._attempt(lambda: mmap.mmap(-1, size))
        if memory is None:
            return False
        memory.seek(len(header))
        block = Block(number, memory, path if is_in_file else None)
        memory.write(first_event)
        self.blocks.append(block)
        self.current = block
        return True

    def _attempt(self, make: Callable[[], mmap.mmap]) -> mmap.mmap | None:
        try:
            return make()
        except OSError as error:
            if error.errno is None:  # the TimeoutError of a user's signal handler
                raise
            self._on_error(error)
            return None

    def retire(self, block: Block) -> None:
        """Remove a sealed block, once all its events are in chunks."""
        self.blocks.remove(block)
        block.memory.close()
        if block.path:
            with contextlib.suppress(OSError):
                block.path.unlink()

    def leave_to_parent(self) -> None:
        """After a fork, the child shares these blocks, and must not write to them."""
        for block in self.blocks:
            block.memory.close()


def _mapped(path: Path, header: bytes, size: int) -> mmap.mmap:
    """Map a new file. Its space is reserved, since touching a hole on a full disk is fatal."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("w+b") as file:
            can_reserve = hasattr(os, "posix_fallocate")  # which is far quicker than writing
            file.write(header if can_reserve else header.ljust(size, b"\0"))
            file.flush()
            if can_reserve:
                os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError:
        path.unlink(missing_ok=True)
        raise
