"""Binary frames: a game's number and a length, then that many bytes. No I/O."""

import struct
from collections.abc import MutableSequence

import numpy as np

from bench.wire.slots import row_views

HEADER = struct.Struct("<II")
_HEADER_BYTES = HEADER.size
_unpack = HEADER.unpack_from
_FEWEST_FOR_NUMPY = 8  # below this many frames, a loop is faster


class BadFrame(ValueError):
    """The stream cannot be read any further."""


class FrameReader:
    """Copies each frame of a stream into its game's row of `payloads`, however it was split.

    A payload is a whole number of items of `item_bytes`, and `sizes` gets that number.

    Replies to an observer with one game need not name it. They are `versioned`: they hold the
    version of the weights in its place.
    """

    def __init__(
        self,
        payloads: np.ndarray,
        sizes: "MutableSequence[int] | memoryview",
        item_bytes: int,
        versioned: bool = False,
    ) -> None:
        self._is_versioned, self.version = versioned, 0
        self._payloads, self._views, self._sizes = payloads, row_views(payloads), sizes
        self._games, self._most_bytes = payloads.shape
        self._item_bytes, self._most_items = item_bytes, self._most_bytes // item_bytes
        self._full_frame = _HEADER_BYTES + self._most_bytes
        self.most_in_flight = self._games * self._full_frame
        self._header = b""  # the start of one that a read cut short
        # Of a payload that a read cut short: its game, and the part of its row still to be filled.
        self._game, self._unfilled = 0, self._views[0][:0]
        self._is_between_frames = True

    def feed(self, data: bytes) -> list[int]:
        """Returns the games whose frames this completes."""
        if self._is_between_frames and len(data) == self._full_frame:  # by far the commonest read
            game, length = _unpack(data)
            if length == self._most_bytes and game < self._games:
                self._views[game][:] = memoryview(data)[_HEADER_BYTES:]
                self._sizes[game] = self._most_items
                return [game]
        count, rest = divmod(len(data), self._full_frame)
        if self._is_between_frames and not rest and count >= _FEWEST_FOR_NUMPY:
            games = self._read_full_frames(data, count)
            if games:
                return games
        return self._read_any(memoryview(data))

    def _read_full_frames(self, data: bytes, count: int) -> list[int]:
        """Returns none unless every frame has the greatest length."""
        headers = np.ndarray((count, 2), "<u4", data, strides=(self._full_frame, 4))
        games, lengths = headers.T.tolist()
        if lengths.count(self._most_bytes) < count or max(games) >= self._games:
            return []
        frames = np.ndarray((count, self._full_frame), np.uint8, data)
        self._payloads[headers[:, 0]] = frames[:, _HEADER_BYTES:]
        for game in games:
            self._sizes[game] = self._most_items
        return list(games)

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
                games.append(self._game)
        self._is_between_frames = not (self._header or self._unfilled)
        return games

    def _begin_payload(self) -> None:
        (game, length), self._header = _unpack(self._header), b""
        if self._is_versioned:
            self.version, game = game, 0
        if game >= self._games or length % self._item_bytes or not length:
            raise BadFrame(f"a frame of {length} bytes for game {game} fits no slot")
        if length > self._most_bytes:
            raise BadFrame(f"a frame of {length} bytes is longer than its slot")
        self._sizes[game] = length // self._item_bytes
        self._game, self._unfilled = game, self._views[game][:length]
