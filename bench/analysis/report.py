"""A finished analysis: the content of report.json, and what the pictures need besides."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bench.analysis.read.events import Events

_QUANTILES = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999, 1])


@dataclass(frozen=True)
class View:
    """A small part of one events."""

    title: str
    excerpt: Events
    window: tuple[float, float]
    latency_s: tuple[np.ndarray, np.ndarray]  # values, and the share of requests up to each
    batch_sizes: tuple[np.ndarray, np.ndarray]  # sizes, and how often each ran

    @staticmethod
    def of(title: str, events: Events, requests: int) -> "View":
        latency = (events.requests.received - events.requests.due)[events.measured] / 1e9
        shares = _QUANTILES if len(latency) else np.zeros(0)
        sizes = events.batches.states[events.inside(events.batches.closed)]
        return View(
            *(title, events.excerpt(requests), events.window),
            (np.quantile(latency, shares) if len(latency) else shares, shares),
            np.unique(sizes, return_counts=True),
        )


@dataclass(frozen=True)
class Report:
    content: dict[str, Any]
    views: list[View] = field(default_factory=list)  # one for each result
    profiles: list[View] = field(default_factory=list)

    @property
    def results(self) -> list[dict[str, Any]]:
        return list(self.content["benchmark_results"])


def simulated_devices(results: list[dict[str, Any]]) -> list[str]:
    agents = [agent for result in results for agent in result["per_agent"] or []]
    return list(dict.fromkeys(a["device_name"] for a in agents if a["device"] == "sim"))


def distinct_findings(results: list[dict[str, Any]]) -> list[tuple[dict[str, str], list[int]]]:
    """Each code once, most important first, in its first point's words, with its points."""
    found: dict[str, tuple[int, dict[str, str], list[int]]] = {}
    for result in results:
        for place, finding in enumerate(result["findings"]):
            found.setdefault(finding["code"], (place, finding, []))[2].append(result["point"])
    ranked = sorted(found.values(), key=lambda entry: entry[0])
    return [(finding, points) for _, finding, points in ranked]
