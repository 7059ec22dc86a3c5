"""Findings on a GPU's kernels, from a run or from a user's own torch.profiler trace."""

from msgspec import structs

from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.kernel_names import short_name
from bench.analysis.profile_result import Profile, ProfiledPart
from bench.analysis.result import Changes, Finding
from bench.analysis.units import duration, percent
from bench.plan.changes import as_flags

_BUSY = 0.8  # the share of time in which a kernel runs
_LAUNCH_BOUND = 0.5  # the same, within the forwards
_NOTABLE = 0.15  # of the time, for start-up and for the cost of launching
_FEWEST_LAUNCHES = 20  # in a user's trace, where fewer may all be first calls
_LONGEST_LAUNCH_S = 1e-3  # with its operators; longer than that is the host's own computing
# For each of the host's activities, its words and its remedy.
_CAUSES = {
    "launching": (
        "launching kernels",
        "Launch fewer: use CUDA graphs, torch.compile or larger batches.",
    ),
    "allocating": (
        "allocating or freeing memory",
        "Keep tensors' shapes fixed, reuse buffers, and do not call empty_cache().",
    ),
    "synchronising": (
        "waiting in a synchronise",
        "With no kernel running, it waits for copies or another device: move less data, and "
        "overlap the copies on a stream of their own.",
    ),
    "copying": (
        "copying",
        "Copy from pinned memory with non_blocking=True, keep data on the device, and call .item() "
        "and .cpu() less often.",
    ),
    "other_api": ("in other calls of the GPU's API", "The table of API calls names them."),
    "operator": (
        "in operators",
        "The table of CPU operators names them. Give those that launch kernels larger batches, and "
        "move the others to the GPU or to another process.",
    ),
    "nothing_recorded": (
        "in code that the profiler does not see, such as Python, environments or waiting for data",
        "Name that code with record_function or the recorder's spans, then overlap it with the "
        "GPU's work.",
    ),
}


def find_in_trace(profile: Profile) -> list[Finding]:
    if not (profile.steady and profile.steady.idle_while):
        return [_gpu_not_traced(profile) or _no_gpu_work(profile)]
    found, launching = [_busy_or_idle(profile, profile.steady)], profile.launching
    if launching and launching.launches >= _FEWEST_LAUNCHES and (text := _launch_bound(profile)):
        lost_s = launching.forward_s - launching.kernel_s
        idle_s = profile.steady.total_s * (1 - (profile.steady.kernel_share or 0))
        finding = Finding("launch_bound", f"{text} {_CAUSES['launching'][1]}")
        is_computing = lost_s / launching.launches > _LONGEST_LAUNCH_S
        if not is_computing and lost_s >= _NOTABLE * profile.steady.total_s:
            found = [finding] if lost_s >= idle_s / 2 else [*found, finding]
    return found + _start_up(profile)


def launch_bound_in_run(evidence: RunEvidence) -> Finding | None:
    """The profiler slows launching, so a profile counts only where the graphs' cost is unknown."""
    if evidence.can_foresee_graphs and evidence.can_forecast:
        if not (evidence.remedy and "cuda_graphs" in evidence.remedy.changes):
            return None
        return evidence.with_remedy("launch_bound", _launch_gaps(evidence))
    if not (evidence.profile and (text := _launch_bound(evidence.profile))):
        return None
    graphs: Changes = {"cuda_graphs": True}
    if evidence.may_propose(graphs):
        return Finding("launch_bound", f"{text} Try {as_flags(graphs)}.", graphs)
    return Finding("launch_bound", f"{text} Larger batches would spread that cost.")


def _launch_gaps(evidence: RunEvidence) -> str:
    workload, size = evidence.workloads[0], round(evidence.metrics.mean_batch or 1)
    whole_s, kernels_s = (w.curve.cost_us(size) / 1e6 for w in (workload, workload.with_graphs()))
    return (
        f"Of the model's {duration(whole_s)} a batch, its kernels need only {duration(kernels_s)}. "
        "For the rest, the GPU waits for the host to launch them."
    )


def not_traced_in_run(evidence: RunEvidence) -> Finding | None:
    return _gpu_not_traced(evidence.profile) if evidence.profile else None


def _launch_bound(profile: Profile) -> str | None:
    launching = profile.launching
    if not (launching and launching.kernel_s < _LAUNCH_BOUND * launching.forward_s):
        return None
    return (
        f"Under the profiler, the model's calls took {duration(launching.forward_s)}, and a kernel "
        f"ran for only {percent(launching.kernel_s / launching.forward_s)} of that. For the rest, "
        f"the GPU waited for the host to prepare and make {launching.launches:,} launches."
    )


def _gpu_not_traced(profile: Profile) -> Finding | None:
    if not profile.launch_calls or profile.kernel_calls:
        return None
    return Finding(
        "gpu_not_traced",
        f"GPU tracing failed: the profile holds {profile.launch_calls:,} kernel launches and no "
        "kernel, so it cannot say how busy the GPU was. Look for a CUPTI or ROCm warning in the "
        "program's output, and profile again with no other profiler or hardware counters on.",
    )


def _no_gpu_work(profile: Profile) -> Finding:
    text = "The profile holds no kernel and no launch."
    if profile.cpu_operators:
        top = profile.cpu_operators[0]
        text += (
            f" The costliest CPU operator is `{short_name(top.name)}`, with "
            f"{duration(top.total_s)} of the profile's {duration(profile.window_s)}."
        )
    return Finding(
        "no_gpu_work",
        f"{text} If the program uses a GPU, profile with ProfilerActivity.CUDA too.",
    )


def _busy_or_idle(profile: Profile, steady: ProfiledPart) -> Finding:
    after = " after start-up" if profile.start_up else ""
    running = f"{percent(steady.kernel_share)} of the {duration(steady.total_s)}{after}"
    if (steady.kernel_share or 0) < _BUSY:
        share, (doing, remedy) = _main_cause(steady)
        if (profile.unexplained_wait or 0) >= max(share / 2, _NOTABLE):
            remedy = (
                f"But for {percent(profile.unexplained_wait)} the host waits for a device that "
                "shows no work, so the trace may lack kernels, such as those of graphs, or another "
                f"process may use the GPU. If neither is so, {remedy[0].lower()}{remedy[1:]}"
            )
        if profile.kernel_calls < _FEWEST_LAUNCHES:
            remedy = "So few kernels may all be first calls; profile more steps."
        return Finding(
            "gpu_idle",
            f"A kernel runs for only {running}. For {percent(share)} of that time, the GPU idles "
            f"while the host is {doing}. {remedy}",
        )
    top = profile.kernels[0]
    remedy = "Only cheaper kernels or a faster GPU would gain much."
    if "nccl" in top.name.lower():
        remedy = "That kernel communicates, and also runs while it waits for other ranks."
    return Finding(
        "gpu_busy",
        f"A kernel runs for {running}. `{short_name(top.name)}` takes the most, "
        f"{percent(top.share)} of the device's work. {remedy}",
    )


def _start_up(profile: Profile) -> list[Finding]:
    part = profile.start_up
    if not part or part.total_s < _NOTABLE * profile.window_s:
        return []
    share, (doing, _) = _main_cause(part)
    text = (
        f"Start-up and first calls take {duration(part.total_s)} of the profile's "
        f"{duration(profile.window_s)}, and for {percent(share)} of that the host is {doing}. The "
        "tables include it, and the other findings do not. Warm the model up before you profile."
    )
    return [Finding("start_up", text)]


def _main_cause(part: ProfiledPart) -> tuple[float, tuple[str, str]]:
    assert part.idle_while
    shares = structs.asdict(part.idle_while)
    cause = max(shares, key=shares.__getitem__)
    return shares[cause], _CAUSES[cause]
