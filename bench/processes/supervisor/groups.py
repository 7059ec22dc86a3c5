"""Run one measurement in fresh processes, which save it."""

from bench.host import network
from bench.plan.settings import Options, Point
from bench.processes.messages import (
    CoordinatorSpec,
    Done,
    FollowerSpec,
    Listening,
    TimerSpec,
)
from bench.processes.supervisor.supervisor import Supervisor
from bench.roles.job import Job
from bench.store.folder import GroupId, RunFolder


def measure_group(
    supervisor: Supervisor, job: Job, options: Options, folder: RunFolder, group: GroupId
) -> None:
    point, world, ranks = job.point, supervisor.world, job.point.ranks
    coordinator = CoordinatorSpec(
        name="coordinator",
        rank=0,
        timeout_s=options.timeout_s,
        uses_gpu=False,
        members=list(ranks),
        address=supervisor.address_of(0),
        transport=job.transport,
        job=job,
        folder=str(folder.path.resolve()),
        point=group.point,
        repeat=group.repeat,
        port=None if world else options.master_port,
        spare_ranks=world.size - len(set(ranks.values())) if world else 0,
    )
    if unused := network.interfaces_set_aside(coordinator.address):
        text = f"{unused} is set aside: all processes are on this host, and listen only on loopback"
        supervisor.warn_once("interface", text)
    supervisor.files_read.clear()
    supervisor.start(coordinator)
    meeting_address = supervisor.expect(Listening).address
    checks_on_a_gpu = point.target and point.device.startswith("cuda")
    uses_gpu = {
        "agent": True,
        # A worker or an environment may want the GPU for itself.
        "observer": point.is_local or bool(point.worker or point.env or checks_on_a_gpu),
        "learner": point.trains_for_real,
    }
    for name, role in point.roles.items():
        if role == "coordinator":
            continue
        spec = FollowerSpec(
            role=role,
            name=name,
            rank=ranks[name],
            timeout_s=options.timeout_s,
            uses_gpu=uses_gpu[role],
            members=list(ranks),
            address=supervisor.address_of(ranks[name]),
            transport=job.transport,
            coordinator=meeting_address,
            clock_skew_s=options.clock_skew_s,
            runs_users_code=any((point.has_own_model, point.worker, point.env, point.example)),
        )
        supervisor.start(spec)
    supervisor.expect_measurement(options.timeout_s)
    supervisor.end_group()


def time_forward(
    supervisor: Supervisor, point: Point, options: Options, folder: RunFolder, sizes: list[int]
) -> None:
    spec = TimerSpec(
        name="agent",
        rank=0,
        timeout_s=options.timeout_s,
        uses_gpu=True,
        job=Job(
            point=point,
            transport=point.transport,
            model_args=options.model_args,
            run_id=str(folder.path.resolve()),
        ),
        sizes=sizes,
        folder=str(folder.path.resolve()),
    )
    supervisor.start(spec)
    supervisor.expect(Done)
    supervisor.end_group()
