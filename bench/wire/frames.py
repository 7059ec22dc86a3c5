"""The header of every request and reply, and the frames that carry them over TCP. No I/O.

docs/formats.md has the rules.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.wire.handshake import LONGEST_TEXT, shortened
from bench.wire.slots import row_views

HEADER = struct.Struct("<IIQII")
HEADER_DTYPE = np.dtype(
    [("game", "<u4"), ("count", "<u4"), ("number", "<u8"), ("version", "<u4"), ("status", "<u4")]
)
ECHOED_BYTES = 16  # a reply repeats its request's game, count and number
# A frame with one of the middle three holds `count` bytes of text.
OK, DROPPED, MODEL_RAISED, MODEL_REMOVED, RECEIPT = range(5)
# For a recording: a header whose `count` is how long the reply was awaited, and then when its
# request was sent and the reply received.
RECEIPT_FRAME = struct.Struct(HEADER.format + "qq")
LONGEST_READ = 1 << 20
# A client's requests wait for `flush` up to this many bytes. Past that, sending them together saves
# little beside the copying.
LONGEST_HOLD = 1 << 16
FEWEST_FOR_NUMPY = 8  # below this many frames, a loop is faster
_STAMPS = struct.Struct("<qq")
_HEADER_BYTES, _pack, _unpack = HEADER.size, HEADER.pack, HEADER.unpack_from


class BadFrame(ValueError):
    """The peer broke the rules, so its stream cannot be read any further."""


class PeerGaveUp(BadFrame):
    """The peer sent a frame that is no request or reply, with this text."""


def text_frame(status: int, text: str, number: int = 0) -> bytes:
    data = shortened(text)
    return HEADER.pack(0, len(data), number, 0, status) + data


def broken_rule(number: int, count: int, due: int, most: int) -> str | None:
    """What is wrong with a header, for a slot that awaits the number `due` if that is positive."""
    if due <= 0:
        return f"number {number} came out of turn, since a slot has one request at a time"
    if number != due:
        return f"number {number} came where {due} was due"
    return None if 0 < count <= most else f"it has {count} states, where 1 to {most} fit"


class FrameReader:
    """Copies each frame of a stream into its game's row of `payloads`, however it was split.

    `counts` gets the number of items in each. A frame must carry the number in its game's `due`,
    which is then negated, so that no other can follow until the reader's owner sets the next.
    """

    def __init__(
        self, payloads: np.ndarray, counts: np.ndarray, due: np.ndarray, item_bytes: int
    ) -> None:
        self.on_receipt: Callable[[int, int, int, int], None] = lambda *receipt: None
        self._payloads, self._views = payloads, row_views(payloads)
        self._count_array, self._counts = counts, counts.data
        self._due_array, self._due = due, due.data
        self._games, most_bytes = payloads.shape
        self._item_bytes, self._most_items = item_bytes, most_bytes // item_bytes
        self._full_frame = _HEADER_BYTES + most_bytes
        self.most_in_flight = self._games * self._full_frame
        self._header = b""  # the start of one that a read cut short
        # Of a payload that a read cut short: its game, and the part of its row still to be filled.
        self._game, self._unfilled = 0, self._views[0][:0]
        self._other: tuple[int, int, int, bytearray] | None = None  # see `_end_other`
        self._is_between_frames, self._lone_header = True, bytearray(_HEADER_BYTES)
        # The last byte shows whether more than one frame came.
        self._lone_buffers: list[Any] = [self._lone_header, self._views[0], bytearray(1)]

    def read_lone_frame(self, read_into: Callable[[list[Any]], int]) -> bytes | None:
        """With one game, have a full frame's payload read straight into its row, and return None.

        If anything else comes, returns those bytes, for `feed`.
        """
        if not (self._is_between_frames and self._due[0] > 0):  # then the row is in use
            return b""
        size, number, count = read_into(self._lone_buffers), self._due[0], self._most_items
        if size == self._full_frame and self._lone_header == _pack(0, count, number, 0, OK):
            self._counts[0], self._due[0] = count, -number
            return None
        return b"".join(self._lone_buffers)[:size]

    def feed(self, data: bytes | memoryview) -> list[int]:
        """Returns the games whose frames this completes."""
        if self._is_between_frames and len(data) == self._full_frame:  # by far the commonest read
            game, count, number, _, status = _unpack(data)
            is_full = count == self._most_items and game < self._games and not status
            if is_full and number == self._due[game]:
                self._views[game][:] = memoryview(data)[_HEADER_BYTES:]
                self._counts[game], self._due[game] = count, -number
                return [game]
        if self._is_between_frames and len(data) == RECEIPT_FRAME.size + self._full_frame:
            _, waited_us, number, _, status, sent_ns, received_ns = RECEIPT_FRAME.unpack_from(data)
            if status == RECEIPT:  # a client sends it along with its next request
                self.on_receipt(number, sent_ns, received_ns, waited_us)
                return self.feed(memoryview(data)[RECEIPT_FRAME.size :])
        frames, rest = divmod(len(data), self._full_frame)
        if self._is_between_frames and not rest and frames >= FEWEST_FOR_NUMPY:
            games = self._read_full_frames(data, frames)
            if games:
                return games
        return self._read_any(memoryview(data))

    def _read_full_frames(self, data: bytes | memoryview, frames: int) -> list[int]:
        """Returns none unless every frame is valid and has the greatest length."""
        headers = np.ndarray(frames, HEADER_DTYPE, data, strides=self._full_frame)
        indexes = headers["game"].astype(np.intp)
        games: list[int] = indexes.tolist()
        if max(games) >= self._games or len(set(games)) < frames:
            return []
        due = self._due_array[indexes]
        if (
            headers["count"].tolist().count(self._most_items) < frames
            or headers["number"].tolist() != due.tolist()
            or any(headers["status"].tolist())
        ):
            return []
        rows = np.ndarray((frames, self._full_frame), np.uint8, data)
        self._payloads[indexes] = rows[:, _HEADER_BYTES:]
        self._count_array[indexes], self._due_array[indexes] = self._most_items, -due
        return games

    def _read_any(self, data: memoryview) -> list[int]:
        games = []
        while data:
            if not self._unfilled:
                lacking = _HEADER_BYTES - len(self._header)
                self._header, data = self._header + data[:lacking], data[lacking:]
                if len(self._header) < _HEADER_BYTES:
                    break
                self._begin_payload()
            size = min(len(data), len(self._unfilled))
            self._unfilled[:size] = data[:size]
            self._unfilled, data = self._unfilled[size:], data[size:]
            if not self._unfilled:
                if self._other:
                    self._end_other(*self._other)
                else:
                    games.append(self._game)
        self._is_between_frames = not (self._header or self._unfilled)
        return games

    def _begin_payload(self) -> None:
        (game, count, number, _, status), self._header = _unpack(self._header), b""
        if status:
            size = _STAMPS.size if status == RECEIPT else min(count, LONGEST_TEXT)
            self._other = status, number, count, bytearray(size)
            self._unfilled = memoryview(self._other[3])
            return
        if game >= self._games:
            raise BadFrame(f"there is no game {game}")
        if rule := broken_rule(number, count, self._due[game], self._most_items):
            raise BadFrame(rule)
        self._counts[game], self._due[game] = count, -number
        self._game, self._unfilled = game, self._views[game][: count * self._item_bytes]

    def _end_other(self, status: int, number: int, count: int, payload: bytearray) -> None:
        if status != RECEIPT:
            raise PeerGaveUp(payload.decode(errors="replace"))
        self._other = None
        sent, received = _STAMPS.unpack(payload)
        self.on_receipt(number, sent, received, count)
