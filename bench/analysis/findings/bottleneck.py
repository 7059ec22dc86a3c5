"""The finding that says what limits a point's rate, with a server or without, and what to try."""

from statistics import fmean, median

from bench.analysis.findings.evidence import (
    LOAD_WORTH,
    Evidence,
    Remedy,
    RunEvidence,
    cores_are_full,
)
from bench.analysis.findings.forecast import USABLE_SHARE, Gain
from bench.analysis.findings.load import headroom
from bench.analysis.findings.waste import smaller_states
from bench.analysis.metrics.learner import ALWAYS_BUSY
from bench.analysis.result import Changes, Finding
from bench.analysis.units import duration, number, percent
from bench.plan.changes import as_flags
from bench.plan.values import to_text

_NOTABLE = 0.12  # of the agent's time; a smaller share is never named as a cause
_MOST = 0.5  # of the agent's time, or of the cores
_SLOWER = 3  # times the others' thinking
_LITTLE = 0.2  # latency, as a share of the thinking
_SEND_SEVERAL = (
    "Sending several states in each request (--states_per_request) would spread that cost."
)
_MORE_GAMES = 8


def find_bottleneck(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if isinstance(evidence, RunEvidence) and not evidence.point.served:
        return _limit_without_server(evidence)
    time = metrics.agent_time
    if not (time and metrics.stages_s.to_observer):
        return None
    splits = [split for split in (metrics.no_requests_while, metrics.filling_while) if split]
    thinking = sum(split.thinking for split in splits)
    transit = sum(split.request_in_transit + split.reply_in_transit for split in splits)
    if isinstance(evidence, RunEvidence):
        crowded = _cpu_bound(evidence) if time.forward < _MOST else None
        waiting = _caused_by_waiting(evidence, thinking + transit if crowded else thinking)
        if cause := (crowded or waiting) if cores_are_full(metrics) else (waiting or crowded):
            return cause
    shares = {
        _device_bound: time.forward,
        _transport_bound: transit,
        _observer_bound: thinking,
        _agent_bound: (time.host or 0) - (metrics.learner.update_share if metrics.learner else 0),
    }
    largest = max(shares, key=lambda explain: shares[explain])
    if isinstance(evidence, RunEvidence) and (
        cause := _waits_for_blocked(evidence, shares[largest])
    ):
        return cause
    if largest is not _observer_bound and (cause := _rounds_are_mostly_thinking(evidence)):
        return cause
    if largest is _observer_bound and not metrics.think_s:
        return None  # each of a server's clients sent a single request
    is_other_work = largest is _agent_bound or 1 - sum(shares.values()) > shares[largest]
    if is_other_work and not isinstance(evidence, RunEvidence):
        return None  # `idle_in_span` names what a user's server does besides serving
    found, blocked = largest(evidence, shares[largest]), sum(split.blocked for split in splits)
    if blocked < shares[largest]:
        return found
    opening = f"For {percent(blocked)} of its time, the agent idles while observers are blocked."
    text = f"{opening} Apart from that, {found.text[0].lower()}{found.text[1:]}"
    return Finding(found.code, text, found.changes)


def _waits_for_blocked(evidence: RunEvidence, largest_share: float) -> Finding | None:
    """A fixed wait is also for observers that were just blocked, which no replay shows."""
    filling, wait_ms = evidence.metrics.filling_while, evidence.point.fixed_wait_ms
    if not (filling and wait_ms and filling.blocked >= max(largest_share, _NOTABLE)):
        return None
    text = (
        f"For {percent(filling.blocked)} of its time, the agent holds requests for up to "
        f"--max_wait_ms {wait_ms:g}, waiting for observers that are blocked on the learner."
    )
    changes: Changes = {"max_wait_ms": "auto"}
    if not evidence.may_propose(changes):
        return Finding("waiting_to_fill", text)
    return Finding("waiting_to_fill", f"{text} Try {as_flags(changes)}.", changes)


def _cpu_bound(evidence: RunEvidence) -> Finding | None:
    """If work that no server can spare fills the cores, every stage holds a wait for one."""
    metrics, point, cpu = evidence.metrics, evidence.point, evidence.metrics.cpu
    if metrics.emulation or not (cpu and metrics.think_s and metrics.requests_per_s):
        return None
    hosts, used = len(metrics.resolved.hosts), cpu.processes
    thinking = sum(used.get(name) or 0 for name in point.observer_names) / hosts
    thinking = min(thinking, metrics.think_s.mean * metrics.requests_per_s / hosts)
    if point.think != "spin" and not (point.worker or point.env):
        thinking = 0
    training = used.get("learner") or 0
    # Observers that outnumber the cores queue for them, even if all idle during each batch.
    is_crowded = cores_are_full(metrics) or point.observers > cpu.cores * hosts
    if not is_crowded or thinking + training < _MOST * max(cpu.cores - (cpu.others or 0), cpu.used):
        return None
    learner = f", and the learner {training:.1f}" if training >= _NOTABLE else ""
    learner += f", and other programs {cpu.others:.1f}" if (cpu.others or 0) >= _NOTABLE else ""
    return evidence.with_remedy(
        "cpu_bound",
        f"The cores limit the rate: the {point.observers} observers' thinking takes "
        f"{thinking:.1f} of the {cpu.cores:g} cores{learner}, so requests, replies and the agent "
        "all wait for one.",
        "Only more cores or cheaper thinking would raise the rate.",
    )


def _rounds_are_mostly_thinking(evidence: Evidence) -> Finding | None:
    """Workers that think far longer than they wait are the limit, however busy the server looks."""
    if not isinstance(evidence, RunEvidence) or not evidence.metrics.think_s:
        return None
    point, think_s = evidence.point, evidence.metrics.think_s.mean
    latency_s = sum(evidence.metrics.stages_s.means().values())
    own, agent = evidence.metrics.observer_time, evidence.metrics.agent_time
    has_games_in_turn = point.in_flight > 1 and not point.is_emulated
    if has_games_in_turn and own and agent and own.thinking >= ALWAYS_BUSY > agent.forward:
        return evidence.with_remedy(
            "observer_bound",
            f"The observers limit the rate: they think for {percent(own.thinking)} of their time "
            f"({duration(think_s)} a request), so no server could give them more than "
            f"{percent(1 / own.thinking - 1)} more.",
            "Only more workers or cheaper thinking would raise the rate.",
        )
    if not point.waits_for_each_reply or latency_s > _LITTLE * think_s:
        return None
    return evidence.with_remedy(
        "observer_bound",
        f"The workers limit the rate: each thinks for {duration(think_s)} and then waits only "
        f"{duration(latency_s)} for its reply, so no server could give them more than "
        f"{percent(latency_s / think_s)} more. {headroom(evidence)}".strip(),
        "Only more workers or cheaper thinking would raise the rate.",
    )


def _caused_by_waiting(evidence: RunEvidence, thinking: float) -> Finding | None:
    """Idle time that the observers seem to cause, but that closing batches sooner would end."""
    metrics, point, remedy = evidence.metrics, evidence.point, evidence.remedy
    time, changes = metrics.agent_time, remedy.changes if remedy else {}
    is_sooner = (
        changes.get("max_wait_ms") == 0
        or changes.get("overlap") is True
        or int(changes.get("max_batch", point.batch_limit())) < point.batch_limit()
    )
    if not (is_sooner and point.batch and time and metrics.think_s) or thinking < _NOTABLE:
        return None
    if (time.filling or 0) >= _NOTABLE and (who := _slow_observer(evidence)):
        limit = to_text(point.max_wait_ms)
        return evidence.with_remedy(
            "slow_observer",
            f"Batches wait for a slow observer: {who}. For {percent(time.filling)} of its time the "
            f"agent holds the others' requests, for up to --max_wait_ms {limit}, and the "
            "device idles.",
        )
    if time.forward < _NOTABLE:
        return None
    forward_s = metrics.stages_s.means()["forward"]
    return evidence.with_remedy(
        "taking_turns",
        f"The observers and the device take turns: the device idles for {percent(thinking)} of the "
        f"time while they think ({duration(metrics.think_s.mean)} a request), and they wait while "
        f"it runs ({duration(forward_s)} a batch, {percent(time.forward)} of the time). A round "
        "costs the sum of the two.",
    )


def _slow_observer(evidence: RunEvidence) -> str | None:
    """In words, the observer that always thinks longer, or the pauses that any of them makes."""
    point = evidence.point
    thinks = {
        name: think
        for agent, workload in enumerate(evidence.workloads)
        for name, think in zip(point.observers_of(agent), workload.think_us)
    }
    means = {name: fmean(think) for name, think in thinks.items()}
    slowest = max(means, key=means.__getitem__)
    others = [mean for name, mean in means.items() if name != slowest]
    if others and means[slowest] >= _SLOWER * median(others):
        return (
            f"{slowest} thinks for {duration(means[slowest] / 1e6)} a request, and the others "
            f"for {duration(median(others) / 1e6)}"
        )
    pooled = [time for think in thinks.values() for time in think]
    usual, longest = median(pooled), max(pooled)
    if fmean(pooled) >= 1.3 * usual and longest >= _SLOWER * usual:
        return (
            f"thinking usually takes {duration(usual / 1e6)}, but now and then "
            f"{duration(longest / 1e6)} or more"
        )
    return None


def _device_bound(evidence: Evidence, share: float) -> Finding:
    metrics = evidence.metrics
    text = (
        f"The model takes the largest part of the agent's time: {percent(share)}, on batches of "
        f"{number(metrics.mean_batch)}. Removing all else would give at most {1 / share:.2f} times "
        "the rate at this batch size."
    )
    if not isinstance(evidence, RunEvidence):
        return Finding("device_bound", f"{text} Make the batches larger, or the model cheaper.")
    otherwise = "Only a cheaper model or a faster device would raise the rate"
    if metrics.resolved.on_cuda:
        otherwise += "; `forward` shows what compiling or a lower precision do for it"
    elif not metrics.resolved.simulated:
        otherwise += "; `forward` shows what compiling does for it"
    return evidence.with_remedy(
        "device_bound", f"{text} {headroom(evidence)}".strip(), f"{otherwise}."
    )


def _agent_bound(evidence: Evidence, share: float) -> Finding:
    metrics = evidence.metrics
    assert isinstance(evidence, RunEvidence) and metrics.requests_per_s
    each_s = share * evidence.point.agents / metrics.requests_per_s
    text = (
        "The agent's own work limits the rate: reading, copying and replying take "
        f"{percent(share)} of its time, {duration(each_s)} a request, and the device idles "
        "meanwhile."
    )
    if evidence.remedy and not evidence.remedy.changes_server:
        text += (
            " Part of that work is done once for each batch, and more load makes larger batches."
        )
    return evidence.with_remedy(
        "agent_bound", text, smaller_states(metrics, each_s) or _SEND_SEVERAL
    )


def _transport_bound(evidence: Evidence, share: float) -> Finding:
    stages = evidence.metrics.stages_s
    assert stages.to_agent and stages.to_observer
    text = (
        f"The transport limits the rate: for {percent(share)} of its time the agent waits for "
        f"requests and replies in transit ({duration(stages.to_agent.p50)} there and "
        f"{duration(stages.to_observer.p50)} back, at p50), and the device idles."
    )
    smaller = smaller_states(evidence.metrics, stages.to_agent.p50 + stages.to_observer.p50)
    if isinstance(evidence, RunEvidence):
        return evidence.with_remedy("transport_bound", text, smaller or _SEND_SEVERAL)
    remedy = smaller or "Send several states in a request, or keep several requests in flight."
    return Finding("transport_bound", f"{text} {remedy}")


def _observer_bound(evidence: Evidence, share: float) -> Finding:
    metrics = evidence.metrics
    assert metrics.agent_time and metrics.think_s
    forward = metrics.agent_time.forward
    text = (
        f"The observers limit the rate: for {percent(share)} of its time the agent waits while "
        f"they think ({duration(metrics.think_s.mean)} a request), so a faster device would gain "
        f"at most {percent(forward / (1 - forward))}."
    )
    if isinstance(evidence, RunEvidence):
        more = "cores" if cores_are_full(metrics) and not metrics.emulation else "workers"
        otherwise = f"Only more {more} or cheaper thinking would raise the rate."
        return evidence.with_remedy("observer_bound", text, otherwise)
    remedy = "Add workers while there are free cores, or make their own work cheaper."
    return Finding("observer_bound", f"{text} {remedy}")


def _limit_without_server(evidence: RunEvidence) -> Finding:
    """For a point whose observers each run the model themselves."""
    metrics = evidence.metrics
    assert metrics.mean_batch and metrics.requests_per_s and metrics.states_per_s
    assert metrics.stages_s.forward and metrics.think_s
    requests_per_batch = metrics.mean_batch * metrics.requests_per_s / metrics.states_per_s
    stages_s, think_s = metrics.stages_s.means(), metrics.think_s.mean
    # On a GPU, the copies of a small batch take longer than the model, unless they overlap it.
    waits_for_copies = metrics.resolved.on_cuda and not evidence.point.overlap
    call = ("prepare", "forward", "reply") if waits_for_copies else ("forward",)
    model_s = sum(stages_s[stage] for stage in call) / requests_per_batch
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
    remedies = [
        _more_games(evidence, model_s, think_s),
        _more_observers(evidence),
        _own_graphs(evidence),
    ]
    valid = [
        remedy
        for remedy in remedies
        if remedy
        and _beside_learner(evidence, remedy.gain.rate) >= LOAD_WORTH
        and evidence.accepts(remedy.changes)
    ]
    against = "" if think_s > model_s else " `advise` measures what a server would do."
    if not valid:
        return Finding(code, f"{text} No setting would gain much without a server.{against}")
    best = max(valid, key=lambda remedy: remedy.gain.rate)
    return Finding(code, f"{text} {best.sentence()}{against}", best.changes)


def _beside_learner(evidence: RunEvidence, gain: float) -> float:
    """What is left of a gain in playing."""
    busy = evidence.metrics.learner.busy_share if evidence.metrics.learner else 0
    if evidence.point.takes_turns:
        return gain / (busy * max(gain, 0) + 1 - busy)
    return min(gain, 1 / busy) if busy else gain


def _more_games(evidence: RunEvidence, model_s: float, think_s: float) -> Remedy | None:
    """More games in flight, which each observer runs as a batch of its own."""
    point, batch = evidence.point, round(evidence.metrics.mean_batch or 1)
    if point.rate or not evidence.workloads:
        return None
    curve = evidence.workloads[0].curve
    cheaper = curve.cost_us(batch * _MORE_GAMES) / _MORE_GAMES / curve.cost_us(batch)
    gain = (model_s + think_s) / (model_s * cheaper + think_s)
    return Remedy({"in_flight": point.in_flight * _MORE_GAMES}, Gain(gain, 0))


def _own_graphs(evidence: RunEvidence) -> Remedy | None:
    """Only for a lone observer, since processes that share a GPU wait for their turns on it."""
    metrics = evidence.metrics
    if not (evidence.can_foresee_graphs and evidence.point.observers == 1 and metrics.states_per_s):
        return None
    workload, batch = evidence.workloads[0], round(metrics.mean_batch or 1)
    saved_us = workload.curve.cost_us(batch) - workload.with_graphs().curve.cost_us(batch)
    round_us = 1e6 * batch / metrics.states_per_s
    return Remedy({"cuda_graphs": True}, Gain(round_us / max(round_us - saved_us, 1), 0))


def _more_observers(evidence: RunEvidence) -> Remedy | None:
    cpu = evidence.metrics.cpu
    if not (cpu and cpu.used) or evidence.point.rate or evidence.metrics.resolved.on_cuda:
        return None
    gain = min((USABLE_SHARE * cpu.cores - (cpu.others or 0)) / cpu.used, 2)
    return Remedy(evidence.more_observers(), Gain(gain, 0))
