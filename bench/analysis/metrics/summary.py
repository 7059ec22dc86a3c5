"""One group's numbers, in the form that report.json gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.analysis.metrics import agent_time, resources
from bench.analysis.metrics.stages import Transit, find_transit, stages
from bench.analysis.read.events import Events
from bench.analysis.statistics import percentiles, summary
from bench.store.tables import CLOSE_REASONS

Result = dict[str, Any]
AGENT_LATENCY, AGENT_THROUGHPUT = "agent latency (seconds)", "agent throughput"
OBSERVER_LATENCY, OBSERVER_THROUGHPUT = "observer latency (seconds)", "observer throughput"
METRICS = (AGENT_LATENCY, AGENT_THROUGHPUT, OBSERVER_LATENCY, OBSERVER_THROUGHPUT)
_PARTS = 4  # of the window, to see whether the rate held


def summarise(events: Events, rate: float | None = None) -> Result:
    """`rate` is what an open loop offered."""
    requests, measured = events.requests, events.measured
    batches = events.batches.take(events.inside(events.batches.closed))
    window_s = (events.window[1] - events.window[0]) / 1e9
    answered = events.inside(requests.received)
    transit = find_transit(events)
    stage_times, out_of_order = _stages(events, transit)
    agents = events.agents if events.served and window_s else []
    per_agent = [_agent(events, agent, transit, bool(rate)) for agent in agents]

    def per_s(count: float) -> float | None:
        return float(count / window_s) if measured.any() else None

    agent_s = (batches.ready - batches.first_read) / 1e9 * (1 if events.served else np.nan)
    observer_s = (requests.received - requests.due)[measured] / 1e9
    with np.errstate(divide="ignore"):
        metrics = (agent_s, batches.states / agent_s, observer_s, 1 / observer_s)
    reasons = batches.reason[batches.reason >= 0]
    parts = np.histogram(requests.received[answered], _PARTS, events.window)[0]
    return {
        **{name: percentiles(values) for name, values in zip(METRICS, metrics)},
        "requests": int(measured.sum()),
        "window_s": window_s,
        "requests_per_s": per_s(answered.sum()),
        "states_per_s": per_s(requests.states[answered].sum()),
        "quarters_per_s": [per_s(count * _PARTS) for count in parts],
        "batches": len(batches),
        "mean_batch": float(batches.states.mean()) if len(batches) else None,
        "close_reasons": (
            dict(zip(CLOSE_REASONS, np.bincount(reasons, minlength=len(CLOSE_REASONS)).tolist()))
            if events.served and len(reasons)
            else None
        ),
        "padding_share": (float(1 - batches.states.sum() / max(batches.padded.sum(), 1))),
        "think_s": summary((requests.sent - requests.think_start)[measured] / 1e9),
        "open_loop": _open_loop(events, rate, per_s(answered.sum())) if rate else None,
        "stages_s": stage_times,
        **{
            key: _mean_of([agent[key] for agent in per_agent])
            for key in ("agent_time", "no_requests_while", "filling_while")
        },
        "per_agent": per_agent or None,
        "cpu": resources.cpu_use(events),
        "resolved": _resolved(events),
        "clock": _clock(events) | out_of_order,
        "notes": sorted({note for each in events.processes for note in each.meta.get("notes", [])}),
    }


def _open_loop(events: Events, rate: float, achieved: float | None) -> dict[str, Any]:
    requests, measured = events.requests, events.measured
    latency = (requests.received - requests.due)[measured][np.argsort(requests.sent[measured])]
    quarters = [part for part in np.array_split(latency / 1e9, _PARTS) if len(part)]
    return {
        "offered_per_s": rate,
        "achieved_per_s": achieved,
        "never_sent": sum(each.meta.get("never_sent", 0) for each in events.processes),
        "quarters_p50_s": [float(np.median(part)) for part in quarters],
    }


def _stages(events: Events, transit: Transit) -> tuple[dict[str, Any], dict[str, int]]:
    bounds = np.array([each.bound_ns for each in events.processes])
    # A stage between two processes may be wrong by both their bounds.
    allowed = bounds[events.requests.observer] + max(bounds[events.agents], default=0)
    negative, beyond = np.zeros((2, len(events.requests)), bool)
    times = {}
    for name, values in stages(events, transit):
        times[name] = summary(values[events.measured] / 1e9)
        negative |= values < 0
        beyond |= values < -allowed
    counts = {"out_of_order": negative, "out_of_order_beyond_bound": beyond}
    return times, {key: int(rows[events.measured].sum()) for key, rows in counts.items()}


def _agent(events: Events, agent: int, transit: Transit, open_loop: bool) -> dict[str, Any]:
    process, batches = events.processes[agent], events.batches
    states = batches.states[(batches.agent == agent) & events.inside(batches.closed)]
    served = events.inside(events.requests.received) & (events.of_batch(batches.agent) == agent)
    done = events.requests.states[served].sum() if served.any() else states.sum()
    time = agent_time.cut_time(events, agent)
    splits: Sequence[dict[str, float] | None] = (None, None)
    if np.isfinite(transit.arrived).any():
        splits = agent_time.meanwhile(events, agent, time, transit, open_loop)
    return {
        "name": process.name,
        "device": process.meta["device"],
        "device_name": process.meta.get("device_description"),
        "states_per_s": float(done / (events.window[1] - events.window[0]) * 1e9),
        "mean_batch": float(states.mean()) if len(states) else None,
        "agent_time": agent_time.shares(events, time),
        "no_requests_while": splits[0],
        "filling_while": splits[1],
        "gpu": resources.gpu_use(events, process),
    }


def _mean_of(rows: list[dict[str, float] | None]) -> dict[str, float] | None:
    known = [row for row in rows if row]
    return {key: sum(row[key] for row in known) / len(known) for key in known[0]} if known else None


def _resolved(events: Events) -> dict[str, Any]:
    metas = [events.processes[agent].meta for agent in events.agents]

    def distinct(key: str, joint: str = " + ") -> str | None:
        return joint.join(dict.fromkeys(meta[key] for meta in metas if meta.get(key))) or None

    return {
        "transport": events.transport,
        "device": distinct("device", "+"),
        "device_name": distinct("device_description"),
        "simulated": any(meta["device"] == "sim" for meta in metas),
        "state": distinct("state"),
        "reply": distinct("reply"),
        "hosts": sorted({each.meta["host"] for each in events.processes}),
    }


def _clock(events: Events) -> dict[str, Any]:
    processes = events.processes
    offsets = {each.name: each.offset_ns for each in processes}
    return {
        "worst_bound_s": max(each.bound_ns for each in processes) / 1e9,
        "offsets_s": {name: None if ns is None else ns / 1e9 for name, ns in offsets.items()},
        "bounds_s": {e.name: None if e.offset_ns is None else e.bound_ns / 1e9 for e in processes},
        "drifts_ppm": {e.name: None if e.offset_ns is None else e.drift * 1e6 for e in processes},
    }
