"""Findings about emulated workers whose timers ran late."""

from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.result import Changes, Finding
from bench.analysis.units import duration, percent
from bench.plan.changes import as_flags

LOST_SHARE = 0.1  # of a worker's round of thinking and waiting
_SHORTEST_LATE_S = 0.001  # at p95; a real worker may take almost as long to wake
_MOSTLY_BUSY = 0.7  # of one core
_CROWDED = 0.5  # of a host's cores, from which on processes often wait for one


def emulation_late(evidence: RunEvidence) -> Finding | None:
    metrics, emulation = evidence.metrics, evidence.metrics.emulation
    if not (emulation and emulation.late_s and metrics.think_s):
        return None
    late = emulation.late_s
    # With one game each, or with time to spare, a slow reply is the transport's doing.
    is_held_up = evidence.point.in_flight > 1 and _are_short_of_cpu(evidence)
    unread_s = emulation.unread_s if is_held_up else 0
    round_s = metrics.think_s.mean + sum(metrics.stages_s.means().values())
    lost = (late.mean + unread_s) / round_s
    if lost < LOST_SHARE:
        return None
    unread = f", and replies lay unread for {duration(unread_s)}" if unread_s else ""
    text = (
        "The processes that emulate the workers could not keep time: requests left "
        f"{duration(late.mean)} late on average{unread}. That is {percent(lost)} of a worker's "
        "round, so the load was lighter than that of real workers, and these figures do not show "
        "the server's limit."
    )
    if changes := _more_processes(evidence):
        remedy = f"Try {as_flags(changes)}, which spreads the same workers over free cores."
        return Finding("emulation_late", f"{text} {remedy}", changes)
    remedy = "Emulate fewer workers, or use a machine with more cores."
    if evidence.point.transport != "shm":
        remedy += " Over --transport shm, each process can emulate many more."
    return Finding("emulation_late", f"{text} {remedy}")


def emulation_uneven(evidence: RunEvidence) -> Finding | None:
    """Timers that are late now and then leave the rate right, but inflate the latency."""
    emulation, latency = evidence.metrics.emulation, evidence.metrics.observer_latency
    late = emulation.late_s if emulation else None
    if not (late and latency and late.p95 >= max(_SHORTEST_LATE_S, latency.p95 / 2)):
        return None
    return Finding(
        "emulation_uneven",
        f"The processes that emulate the workers were up to {duration(late.p95)} late (at p95), "
        f"which rivals the latency's p95 of {duration(latency.p95)}. The rate holds, but real "
        "workers may see a lower latency. A quiet machine with more cores would show that.",
    )


def _busiest(evidence: RunEvidence) -> float:
    """The most cores that any one observer used."""
    used = evidence.metrics.cpu.processes if evidence.metrics.cpu else {}
    return max(used.get(name) or 0 for name in evidence.point.observer_names)


def _are_short_of_cpu(evidence: RunEvidence) -> bool:
    cpu = evidence.metrics.cpu
    return cpu is not None and (cpu.share >= _CROWDED or _busiest(evidence) >= _MOSTLY_BUSY)


def _more_processes(evidence: RunEvidence) -> Changes:
    """Twice the observers with half the games each, if each fills a core and others are free."""
    point, cpu = evidence.point, evidence.metrics.cpu
    if not cpu or point.in_flight % 2:
        return {}
    free = cpu.cores - cpu.used - (cpu.others or 0)
    changes = evidence.more_observers() | {"in_flight": point.in_flight // 2}
    would_help = _busiest(evidence) >= _MOSTLY_BUSY and free >= point.observers * _MOSTLY_BUSY
    return changes if would_help and evidence.accepts(changes) else {}
