import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.serving.transports.frames import HEADER, BadFrame, FrameReader

FRAMES = st.lists(
    st.tuples(
        st.integers(0, 2),
        st.integers(1, 3).flatmap(lambda n: st.binary(min_size=4 * n, max_size=4 * n)),
    )
)


def read(data, cuts):
    reader, edges = FrameReader(3, 4, 3), [0, *sorted(cut % (len(data) + 1) for cut in cuts), None]
    parts = [data[start:end] for start, end in zip(edges, edges[1:])]  # noqa: RUF007
    return [(game, bytes(payload)) for part in parts for game, payload in reader.feed(part)]


@given(FRAMES, st.lists(st.integers(0)))
def test_frames_survive_any_split(frames, cuts):
    data = b"".join(HEADER.pack(game, len(payload)) + payload for game, payload in frames)
    assert read(data, cuts) == frames


@given(st.lists(st.sampled_from([0, 0, 0, 0, 1, 4, 12, 255])).map(bytes), st.lists(st.integers(0)))
def test_damage_never_yields_a_frame_that_fits_no_slot(data, cuts):
    with contextlib.suppress(BadFrame):
        assert all(game < 3 and len(payload) in (4, 8, 12) for game, payload in read(data, cuts))


@pytest.mark.parametrize("header", [(3, 12), (0, 0), (0, 5), (0, 1 << 30)])
def test_a_bad_header_is_refused(header):
    with pytest.raises(BadFrame):
        read(HEADER.pack(*header) + bytes(12), [])
