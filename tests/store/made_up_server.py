"""A server whose every stamp is made up, and which records through the real recorders."""

import json
import os
import secrets
from time import perf_counter_ns

import numpy as np

from bench.store import tables
from bench.store.server_recording import AgentRecorder, RecordingSettings, RequestRecorder, Stamps

SETTINGS = {
    "transport": "tcp",
    "batch": True,
    "max_batch": 8,
    "max_wait_ms": 10,
    "overlap": False,
    "states_per_request": 4,
}


class MadeUpServer:
    """Times are in milliseconds. A request takes 1 to the agent, and its reply 2 back."""

    def __init__(self, clock_port=None, origin_ns=None, **settings):
        text = json.dumps(SETTINGS | settings)
        self.record = RecordingSettings(
            os.path.abspath("tl"), secrets.token_hex(8), text, clock_port
        )
        self.agent, self.clients = AgentRecorder(self.record), []
        self.origin_ns = origin_ns or perf_counter_ns() + 10**9
        self.served, self.batches, self.updates, self.joins = [], [], [], []
        self.connections, self.count, self.free = {}, 0, 0

    def ns(self, ms):
        return self.origin_ns + round(ms * 10**6)

    def process(self, clock_address=None):
        self.clients.append(RequestRecorder(self.record, clock_address))
        return self.clients[-1]

    def join(self, slot, at, process=None, ahead_ns=0):
        """Without a process, nothing records the client's side."""
        self.count += 1
        self.joins.append((slot, self.count, self.ns(at)))
        self.connections[slot] = self.count, process, ahead_ns

    def batch(self, sent, wait=0, forward=4, reply=1, reason="all_in", states=1, unrecorded=()):
        """`sent` is by slot. It closes `wait` after its first request, and takes 1 to prepare."""
        closed = max(min(sent.values()) + wait, *sent.values()) + 1
        start, end = closed + 1, closed + 1 + forward
        done = end + reply
        for slot, at in sorted(sent.items()):
            self.served.append((slot, self.ns(at + 1), states, self.ns(done)))
            connection, process, ahead_ns = self.connections[slot]
            if process and slot not in unrecorded:
                times = self.ns(at) + ahead_ns, self.ns(done + 2) + ahead_ns
                process.add(slot, connection, *times, states)
        stamps = {
            "closed": closed,
            "forward_start": start,
            "forward_end": end,
            "ready": end,
            "done": done,
        }
        stamps |= {"gathered": start, "submitted": end, "awaited": end}
        row = {name: self.ns(at) for name, at in stamps.items()}
        row |= {"requests": len(sent), "states": states * len(sent)}
        row |= {"reason": tables.CLOSE_REASONS.index(reason)}
        row["waited"], self.free = round((closed - self.free) * 10**6), done
        self.batches.append(tuple(row.get(name, 0) for name in tables.BATCHES))

    def update(self, start, end):
        self.updates.append((len(self.updates) + 1, self.ns(start), self.ns(end)))
        self.free += end - start  # the agent does not sleep meanwhile

    def hand_over(self):
        log = {
            kind: np.array(rows, tables.dtype_of(tables.COLUMNS[kind]))
            for kind, rows in (("served", self.served), ("batches", self.batches))
        }
        self.agent.add(Stamps("cpu", log, self.updates, self.joins))
        self.served, self.batches, self.updates, self.joins = [], [], [], []

    def close(self):
        self.hand_over()
        for process in self.clients:
            process.flush()
        self.agent.close()
