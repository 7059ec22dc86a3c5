"""What `server.stats()` says: figures of the last few seconds. No clock and no I/O."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from bench.store.tables import CLOSE_REASONS, Tables

_WINDOW_NS, _STEP_NS = 5_000_000_000, 100_000_000
# The upper edges of the histograms of `/metrics`. Each has one more bucket, for all above.
LATENCY_EDGES_S = (*(float(f"{m}e{e}") for e in range(-4, 1) for m in (1, 2.5, 5)), 10.0)
BATCH_EDGES = tuple(2**n for n in range(13))
# Totals are one array: these sums, then batches by close reason, then those two histograms, and
# then requests by latency in fine bins.
_BATCHES, _REQUESTS, _STATES, _FORWARD_NS, _LATENCY_NS, _FILLING_NS, _REASONS = range(7)
_BY_LATENCY = _REASONS + len(CLOSE_REASONS)
_BY_SIZE = _BY_LATENCY + len(LATENCY_EDGES_S) + 1
_LATENCIES = _BY_SIZE + len(BATCH_EDGES) + 1
_SHORTEST_NS, _BIN_RATIO, _BINS = 1000, 1.02, 1300  # from 1 us to more than a day
_FEWEST_BATCHES, _SHORTEST_WINDOW_NS, _NOTABLE_WAIT_NS = 10, 1_000_000_000, 1_000_000


class Figures(Struct, frozen=True, kw_only=True):
    """Of one agent, for one of its models or for all."""

    totals: bytes  # of the window
    since_start: bytes
    window_ns: int
    errors: int
    clients: int = 0
    waiting: int = 0
    version: int = 0

    @property
    def sums(self) -> np.ndarray:
        return np.frombuffer(self.totals, np.int64)

    @property
    def requests_inside(self) -> float:
        """How many were at the agent at a time, on average."""
        return float(self.sums[_LATENCY_NS] / self.window_ns)

    def mostly_waits(self) -> tuple[float, float] | None:
        """If most of the latency is a wait on an idle device, the means of both in seconds."""
        sums = self.sums
        is_enough = sums[_BATCHES] >= _FEWEST_BATCHES and self.window_ns >= _SHORTEST_WINDOW_NS
        least_ns = max(sums[_LATENCY_NS] / 2, _NOTABLE_WAIT_NS * sums[_REQUESTS])
        if not is_enough or sums[_FILLING_NS] <= least_ns:
            return None
        return sums[_FILLING_NS] / sums[_REQUESTS] / 1e9, sums[_LATENCY_NS] / sums[_REQUESTS] / 1e9


class Recent:
    def __init__(self, model: int | None = None) -> None:
        """It counts the batches of the model with that number, or of all."""
        self._model, self._errors = model, 0
        self._totals = np.zeros(_LATENCIES + _BINS, np.int64)
        self._earlier: deque[tuple[int, np.ndarray]] = deque()  # the totals at some moments

    def add(self, log: Tables, now_ns: int) -> None:
        """Takes what was answered since the last call."""
        batches, earlier = log["batches"], self._earlier
        is_own = batches["model"] == (batches["model"] if self._model is None else self._model)
        self._errors += int(batches["failed"][is_own].sum())
        is_own &= batches["failed"] == 0
        if is_own.any():
            served = log["served"][np.repeat(is_own, batches["requests"])]
            if not earlier:  # the time before the first request does not count
                earlier.append((int(served["read"].min()), self._totals))
            self._totals = self._totals + _totals_of(batches[is_own], served)
        if earlier and now_ns - earlier[-1][0] >= _STEP_NS:
            earlier.append((now_ns, self._totals))
        while len(earlier) > 1 and earlier[1][0] <= now_ns - _WINDOW_NS:
            earlier.popleft()

    def figures(self, now_ns: int, **now: int) -> Figures:
        since_ns, totals = self._earlier[0] if self._earlier else (now_ns, self._totals)
        recent, window_ns = (self._totals - totals).tobytes(), max(now_ns - since_ns, 1)
        return Figures(
            totals=recent,
            since_start=self._totals[:_LATENCIES].tobytes(),
            window_ns=window_ns,
            errors=self._errors,
            **now,
        )


def _totals_of(batches: np.ndarray, served: np.ndarray) -> np.ndarray:
    latencies = served["replied"] - served["read"]
    closed, waited = (
        np.repeat(batches[name], batches["requests"]) for name in ("closed", "waited")
    )
    sums = [
        len(batches),
        len(served),
        batches["states"].sum(),
        (batches["forward_end"] - batches["forward_start"]).sum(),
        latencies.sum(),
        np.minimum(closed - served["read"], waited).clip(0).sum(),
    ]
    bins = np.log(latencies.clip(_SHORTEST_NS) / _SHORTEST_NS) / math.log(_BIN_RATIO)
    by_latency = np.bincount(bins.astype(int).clip(max=_BINS - 1), minlength=_BINS)
    by_reason = np.bincount(batches["reason"], minlength=len(CLOSE_REASONS))
    histograms = _counts(latencies / 1e9, LATENCY_EDGES_S), _counts(batches["states"], BATCH_EDGES)
    return np.concatenate([sums, by_reason, *histograms, by_latency])


def _counts(values: np.ndarray, edges: Sequence[float]) -> np.ndarray:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


class Totals(Struct, frozen=True, kw_only=True):
    """What one model has done since it was added, on all agents."""

    requests: int
    states: int
    errors: int
    latency_s: float
    device_s: float
    by_latency: list[int]  # requests, in the buckets of LATENCY_EDGES_S
    by_size: list[int]  # batches, in those of BATCH_EDGES
    version: int


def as_totals(agents: Sequence[Figures]) -> Totals:
    sums = np.sum([np.frombuffer(each.since_start, np.int64) for each in agents], axis=0).tolist()
    return Totals(
        requests=sums[_REQUESTS],
        states=sums[_STATES],
        errors=sum(each.errors for each in agents),
        latency_s=sums[_LATENCY_NS] / 1e9,
        device_s=sums[_FORWARD_NS] / 1e9,
        by_latency=sums[_BY_LATENCY:_BY_SIZE],
        by_size=sums[_BY_SIZE:],
        version=min(each.version for each in agents),
    )


def as_stats(agents: Sequence[Figures]) -> dict[str, Any]:
    sums = np.sum([each.sums for each in agents], axis=0)
    reasons = dict(zip(CLOSE_REASONS, sums[_REASONS:_BY_LATENCY].tolist()))
    reasons["all_in"] += reasons.pop("client_left")
    # A batch that began before the window counts whole.
    shares = [min(each.sums[_FORWARD_NS] / each.window_ns, 1) for each in agents]
    return {
        "states_per_s": float(sum(each.sums[_STATES] * 1e9 / each.window_ns for each in agents)),
        "mean_batch": float(sums[_STATES] / max(sums[_BATCHES], 1)),
        "device_share": float(np.mean(shares)),
        "p50_s": _quantile_s(sums[_LATENCIES:], 0.5),
        "p95_s": _quantile_s(sums[_LATENCIES:], 0.95),
        "close_reasons": reasons,
        "errors": sum(each.errors for each in agents),
        "waiting": sum(each.waiting for each in agents),
        "clients": sum(each.clients for each in agents),
        "version": min(each.version for each in agents),
    }


def _quantile_s(counts: np.ndarray, share: float) -> float | None:
    if not counts.any():
        return None
    middle = int(np.searchsorted(counts.cumsum(), share * counts.sum())) + 0.5
    return float(_SHORTEST_NS * _BIN_RATIO**middle / 1e9)
