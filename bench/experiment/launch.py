"""What every measuring command starts with: its plan, its hosts and a new run folder."""

import os
import platform
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from bench.analysis.think_source import read_think_times
from bench.errors import BadInput
from bench.experiment.progress import Progress
from bench.host import machine
from bench.plan.settings import Options
from bench.plan.sweep import Plan, make_plan, with_think_times
from bench.processes.messages import Host
from bench.processes.supervisor import preflight
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.curve import Curve
from bench.store.files import check_writable
from bench.store.folder import RunFolder
from bench.store.headers import MeasuringHeader, Versions
from bench.store.upgrade import FORMAT
from bench.version import VERSION

Flags = Mapping[str, str]  # the text of each setting that the user gave


def plan_for(supervisor: Supervisor, flags: Flags, defaults: Flags | None = None) -> Plan:
    world = supervisor.world
    if world and world.size < 3:
        raise BadInput(
            f"torchrun started {world.size} rank(s), but a coordinator, an agent and an "
            "observer need 3; raise --nproc-per-node"
        )
    from_torchrun = {"world_size": str(world.size)} if world else {}
    plan = make_plan(flags, {**from_torchrun, **(defaults or {})})
    for warning in plan.warnings:
        Progress().warn(warning)
    sources = sorted({point.think_from for point in plan.points if point.think_from})
    return with_think_times(plan, {name: read_think_times(name) for name in sources})


def inspect_hosts(supervisor: Supervisor, plan: Plan, cwd: str | None = None) -> list[Host]:
    return supervisor.inspect(plan.options, preflight.files_of(plan.points), cwd)


def named_copy(options: Options, flags: Flags) -> Path | None:
    """Where a copy of report.json goes, if the user has said so."""
    is_named = "output_file_path" in flags or options.output_file_path != Options.output_file_path
    return Path(options.output_file_path) if is_named else None


def create_folder(options: Options, copy: Path | None) -> RunFolder:
    folder = RunFolder.create(options.run_dir)
    try:
        if copy:  # checked only now, since it may lie in the run folder
            check_writable(copy)
    except BadInput:
        folder.discard()
        raise
    return folder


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
