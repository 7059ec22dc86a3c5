"""Count the failures of a target, apart from its rate and latency."""

from collections import Counter

from msgspec import structs

from bench.analysis.read.events import Events, TargetLog
from bench.analysis.result import Metrics, TargetMetrics
from bench.analysis.statistics import summary
from bench.store.tables import FAILURE_KINDS

MOST_FAILED, MOST_TIME_LOST = 0.01, 0.2  # of a valid point's requests, and of their time in flight


def with_target(metrics: Metrics, events: Events, log: TargetLog) -> Metrics:
    failed, (start, end) = log.failed, events.window
    # A request of the warm-up that hangs into the window keeps its game from the load.
    is_counted = (failed.episode >= 0) | ((failed.sent < start) & (failed.received > start))
    kinds = log.failure_kinds[is_counted].tolist()
    lost_ns, used_ns = (
        float((each.received.clip(start, end) - each.sent.clip(start, end)).sum())
        for each in (failed, events.requests)
    )
    time_share = lost_ns / max(lost_ns + used_ns, 1)
    share, header = len(kinds) / (len(kinds) + metrics.requests), log.header
    latency_ns = (events.requests.received - events.requests.due)[events.measured]
    encoding = "binary" if header.is_binary else "json"
    target = TargetMetrics(
        protocol=log.protocol,
        encoding="msgpack" if log.protocol == "openpi" else encoding,
        checked=header.checked,
        failures=dict(Counter(FAILURE_KINDS[kind] for kind in kinds).most_common()),
        failed_share=share,
        failed_time_share=time_share,
        first_error=log.first_failure or None,
        has_stopped=log.has_stopped,
        is_on_loopback=header.is_on_loopback,
        mean_latency_s=float(latency_ns.mean() / 1e9),
    )
    return structs.replace(
        metrics,
        batches=None,
        resolved=structs.replace(metrics.resolved, state=header.state, reply=header.reply),
        errors=len(kinds),
        invalid=share > MOST_FAILED or time_share > MOST_TIME_LOST or log.has_stopped,
        server_s=summary(log.server_ns / 1e9),
        target=target,
    )


def with_failures_of_all(combined: Metrics, repeats: list[Metrics]) -> Metrics:
    """Failures in one repeat must show, whichever repeat is the median."""
    targets = [each.target for each in repeats if each.target]
    if not combined.target:
        return combined
    target = structs.replace(
        combined.target,
        failures=dict(sum((Counter(each.failures) for each in targets), Counter()).most_common()),
        failed_share=max(each.failed_share for each in targets),
        failed_time_share=max(each.failed_time_share for each in targets),
        first_error=next(filter(None, (each.first_error for each in targets)), None),
        has_stopped=any(each.has_stopped for each in targets),
    )
    errors, invalid = sum(each.errors for each in repeats), any(each.invalid for each in repeats)
    return structs.replace(combined, errors=errors, invalid=invalid, target=target)
