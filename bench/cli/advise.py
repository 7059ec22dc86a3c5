"""`advise`: measure one workload with and without a server."""

import argparse
from dataclasses import replace

from bench.analysis.read.saved_run import SavedRun
from bench.cli import measuring
from bench.plan import alternatives
from bench.plan.curve import read_curves
from bench.plan.settings import Point
from bench.processes.supervisor import groups
from bench.processes.supervisor.preflight import Host
from bench.processes.supervisor.supervisor import Supervisor


def command(args: argparse.Namespace) -> int:
    def start(supervisor: Supervisor) -> SavedRun:
        given = measuring.plan_for(supervisor, args.settings, alternatives.DEFAULTS)
        workload = alternatives.workload_of(given)
        curves = read_curves((workload,))
        hosts = groups.survey_hosts(supervisor, replace(given, points=(workload,)))
        plan = alternatives.alternatives(given, _direct(workload, hosts), _on_cuda(workload, hosts))
        copy = measuring.copy_path(plan.options, args.settings)
        return measuring.begin_sweep("advise", supervisor, plan, curves, hosts, copy)

    return measuring.conclude(measuring.supervised(start), args)


def _direct(point: Point, hosts: list[Host]) -> str:
    used = hosts[: point.world_size]
    if any(host.platform != "linux" for host in used):
        return "rpc"
    return "shm" if len({host.place for host in used}) == 1 else "tcp"


def _on_cuda(point: Point, hosts: list[Host]) -> bool:
    return all(
        point.device_of(k).startswith(("cuda", "auto")) and hosts[(1 + k) % len(hosts)].gpus
        for k in range(point.agents)
    )
