"""What every measuring command starts with: its plan, its hosts and a new run folder."""

import contextlib
import math
import os
import platform
import shlex
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from bench.analysis.load import SWEEP_REPORTS
from bench.analysis.think_source import read_think_times
from bench.errors import BadInput
from bench.experiment.progress import Progress
from bench.host import extras, machine
from bench.plan.curve import read_curves
from bench.plan.settings import Options
from bench.plan.sweep import Plan, make_plan, with_think_times
from bench.processes.messages import Host
from bench.processes.supervisor import preflight
from bench.processes.supervisor.supervisor import Supervisor
from bench.processes.torchrun import World
from bench.store.curve import Curve
from bench.store.folder import RunFolder, read_json
from bench.store.headers import MeasuringHeader, Versions
from bench.store.outputs import REPORT_FILES, Copy, place
from bench.store.upgrade import FORMAT
from bench.version import VERSION

Flags = Mapping[str, str]  # the text of each setting that the user gave
_CROWDED = 8  # processes for each core


def plan_for(supervisor: Supervisor, flags: Flags, defaults: Flags | None = None) -> Plan:
    world = supervisor.world
    if world and world.size < 3:
        raise BadInput(
            f"torchrun started {world.size} rank(s), but a coordinator, an agent and an "
            "observer need 3; raise --nproc-per-node"
        )
    from_torchrun = {"world_size": str(world.size)} if world else {}
    plan = make_plan(flags, {**from_torchrun, **(defaults or {})})
    if any(point.target for point in plan.points):
        extras.require("web", "--target")
    for warning in plan.warnings:
        Progress().warn(warning)
    sources = sorted({point.think_from for point in plan.points if point.think_from})
    return with_think_times(plan, {name: read_think_times(name) for name in sources})


def prepare(supervisor: Supervisor, plan: Plan) -> tuple[Plan, dict[str, Curve], list[Host]]:
    """The plan as the hosts can run it, the curves of its simulated devices, and those hosts."""
    warn_if_crowded(plan, supervisor.world)
    curves, hosts = read_curves(plan.points), inspect_hosts(supervisor, plan)
    return without_missing_rpc(plan, hosts), curves, hosts


def warn_if_crowded(plan: Plan, world: World | None) -> None:
    largest = max(plan.points, key=lambda point: point.world_size)
    here = min(largest.world_size, world.local_size) if world else largest.world_size
    cores = machine.usable_cores()
    if here <= _CROWDED * max(cores, 2):
        return
    games = math.ceil(largest.observers * largest.in_flight / 4)
    how = f"emulate them in a run with a server: --think parallel --observers 4 --in_flight {games}"
    if largest.worker:
        how = "measure a few, and then give that run to --think_from, with --think parallel"
    elif largest.rate:
        how = "an open loop needs only a few --observers, with more --in_flight"
    elif largest.is_emulated or largest.control_hz:
        how = f"use fewer: --observers 4 --in_flight {games}"
    Progress().warn(
        f"{here} processes on {cores:g} cores start slowly, and then mostly wait for a core. "
        f"To plan for many workers, {how}"
    )


def inspect_hosts(supervisor: Supervisor, plan: Plan, cwd: str | None = None) -> list[Host]:
    return supervisor.inspect(plan.options, preflight.files_of(plan.points), cwd)


def lacking_rpc(plan: Plan, hosts: list[Host]) -> Host | None:
    """A host on which the plan needs torch RPC, and which has none."""
    sizes = [point.world_size for point in plan.points if point.transport.startswith("rpc")]
    return next((host for host in hosts[: max(sizes, default=0)] if host.rpc_problem), None)


def without_missing_rpc(plan: Plan, hosts: list[Host]) -> Plan:
    """On a torch without RPC, the default is a direct transport, and a sweep leaves RPC out."""
    if not (lacking := lacking_rpc(plan, hosts)):
        return plan
    cause = f"host {lacking.name}: {lacking.rpc_problem}"
    if "transport" not in plan.named:
        direct = preflight.direct_transport(max(plan.points, key=lambda p: p.world_size), hosts)
        if direct != "rpc":  # otherwise there is none, and the plan will be refused
            Progress().say(f"note: {cause}, so the default transport is {direct}")
        points = (each if each.target else replace(each, transport=direct) for each in plan.points)
        return replace(plan, points=tuple(points))
    others = tuple(point for point in plan.points if not point.transport.startswith("rpc"))
    if others:
        Progress().warn(f"{cause}, so its transports are left out")
    return replace(plan, points=others or plan.points)


def named_copy(options: Options, flags: Flags) -> Copy | None:
    """Where a copy of report.json goes, if the user has said so."""
    is_named = "output_file_path" in flags or options.output_file_path != Options.output_file_path
    return Copy(Path(options.output_file_path)) if is_named else None


def create_folder(options: Options, copy: Copy | None) -> RunFolder:
    if options.run_dir and _can_be_finished(Path(options.run_dir)):
        raise BadInput(
            f"{options.run_dir} is not empty; name a new --run_dir, or finish the run in it with "
            f"`run --resume {shlex.quote(options.run_dir)}`"
        )
    folder = RunFolder.create(options.run_dir)
    try:
        if copy:  # checked only now, since it may lie in the run folder
            copy.check_writable()
    except BadInput:
        folder.discard()
        raise
    return folder


def _can_be_finished(path: Path) -> bool:
    with contextlib.suppress(BadInput):
        header, report = RunFolder(path).read_header(), place(path, REPORT_FILES)["report.json"]
        is_complete = report.exists() and read_json(report).get("complete")
        can_resume = header.get("command") in SWEEP_REPORTS and header.get("files") is not None
        return can_resume and not (is_complete or header.get("lasting_failure"))
    return False


def describe_run(command: str, plan: Plan, curves: dict[str, Curve], host: Host) -> MeasuringHeader:
    return MeasuringHeader(
        format=FORMAT,
        command=command,
        options=asdict(plan.options),
        swept=list(plan.swept),
        points=[asdict(point) for point in plan.points],
        curves=curves,
        think_times=plan.think_times,
        cwd=os.getcwd(),
        started=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        machine=machine.describe(),
        versions=Versions(VERSION, platform.python_version(), host.torch, host.cuda),
    )
