from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bench.analysis.read.key_matching import Keyed, Matcher
from bench.store.clock_fit import ClockFit


def match(outer, inner, bound_ns=0, is_corrected=True):
    """`outer` rows are a key, a start and an end in one process; `inner` are of another."""
    own = ClockFit(offsets_ns=(7,)) if bound_ns or not is_corrected else ClockFit()
    processes = [
        SimpleNamespace(placement=ClockFit(), fit=ClockFit(), bound_ns=0, dropped=0),
        SimpleNamespace(
            placement=own, fit=own if is_corrected else None, bound_ns=bound_ns, dropped=0
        ),
    ]
    rows = [np.array(outer).reshape(-1, 3), np.array(inner).reshape(-1, 2)[:, [0, 1, 1]]]
    keyed = [Keyed(*own.T, np.full(len(own), process)) for process, own in enumerate(rows)]
    return Matcher(processes).match(*keyed).tolist()


SENDS = [(0, start, start + 10) for start in (0, 10, 20)]


def test_a_clock_s_bound_neither_shifts_nor_loses_a_pair():
    assert match(SENDS, [(0, 11), (0, 21)], bound_ns=5) == [-1, 0, 1]
    assert match(SENDS, [(0, -1), (0, 9), (0, 19)], bound_ns=5) == [0, 1, 2]
    assert match(SENDS, [(0, -1), (0, 9), (0, 19)]) == [1, 2, -1]


def test_an_uncorrected_clock_leaves_only_the_counts_to_go_by():
    assert match(SENDS, [(0, -90), (0, -80), (0, -70)], is_corrected=False) == [0, 1, 2]
    assert match(SENDS, [(0, -90), (0, -80)], is_corrected=False) == [-1, -1, -1]


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 9))),
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40))),
)
def test_a_pair_is_always_possible_and_no_row_is_used_twice(sends, receipts):
    outer = [(key, start, start + length) for key, start, length in sends]
    pairs = [(own, row) for own, row in zip(outer, match(outer, receipts)) if row >= 0]
    assert len({row for _, row in pairs}) == len(pairs)
    for (key, start, end), row in pairs:
        assert receipts[row][0] == key and start <= receipts[row][1] <= end
