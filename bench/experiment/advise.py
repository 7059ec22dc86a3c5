"""`advise`: measure one workload with and without a server."""

from dataclasses import replace

from bench.errors import BadInput
from bench.experiment import launch
from bench.experiment.launch import Flags
from bench.experiment.session import Session
from bench.plan import alternatives
from bench.plan.curve import read_curves
from bench.plan.settings import Point
from bench.processes.messages import Host
from bench.processes.supervisor.supervisor import Supervisor


def begin(supervisor: Supervisor, flags: Flags) -> Session:
    given = launch.plan_for(supervisor, flags, alternatives.DEFAULTS)
    workload = alternatives.workload_of(given)
    curves = read_curves((workload,))
    hosts = launch.inspect_hosts(supervisor, replace(given, points=(workload,)))
    plan = alternatives.alternatives(given, _direct(workload, hosts), _on_cuda(workload, hosts))
    copy = launch.named_copy(plan.options, flags)
    return Session.begin(supervisor, "advise", plan, curves, hosts, copy)


def script(session: Session) -> None:
    """The points with graphs are our idea, so a model that cannot be captured is no failure."""
    graphed = [index for index, point in enumerate(session.run.plan.points) if point.cuda_graphs]
    missing, graphs_fail = session.run.missing(), False
    session.progress.expect(len(missing))
    for group in missing:
        if graphs_fail and group.point in graphed:
            continue
        try:
            session.measure_group(group)
        except BadInput as error:
            if group.point not in graphed:
                raise
            session.progress.warn(f"leaving out CUDA graphs: {error}")
            session.leave_out(graphed)
            graphs_fail = True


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
