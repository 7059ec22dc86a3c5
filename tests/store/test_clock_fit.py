import socket
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.host.probes import ClockServer, probe
from bench.store import tables
from bench.store.clock_fit import fit_clock

S = 10**9
DELAYS = st.lists(st.tuples(st.integers(0, 10**7), st.integers(0, 10**7)), min_size=1, max_size=5)


def probes_of(local, rounds):
    log = tables.Log(tables.PROBES)
    for number, (at, delays) in enumerate(rounds):
        for there, back in delays:
            log.add(number, local(at - there), at, local(at + back))
    return log.table()


@given(st.integers(-(10**17), 10**17), st.floats(-2e-4, 2e-4), DELAYS, DELAYS, st.floats(-1, 2))
def test_any_offset_and_drift_come_back_within_the_bound(offset, drift, before, after, when):
    def local(reference):
        return reference + offset + round(reference * drift)

    fit = fit_clock(probes_of(local, [(S, before), (61 * S, after)]), same_host=False)
    truth = S + round(when * 60 * S)
    stamp = local(truth)
    error = abs(fit.correct(np.array([stamp]), 0)[0] - truth)
    assert error <= fit.bound_over(stamp, stamp) * 1.001 + 2


def test_only_a_process_of_the_same_host_shares_the_clock():
    rounds = [(S, [(9000, 3000)]), (2 * S, [(4000, 4000)])]
    assert fit_clock(probes_of(int, rounds), True).offsets_ns == (0,)
    assert fit_clock(probes_of(int, rounds), False).bound_ns >= 6000
    assert not fit_clock(probes_of(lambda time: time + S, rounds), True).shared


@pytest.fixture(scope="module")
def server():
    server = ClockServer("127.0.0.1")
    yield server
    server.close()


@given(junk=st.binary(max_size=300))
def test_the_server_answers_junk_with_the_time_and_goes_on(server, junk):
    with socket.create_connection(server.address) as outsider:
        outsider.send(junk)
        rows = probe(server.address, time.perf_counter_ns, 5)
    assert all(sent <= reference <= received for sent, reference, received in rows)
