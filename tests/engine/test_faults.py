"""A model that raises: which requests fail, and what that costs the others. No process starts."""

import sys

import numpy as np
import pytest
import torch

from bench.devices.cpu import CpuDevice, ThreadedCpuDevice
from bench.devices.protocol import Model
from bench.engine.engine import Engine
from bench.engine.log import BatchLog
from bench.engine.pace import Sender
from bench.errors import RunFailed
from bench.plan.server import Objects, plan_server
from bench.wire.layout import Layout, Signature
from bench.wire.slots import Slots, SlotTable

NUMBER, MS = Layout.of(np.int64(0)), 1_000_000
BAD = -1


class Clients:
    """Each sends its next request as soon as it has a reply. A run of the model takes 1 ms.

    The model doubles its input in place, and only then raises, as a real one may.
    """

    def __init__(self, requests, overlap=False, most_rows=1000, breaks_after=None):
        self.now, self.runs, self.outcomes = 1000 * MS, [], [[] for _ in requests]
        self._requests, self._most_rows = [iter(each) for each in requests], most_rows
        self._breaks_after, self._arrived, self._playing = breaks_after, [], len(requests)
        self.table, self.waited_ns = SlotTable(Slots(len(requests), 1, 8, 8, 8)), 0
        model = Model(self._double, Signature(NUMBER, NUMBER, bytes(8)))
        spec = plan_server({"overlap": overlap}, Objects(), False).engine
        self.log, limit = BatchLog(), 4 if overlap else 64
        self.engine = Engine(spec, self, self.log, lambda: self.now)
        with torch.inference_mode():
            device = (ThreadedCpuDevice if overlap else CpuDevice)(model, 64, lambda: self.now)
            lane = self.engine.add_model(0, "net", device, self, limit, lambda slot: None)
            self.runs.clear()
            for slot in range(len(requests)):
                self.engine.join(lane, slot, Sender())
                self._send(slot)
            self.engine.serve()

    def _double(self, inputs):
        (states,) = inputs
        self.now += MS
        self.runs.append(len(states))
        states *= 2
        if self._breaks_after is not None and len(self.runs) > self._breaks_after:
            raise RuntimeError("CUDA error: an illegal memory access")
        if len(states) > self._most_rows:
            raise torch.OutOfMemoryError("out of memory")
        if (states < 0).any():
            raise ValueError("a negative state")
        return [states]

    def _send(self, slot):
        if (states := next(self._requests[slot], None)) is None:
            self._playing -= 1
            if not self._playing:
                self.engine.stop()
            return
        states = np.array(states, np.int64, ndmin=1)
        self.table.views[slot][: states.nbytes] = states.tobytes()
        self.table.sizes[slot], self.table.read_ns[slot] = len(states), self.now
        self._arrived.append(slot)

    def wait(self, timeout_ns, enough):
        self.now += 0 if self._arrived else min(timeout_ns, MS // 10)

    def take(self):
        arrived, self._arrived = self._arrived, []
        return arrived

    def reply(self, slots, replies):
        values = iter(np.frombuffer(replies, np.int64).tolist())
        for slot in slots:
            self.outcomes[slot].append([next(values) for _ in range(self.table.sizes[slot])])
            self._send(slot)
        return [self.now] * len(slots)

    def fail(self, slot, text):
        self.outcomes[slot].append(text)
        self._send(slot)
        return [self.now]

    def wake(self):
        pass

    def close(self):
        pass


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("bad_share", [0.002, 0.1, 0.9])
def test_exactly_the_requests_at_fault_fail(overlap, bad_share):
    rng = np.random.default_rng(0)
    requests = np.where(rng.random((8, 200)) < bad_share, BAD, rng.integers(1, 10**9, (8, 200)))
    played = Clients(requests, overlap)
    for sent, outcomes in zip(requests.tolist(), played.outcomes, strict=True):
        assert [None if type(each) is str else each for each in outcomes] == [
            None if state == BAD else [2 * state] for state in sent
        ]
    tables = played.log.take()
    assert (
        len(tables["served"]) == 1600 and tables["batches"]["failed"].sum() == (requests < 0).sum()
    )


def test_the_error_names_the_model_and_holds_its_traceback():
    ((text,),) = Clients([[BAD]]).outcomes
    assert text.startswith("the model 'net' raised ValueError: a negative state\nTraceback")
    assert 'raise ValueError("a negative state")' in text and "bench/engine" not in text


def test_one_bad_state_costs_a_few_runs():
    played = Clients([[BAD], *([1] for _ in range(7))])
    assert played.runs == [8, 1, 4, 4, 2, 2, 1, 1]  # the second is the example


def test_a_client_that_sends_only_bad_states_gets_a_tenth_of_the_time():
    played = Clients([[BAD] * 300, *([1] * 1000 for _ in range(7))])
    batches = played.log.take()["batches"]
    good = batches[batches["failed"] == 0]
    assert 1000 * MS < good["done"].max() - good["closed"].min() < 1000 * MS / 0.87
    assert len(played.outcomes[0]) == 300


def test_a_client_that_sends_good_states_again_is_batched_again():
    played = Clients([[BAD] * 5 + [1] * 500, *([1] * 400 for _ in range(7))])
    assert played.runs.count(8) > 300


def test_a_batch_that_runs_out_of_memory_is_run_in_parts_and_so_is_a_request():
    played = Clients([[range(1, 9)] * 3, *([[5]] * 3 for _ in range(7))], most_rows=3)
    assert played.outcomes == [[list(range(2, 18, 2))] * 3, *[[[10]] * 3] * 7]
    assert played.runs.count(15) == 1, "later batches stay small"


def test_a_request_that_fits_no_memory_fails_alone():
    class Hungry(Clients):
        def _double(self, inputs):
            if (inputs[0] == 7).any():
                raise MemoryError
            return super()._double(inputs)

    played = Hungry([[[6, 7, 8]], [7], *([1] * 3 for _ in range(20))])
    assert all("raised MemoryError" in text for (text,) in played.outcomes[:2])
    assert played.outcomes[2:] == [[[2]] * 3] * 20 and played.runs[-1] == 20


def test_a_model_that_exits_fails_only_that_request():
    class Exiting(Clients):
        def _double(self, inputs):
            return sys.exit(2) if (inputs[0] == 7).any() else super()._double(inputs)

    (failed,), answered = Exiting([[7], [1]]).outcomes
    assert "raised SystemExit" in failed and answered == [[2]]


def test_a_model_that_fails_on_its_own_example_is_fatal():
    with pytest.raises(RunFailed, match=r"(?s)'net' now fails even on its example.*illegal memory"):
        Clients([[1] * 20, [2] * 20], breaks_after=10)
