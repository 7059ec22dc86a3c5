"""A server whose every stamp is made up, and which records through the real recorder."""

import os
import socket
from time import perf_counter_ns

import numpy as np

from bench.host.clock import clock_host
from bench.store import tables
from bench.store.chunks import RecordedSettings, ServedClient
from bench.store.server_recording import AgentRecorder, RecordingSettings, Stamps
from tests.launching import until

SETTINGS = {
    "transport": "tcp",
    "batch": True,
    "max_batch": 8,
    "max_wait_ms": 10,
    "overlap": False,
    "states_per_request": 4,
}
MODELS = {0: "default", 1: 'the "old" one'}


class MadeUpServer:
    """Times are in milliseconds. A request takes 1 to the agent, and its reply 2 back."""

    def __init__(self, origin_ns=None, most_bytes=1 << 28, **settings):
        record = RecordingSettings(os.path.abspath("tl"), most_bytes)
        self.agent = AgentRecorder(record, RecordedSettings(**SETTINGS | settings), "cpu")
        self.origin_ns = origin_ns or perf_counter_ns() + 10**9
        self.served, self.batches, self.client_stamps, self.updates = [], [], [], []
        self.clients, self.connections, self.free = {}, {}, 0

    def ns(self, ms):
        return self.origin_ns + round(ms * 10**6)

    def join(self, slot, pid=None, ahead_ns=0):
        """Each client is a process of its own, unless it shares a `pid`."""
        number, clock = len(self.clients) + 1, "another" if ahead_ns else clock_host()
        host = socket.gethostname()
        self.clients[number] = ServedClient(number, 0, slot, host, clock, pid or number)
        self.connections[slot] = [number, 0, ahead_ns]

    def batch(
        self, sent, wait=0, forward=4, reply=1, reason="all_in", states=1, unrecorded=(), **more
    ):
        """`sent` is by slot. It closes `wait` after its first request, and takes 1 to prepare."""
        closed = max(min(sent.values()) + wait, *sent.values()) + 1
        start, end = closed + 1, closed + 1 + forward
        done = end + reply
        for slot, at in sorted(sent.items()):
            self.connections[slot][1] += 1
            connection, number, ahead_ns = self.connections[slot]
            self.served.append((connection, self.ns(at + 1), states, self.ns(done)))
            if slot not in unrecorded:
                times = self.ns(at) + ahead_ns, self.ns(done + 2) + ahead_ns
                self.client_stamps.append((connection, number, *times, tables.ALL_ALONG))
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
        row |= {"reason": tables.CLOSE_REASONS.index(reason)} | more
        row["waited"], self.free = round((closed - self.free) * 10**6), done
        self.batches.append(tuple(row.get(name, 0) for name in tables.BATCHES))

    def update(self, start, end):
        self.updates.append(("default", len(self.updates) + 1, self.ns(start), self.ns(end)))
        self.free += end - start  # the agent does not sleep meanwhile

    def hand_over(self):
        log = {
            kind: np.array(getattr(self, kind), tables.dtype_of(tables.COLUMNS[kind]))
            for kind in ("served", "batches", "client_stamps")
        }
        self.agent.add(Stamps(log, self.updates, MODELS, self.clients))
        self.served, self.batches, self.client_stamps, self.updates = [], [], [], []
        until(lambda: self.agent._backlog.qsize() < 30)  # it drops what the disk cannot take

    def close(self):
        self.hand_over()
        self.agent.close()
