"""`forward`: time the model alone across batch sizes."""

import argparse
from dataclasses import replace

from bench.analysis.read.saved_run import SavedRun
from bench.cli import measuring
from bench.errors import BadInput
from bench.processes.supervisor import groups, preflight
from bench.processes.supervisor.supervisor import Supervisor

# A scenario may sweep these: they change neither the model's cost nor the supply.
_IRRELEVANT = ("transport", "batch", "max_batch", "max_wait_ms", "think_ms", "think", "rate")


def command(args: argparse.Namespace) -> int:
    def start(supervisor: Supervisor) -> SavedRun:
        plan = measuring.plan_for(supervisor, args.settings)
        if swept := [name for name in plan.swept if name not in _IRRELEVANT]:
            raise BadInput(f"forward times one model, but {swept[0]} is swept; give one value")
        point = replace(plan.points[0], transport="rpc")
        if point.device_of(0).startswith("sim:"):
            raise BadInput("forward measures a real device; a simulated one is its own answer")
        plan = replace(plan, points=(point,), swept=())
        hosts = groups.survey_hosts(supervisor, plan)
        preflight.check_model_host(point, 0, hosts[0])
        copy = measuring.copy_path(plan.options, args.settings)
        return measuring.begin("forward", plan, {}, hosts, copy, sizes=args.batch_sizes)

    return measuring.conclude(measuring.supervised(start), args)
