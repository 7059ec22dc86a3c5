import contextlib
import io
import itertools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bench.wire.frames import (
    DROPPED,
    HEADER,
    OK,
    RECEIPT,
    RECEIPT_FRAME,
    BadFrame,
    FrameReader,
    PeerGaveUp,
    text_frame,
)

GAMES = 20


def frames_of(sizes):
    """A game has one request at a time, so each appears once."""
    payloads = sizes.flatmap(lambda n: st.binary(min_size=4 * n, max_size=4 * n))
    return st.lists(
        st.tuples(st.integers(0, GAMES - 1), payloads), unique_by=lambda frame: frame[0]
    )


def stream(frames):
    return b"".join(HEADER.pack(game, len(data) // 4, 1, 0, OK) + data for game, data in frames)


def read(data, cuts, games=3, on_receipt=lambda *stamps: None):
    rows, counts = np.zeros((games, 12), np.uint8), np.zeros(games, np.int64)
    reader = FrameReader(rows, counts, np.ones(games, np.int64), 4)
    reader.on_receipt = on_receipt
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), None]
    parts = [data[start:end] for start, end in itertools.pairwise(edges)]
    return [
        (game, rows[game, : counts[game] * 4].tobytes())
        for part in parts
        for game in reader.feed(part)
    ]


@given(frames_of(st.integers(1, 3)) | frames_of(st.just(3)), st.lists(st.integers(0)))
def test_frames_survive_any_split(frames, cuts):
    assert read(stream(frames), cuts, GAMES) == frames


def test_a_long_run_of_frames_is_read_like_single_ones():
    full = [(game, bytes([game]) * 12) for game in reversed(range(10))]
    as_long = [*full[:3], *((game, bytes(4)) for game in (*range(6), 10, 11, 12))]
    for frames in (full, as_long):
        assert len(stream(frames)) == 360 and read(stream(frames), [], GAMES) == frames
    with pytest.raises(BadFrame, match="no game 9"):
        read(stream(full), [], games=9)
    with pytest.raises(BadFrame, match="out of turn"):
        read(stream([*full, full[0]]), [], GAMES)


@given(st.lists(st.sampled_from([0] * 12 + [1, 1, 3, 255])).map(bytes), st.lists(st.integers(0)))
def test_damage_never_yields_a_frame_that_fits_no_slot(data, cuts):
    with contextlib.suppress(BadFrame):
        assert all(game < 3 and len(payload) in (4, 8, 12) for game, payload in read(data, cuts))


@pytest.mark.parametrize(
    ("game", "count", "number", "rule"),
    [
        (3, 3, 1, "no game 3"),
        (0, 0, 1, "0 states, where 1 to 3 fit"),
        (0, 4, 1, "4 states"),
        (0, 3, 2, "number 2 came where 1 was due"),
    ],
)
def test_a_bad_header_is_refused(game, count, number, rule):
    with pytest.raises(BadFrame, match=rule):
        read(HEADER.pack(game, count, number, 0, OK) + bytes(12), [])


@given(st.text(min_size=1, max_size=30), st.lists(st.integers(0)))
def test_a_failure_brings_its_text(text, cuts):
    with pytest.raises(PeerGaveUp) as raised:
        read(text_frame(DROPPED, text), cuts)
    assert str(raised.value) == text


@given(st.lists(st.integers(0)))
def test_a_receipt_comes_ahead_of_a_request_however_they_are_split(cuts):
    frames, receipts = [(0, bytes(range(12)))], []
    data = RECEIPT_FRAME.pack(0, 30, 7, 0, RECEIPT, 100, 200) + stream(frames)
    assert read(data, cuts, on_receipt=lambda *stamps: receipts.append(stamps)) == frames
    assert receipts == [(7, 100, 200, 30)]


@example(1, 3, 60, b"")
@given(st.integers(0, 2), st.sampled_from([2, 3]), st.integers(0, 60), st.binary(max_size=2))
def test_only_the_full_frame_that_is_due_is_read_in_place(number, count, length, more):
    frame = HEADER.pack(0, count, number, 0, OK) + bytes(range(4 * count))
    data, rows, due = (frame + more)[:length], np.zeros((1, 12), np.uint8), np.ones(1, np.int64)
    reader, stream = FrameReader(rows, np.zeros(1, np.int64), due, 4), io.BytesIO(data)
    other = reader.read_lone_frame(lambda buffers: sum(map(stream.readinto, buffers)))
    if (number, count, data) == (1, 3, frame):
        assert other is None and due[0] == -1 and rows[0].tolist() == list(range(12))
        assert reader.read_lone_frame(lambda buffers: 1 / 0) == b""  # its row is in use
    else:
        assert other + stream.read() == data and due[0] == 1
