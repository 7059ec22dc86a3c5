"""Check that a plan fits the hosts, and run its groups: fresh processes for each."""

from dataclasses import asdict, replace

from bench.errors import BadInput
from bench.plan.curve import Curve
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.processes.messages import Seat
from bench.processes.supervisor import preflight
from bench.processes.supervisor.preflight import Host
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.folder import PROFILE_PASS, RunFolder


def survey_hosts(supervisor: Supervisor, plan: Plan, cwd: str | None = None) -> list[Host]:
    named = {
        preflight.file_of(name) for point in plan.points for name in (point.model, point.worker)
    }
    return supervisor.survey(plan.options, sorted(filter(None, named)), cwd)


def check_plan(supervisor: Supervisor, plan: Plan, hosts: list[Host], wire: str) -> None:
    for point in plan.points:
        if supervisor.world and point.world_size > supervisor.world.size:
            raise BadInput(
                f"world_size {point.world_size} needs more ranks than torchrun's "
                f"{supervisor.world.size}; raise --nproc-per-node"
            )
        preflight.check_point(replace(point, transport=_transport(point, wire)), hosts)


def measure_group(
    supervisor: Supervisor,
    plan: Plan,
    curves: dict[str, Curve],
    wire: str,
    folder: RunFolder,
    group: tuple[int, int],
) -> None:
    """Measure one (point, repeat). The coordinator saves it."""
    (index, repeat), options, world = group, plan.options, supervisor.world
    point, label = plan.points[index], plan.label(index)
    supervisor.when = f"during point {index + 1}" + (f" ({label})" if label else "")
    transport = _transport(point, wire)
    ranks = point.ranks
    # A worker or an environment may want the GPU for itself.
    is_hidden = point.served and not (point.worker or point.env)
    leader, *others = (
        Seat(
            *(name, rank, list(ranks), supervisor.address_of(rank), options.timeout_s),
            uses_gpu=name in point.agent_names or (rank > 0 and not is_hidden),
            # Control alone does not earn the coordinator a spinning thread.
            shm_wire=transport == "rpc_shm" and rank > 0,
            clock_skew_s=options.clock_skew_s,
        )
        for name, rank in ranks.items()
    )
    task = {
        "folder": str(folder.path.resolve()),
        "index": index,
        "repeat": repeat,
        "point": asdict(point),
        "transport": transport,
        "model_args": options.model_args,
        "curves": {name: asdict(curve) for name, curve in curves.items()},
        "profile": repeat == PROFILE_PASS,
        "port": None if world else options.master_port,
        "spare_ranks": world.size - len(ranks) if world else 0,
    }
    supervisor.start(replace(leader, task=task))
    store = supervisor.expect("store")["address"]
    for seat in others:
        supervisor.start(replace(seat, store=store))
    supervisor.expect("done")
    supervisor.end_group()


def time_forward(supervisor: Supervisor, plan: Plan, sizes: list[int], folder: RunFolder) -> None:
    supervisor.when = "while timing the model"
    task = {
        "folder": str(folder.path.resolve()),
        "point": asdict(plan.points[0]),
        "model_args": plan.options.model_args,
        "sizes": sizes,
    }
    address, timeout_s = supervisor.address_of(0), plan.options.timeout_s
    supervisor.start(Seat("agent", 0, ["agent"], address, timeout_s, uses_gpu=True, task=task))
    supervisor.expect("done")
    supervisor.end_group()


def _transport(point: Point, wire: str) -> str:
    return wire if point.transport == "rpc" else point.transport
