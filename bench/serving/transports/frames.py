"""Fixed binary frames: a game's number and a length, then that many bytes. No I/O."""

import struct

from bench.serving.layout import Buffer

HEADER = struct.Struct("<II")
_HEADER_BYTES = HEADER.size
_unpack = HEADER.unpack_from


class BadFrame(ValueError):
    """The stream cannot be read any further."""


class FrameReader:
    """Cuts a stream into (game, payload), however it was split into reads.

    A payload is from 1 to `most_rows` whole rows. With `slots`, a frame is only its header, and
    the payload lies in the game's slot.
    """

    def __init__(
        self, games: int, row_bytes: int, most_rows: int, slots: list[memoryview] | None = None
    ) -> None:
        self._games, self._row_bytes, self._most_bytes = games, row_bytes, row_bytes * most_rows
        self._slots = slots
        self._parts: list[Buffer] = []
        self._lacking = 0
        self._full_frame = _HEADER_BYTES + (0 if slots else self._most_bytes)
        self.most_in_flight = games * self._full_frame

    def feed(self, data: bytes) -> list[tuple[int, Buffer]]:
        if len(data) == self._full_frame and not self._parts:  # by far the commonest read
            game, length = _unpack(data)
            if length == self._most_bytes and game < self._games:
                return [
                    (game, self._slots[game] if self._slots else memoryview(data)[_HEADER_BYTES:])
                ]
        if self._parts:
            self._parts.append(data)
            self._lacking -= len(data)
            if self._lacking > 0:
                return []
            data, self._parts = b"".join(self._parts), []
        frames: list[tuple[int, Buffer]] = []
        at, size = 0, len(data)
        while at < size:
            end = body = at + _HEADER_BYTES
            if body <= size:
                game, length = _unpack(data, at)
                if game >= self._games or length % self._row_bytes or not length:
                    raise BadFrame(f"a frame of {length} bytes for game {game} fits no slot")
                if length > self._most_bytes:
                    raise BadFrame(f"a frame of {length} bytes is longer than its slot")
                if self._slots:
                    frames.append((game, self._slots[game][:length]))
                else:
                    end += length
                    if end <= size:
                        frames.append((game, memoryview(data)[body:end]))
            if end > size:
                self._parts, self._lacking = [data[at:]], end - size
            at = end
        return frames
