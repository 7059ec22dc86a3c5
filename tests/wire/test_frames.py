import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.wire.frames import HEADER, BadFrame, FrameReader

GAMES = 20


def frames_of(sizes):
    """A game has one request at a time, so each appears once."""
    payloads = sizes.flatmap(lambda n: st.binary(min_size=4 * n, max_size=4 * n))
    return st.lists(
        st.tuples(st.integers(0, GAMES - 1), payloads), unique_by=lambda frame: frame[0]
    )


def read(data, cuts, games=3):
    rows, sizes = np.zeros((games, 12), np.uint8), [0] * games
    reader, edges = (
        FrameReader(rows, sizes, 4),
        [0, *sorted(cut % (len(data) + 1) for cut in cuts), None],
    )
    parts = [data[start:end] for start, end in itertools.pairwise(edges)]
    return [
        (game, rows[game, : sizes[game] * 4].tobytes())
        for part in parts
        for game in reader.feed(part)
    ]


@given(frames_of(st.integers(1, 3)) | frames_of(st.just(3)), st.lists(st.integers(0)))
def test_frames_survive_any_split(frames, cuts):
    data = b"".join(HEADER.pack(game, len(payload)) + payload for game, payload in frames)
    assert read(data, cuts, GAMES) == frames


def test_a_long_run_of_frames_is_read_like_single_ones():
    full = [(game, bytes([game]) * 12) for game in reversed(range(10))]
    as_long = [*full[:7], *((game, bytes(4)) for game in range(10, 15))]
    for frames in (full, as_long):
        data = b"".join(HEADER.pack(game, len(payload)) + payload for game, payload in frames)
        assert len(data) == 200 and read(data, [], GAMES) == frames
    with pytest.raises(BadFrame):
        read(b"".join(HEADER.pack(game, 12) + payload for game, payload in full), [], games=9)


@given(st.lists(st.sampled_from([0, 0, 0, 0, 1, 4, 12, 255])).map(bytes), st.lists(st.integers(0)))
def test_damage_never_yields_a_frame_that_fits_no_slot(data, cuts):
    with contextlib.suppress(BadFrame):
        assert all(game < 3 and len(payload) in (4, 8, 12) for game, payload in read(data, cuts))


@pytest.mark.parametrize("header", [(3, 12), (0, 0), (0, 5), (0, 1 << 30)])
def test_a_bad_header_is_refused(header):
    with pytest.raises(BadFrame):
        read(HEADER.pack(*header) + bytes(12), [])
