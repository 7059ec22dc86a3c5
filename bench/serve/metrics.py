"""`/metrics`, for Prometheus. The figures are the engine's, so they count every kind of client."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from bench.engine.stats import BATCH_EDGES, LATENCY_EDGES_S, Totals


def render_metrics(
    model: str, totals: Totals, web_errors: Mapping[str, int], under_way: int
) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Figures(model, totals, web_errors))
    text = "Requests over HTTP or WebSocket that await the engine"
    Gauge("actorbench_web_requests_under_way", text, ["model"], registry=registry).labels(
        model
    ).set(under_way)
    return generate_latest(registry)


class _Figures(Collector):
    def __init__(self, model: str, totals: Totals, web_errors: Mapping[str, int]) -> None:
        self._model, self._totals, self._web_errors = model, totals, web_errors

    def collect(self) -> Iterator[Metric]:
        totals, own = self._totals, [self._model]
        for kind, name, text, value in (
            (CounterMetricFamily, "requests", "Requests that were answered", totals.requests),
            (CounterMetricFamily, "states", "States in those", totals.states),
            (CounterMetricFamily, "device_seconds", "Time in the model", totals.device_s),
            (GaugeMetricFamily, "weights_version", "Updates of the weights", totals.version),
        ):
            family = kind(f"actorbench_{name}", text, labels=["model"])
            family.add_metric(own, value)
            yield family
        errors = CounterMetricFamily(
            "actorbench_errors", "Failed requests", labels=["model", "kind"]
        )
        for cause, count in {"model": totals.errors, **self._web_errors}.items():
            errors.add_metric([*own, cause], count)
        yield errors
        text = "From a request's arrival at the engine to its reply"
        yield self._histogram(
            "latency_seconds", text, LATENCY_EDGES_S, totals.by_latency, totals.latency_s
        )
        yield self._histogram(
            "batch_size", "States in a batch", BATCH_EDGES, totals.by_size, totals.states
        )

    def _histogram(
        self, name: str, text: str, edges: Sequence[float], counts: list[int], total: float
    ) -> Metric:
        family = HistogramMetricFamily(f"actorbench_{name}", text, labels=["model"])
        bounds = [*map(floatToGoString, edges), "+Inf"]
        family.add_metric([self._model], list(zip(bounds, itertools.accumulate(counts))), total)
        return family
