"""The small part of one group's events that the trace and the pictures show."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.metrics.stalls import StallsOf, find_stalls
from bench.analysis.read.events import Events

_QUANTILES = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999, 1])


@dataclass(frozen=True)
class View:
    """What the trace and the charts show of one measurement."""

    title: str
    excerpt: Events
    window: tuple[float, float]
    latency_s: tuple[np.ndarray, np.ndarray]  # values, and the share of requests up to each
    batch_sizes: tuple[np.ndarray, np.ndarray]  # sizes, and how often each ran
    stalls: list[StallsOf]

    @staticmethod
    def of(title: str, events: Events, requests: int, start: float = 0) -> "View":
        latency = (events.requests.received - events.requests.due)[events.measured] / 1e9
        shares = _QUANTILES if len(latency) else np.zeros(0)
        sizes = events.batches.states[events.inside(events.batches.closed)]
        return View(
            title=title,
            excerpt=events.excerpt(requests, start),
            window=events.window,
            latency_s=(np.quantile(latency, shares) if len(latency) else shares, shares),
            batch_sizes=np.unique(sizes, return_counts=True),
            stalls=find_stalls(events),
        )
