"""What limits a point whose observers each run the model themselves."""

from bench.analysis.findings.evidence import WORTH, Remedy, RunEvidence
from bench.analysis.findings.forecast import USABLE_SHARE, Gain
from bench.analysis.result import Finding
from bench.analysis.units import duration, percent

_MORE_GAMES = 8


def limit_without_server(evidence: RunEvidence) -> Finding:
    metrics = evidence.metrics
    assert metrics.mean_batch and metrics.requests_per_s and metrics.states_per_s
    assert metrics.stages_s.forward and metrics.think_s
    requests_per_batch = metrics.mean_batch * metrics.requests_per_s / metrics.states_per_s
    model_s, think_s = metrics.stages_s.forward.mean / requests_per_batch, metrics.think_s.mean
    thinking = f"{duration(think_s)} of" if think_s else "no"
    both = f"a request costs {duration(model_s)} in the model and {thinking} thinking"
    code, text = "device_bound", f"The model limits the rate: {both}."
    if think_s > model_s:
        code = "observer_bound"
        text = (
            f"Thinking limits the rate: {both}, so no server could gain more than "
            f"{percent(model_s / think_s)}."
        )
    if evidence.is_tuned:
        return Finding(code, text)
    remedies = [_more_games(evidence, model_s, think_s), _more_observers(evidence)]
    valid = [
        remedy
        for remedy in remedies
        if remedy and remedy.gain.rate >= WORTH and evidence.accepts(remedy.changes)
    ]
    against = "" if think_s > model_s else " `advise` measures what a server would do."
    if not valid:
        return Finding(code, f"{text} No setting would gain much without a server.{against}")
    best = max(valid, key=lambda remedy: remedy.gain.rate)
    return Finding(code, f"{text} {best.sentence()}{against}", best.changes)


def _more_games(evidence: RunEvidence, model_s: float, think_s: float) -> Remedy | None:
    """More games in flight, which each observer runs as a batch of its own."""
    point, batch = evidence.point, round(evidence.metrics.mean_batch or 1)
    if point.rate or not evidence.workloads:
        return None
    curve = evidence.workloads[0].curve
    cheaper = curve.cost_us(batch * _MORE_GAMES) / _MORE_GAMES / curve.cost_us(batch)
    gain = (model_s + think_s) / (model_s * cheaper + think_s)
    return Remedy({"in_flight": point.in_flight * _MORE_GAMES}, Gain(gain, 0))


def _more_observers(evidence: RunEvidence) -> Remedy | None:
    cpu = evidence.metrics.cpu
    if not (cpu and cpu.used) or evidence.point.rate or evidence.metrics.resolved.on_cuda:
        return None
    gain = min((USABLE_SHARE * cpu.cores - (cpu.others or 0)) / cpu.used, 2)
    return Remedy(evidence.more_observers(), Gain(gain, 0))
