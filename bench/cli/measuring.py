"""What `run`, `advise` and `forward` share: plan, claim a folder, measure, and keep what ended."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.analysis.load import load_report
from bench.analysis.read.saved_run import SavedRun
from bench.cli.console import json_if, show
from bench.cli.progress import announced
from bench.errors import BadInput, BenchError
from bench.plan.curve import Curve
from bench.plan.settings import Options
from bench.plan.sweep import Plan, make_plan
from bench.processes.supervisor import groups, preflight
from bench.processes.supervisor.preflight import Host
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.folder import check_writable


@dataclass(frozen=True)
class Outcome:
    run: SavedRun
    error: BenchError | None  # what ended it early


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def plan_for(
    supervisor: Supervisor, flags: Mapping[str, str], defaults: Mapping[str, str] | None = None
) -> Plan:
    world = {"world_size": str(supervisor.world.size)} if supervisor.world else {}
    if supervisor.world and supervisor.world.size < 3:
        raise BadInput(
            f"torchrun started {supervisor.world.size} rank(s), but a coordinator, an agent and an "
            "observer need 3; raise --nproc-per-node"
        )
    plan = make_plan(flags, {**world, **(defaults or {})})
    for warning in plan.warnings:
        warn(warning)
    return plan


def copy_path(options: Options, flags: Mapping[str, str], always: bool = False) -> Path | None:
    """Where the JSON's copy goes. Only `run` writes one without being asked."""
    is_named = "output_file_path" in flags or options.output_file_path != Options.output_file_path
    return Path(options.output_file_path) if always or is_named else None


def begin(
    command: str,
    plan: Plan,
    curves: dict[str, Curve],
    hosts: list[Host],
    copy: Path | None,
    **extra: Any,
) -> SavedRun:
    versions = {"torch": hosts[0].torch, "cuda": hosts[0].cuda}
    run = SavedRun.begin(command, plan, curves, versions, extra)
    try:
        if copy:  # only now, since it may lie in the run folder
            check_writable(copy)
    except BadInput:
        run.folder.discard()
        raise
    return run


def begin_sweep(
    command: str,
    supervisor: Supervisor,
    plan: Plan,
    curves: dict[str, Curve],
    hosts: list[Host],
    copy: Path | None,
) -> SavedRun:
    wire = preflight.choose_wire(plan, hosts)
    groups.check_plan(supervisor, plan, hosts, wire)
    return begin(command, plan, curves, hosts, copy, wire=wire)


def supervised(start: Callable[[Supervisor], SavedRun], is_new: bool = True) -> Outcome:
    """Raises if there is nothing to report."""
    run = None
    try:
        with Supervisor() as supervisor:
            run = start(supervisor)
            if run.command == "forward":
                groups.time_forward(supervisor, run.plan, run.extra["sizes"], run.folder)
            else:
                _measure_groups(supervisor, run)
    except BenchError as error:
        if run is None:
            raise
        if run.folder.is_empty() and (isinstance(error, BadInput) or run.command == "forward"):
            if is_new:
                run.folder.discard()
            raise
        return Outcome(run, error)
    return Outcome(run, None)


def conclude(outcome: Outcome, args: argparse.Namespace) -> int:
    path = outcome.run.folder.path
    copy = copy_path(outcome.run.plan.options, args.settings, always=args.command == "run")
    show(load_report(path), path, copy, json_if(args.json), outcome.error)
    return 0


def _measure_groups(supervisor: Supervisor, run: SavedRun) -> None:
    plan, options = run.plan, run.plan.options
    missing = run.folder.missing(len(plan.points), options.repeats, options.profile)
    graphs_fail = False
    with contextlib.closing(announced(plan, missing)) as each:
        for group in each:
            is_optional = run.is_optional(group[0])
            if is_optional and graphs_fail:
                continue
            try:
                wire = run.extra["wire"]
                groups.measure_group(supervisor, plan, run.curves, wire, run.folder, group)
            except BadInput as error:
                if not is_optional:
                    raise
                warn(f"leaving out CUDA graphs: {error}")
                graphs_fail = True
                supervisor.forgive()
