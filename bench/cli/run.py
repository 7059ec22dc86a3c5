"""`run`: measure a point or a sweep, or finish one."""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bench.analysis.read.saved_run import SavedRun
from bench.cli import measuring
from bench.cli.measuring import Outcome
from bench.errors import BadInput
from bench.host import machine
from bench.plan.curve import read_curves
from bench.plan.settings import SETTINGS
from bench.processes.supervisor import groups
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.folder import check_writable

_FREE_ON_RESUME = ("timeout_s", "master_addr", "master_port", "output_file_path")


def command(args: argparse.Namespace) -> int:
    if args.resume is None:
        outcome = measure_sweep(args.settings, always_copy=True)
    else:
        outcome = measuring.supervised(
            lambda supervisor: _reopen(supervisor, Path(args.resume), args.settings), is_new=False
        )
    return measuring.conclude(outcome, args)


def measure_sweep(flags: Mapping[str, str], always_copy: bool) -> Outcome:
    def start(supervisor: Supervisor) -> SavedRun:
        plan = measuring.plan_for(supervisor, flags)
        curves = read_curves(plan.points)
        hosts = groups.survey_hosts(supervisor, plan)
        copy = measuring.copy_path(plan.options, flags, always_copy)
        return measuring.begin_sweep("run", supervisor, plan, curves, hosts, copy)

    return measuring.supervised(start)


def _reopen(supervisor: Supervisor, path: Path, flags: Mapping[str, str]) -> SavedRun:
    if fixed := [name for name in flags if name not in _FREE_ON_RESUME]:
        raise BadInput(f"--resume keeps the run's settings, so it cannot take --{fixed[0]}")
    run = SavedRun.open(path)
    if run.extra.get("wire") not in ("rpc_shm", "rpc_tcp"):
        raise BadInput(f"{path} holds no sweep to resume")
    changes = {name: SETTINGS[name].read(text) for name, text in flags.items()}
    copy = Path(run.plan.options.output_file_path)
    if Path(run.cwd).is_dir() and Path(run.cwd) != Path.cwd():
        copy = run.cwd / copy
    options = replace(run.plan.options, **{"output_file_path": str(copy), **changes})
    plan = replace(run.plan, options=options)
    for output in (Path(options.output_file_path), run.folder.raw_path(0, 0)):
        check_writable(output)
    hosts = groups.survey_hosts(supervisor, plan, run.cwd)
    groups.check_plan(supervisor, plan, hosts, run.extra["wire"])
    before = run.about["machine"] | run.about["versions"]
    now = machine.describe() | {"torch": hosts[0].torch}
    for key in ("cpu", "cores", "torch"):
        if before.get(key) != now[key]:
            raise BadInput(
                f"{path} was begun with {key} {before.get(key)}, but here it is {now[key]}, so its "
                "points could not be compared; start a new run"
            )
    return replace(run, plan=plan)
