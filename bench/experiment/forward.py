"""`forward`: time the model alone across batch sizes. It needs one process, and no RPC."""

from dataclasses import replace

from msgspec import structs

from bench.analysis.load import load_report
from bench.errors import BadInput, BenchError
from bench.experiment import launch
from bench.experiment.launch import Flags
from bench.experiment.session import Outcome
from bench.plan.settings import DEVICE, ModelSettings, Tag, names_of
from bench.plan.sweep import Plan
from bench.processes.supervisor import groups, preflight
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.headers import ForwardDetails, ForwardHeader

# No other setting changes the model's cost or the supply of states, so a scenario may sweep it.
FORWARD_USES = names_of(ModelSettings, DEVICE, Tag.CAPACITY, Tag.ENGINE)


def time_model(flags: Flags, sizes: list[int]) -> Outcome:
    """Time the model at those batch sizes. Raises if not even the smallest was timed."""
    folder, copy, failure = None, None, None
    try:
        with Supervisor() as supervisor:
            plan = _one_point(launch.plan_for(supervisor, flags))
            host = launch.inspect_hosts(supervisor, plan)[0]
            preflight.check_model_host(plan.points[0], 0, host)
            copy = launch.named_copy(plan.options, flags)
            folder = launch.create_folder(plan.options, copy)
            shared = structs.asdict(launch.describe_run("forward", plan, {}, host))
            folder.write_header(ForwardHeader(**shared, extra=ForwardDetails(sizes)))
            supervisor.when = "while timing the model"
            groups.time_forward(supervisor, plan.points[0], plan.options, folder, sizes)
    except BenchError as error:
        if folder is None:
            raise
        if folder.is_empty():
            folder.discard()
            raise
        failure = error
    return Outcome(load_report(folder.path), folder.path, copy, failure)


def _one_point(plan: Plan) -> Plan:
    if swept := [name for name in plan.swept if name in FORWARD_USES]:
        raise BadInput(f"forward times one model, but {swept[0]} is swept; give one value")
    # Any transport but `local` would do: the model is to run where an agent would run it.
    point = replace(plan.points[0], transport="rpc")
    if point.device_of(0).startswith("sim:"):
        raise BadInput("forward measures a real device; a simulated one is its own answer")
    return replace(plan, points=(point,), swept=())
