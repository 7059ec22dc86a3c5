"""What the hosts allow, decided before anything starts."""

import pytest

from bench.errors import BadInput
from bench.plan.sweep import make_plan
from bench.processes.messages import Host
from bench.processes.supervisor.preflight import check_point, choose_wire


def host(**differences):
    usual = dict.fromkeys(("torch_problem", "rpc_problem", "cuda"))
    usual |= {"name": "a", "host_id": "a", "platform": "linux", "torch": "2", "gpus": 0}
    usual |= {"has_cuda_toolkit": False, "file_limit": 8192, "missing_files": []}
    return Host(**usual | differences)


def test_rpc_takes_its_tcp_wire_where_open_files_are_few():
    plan = make_plan({"observers": "8"})
    assert choose_wire(plan, [host()]) == "rpc_shm"
    assert choose_wire(plan, [host(file_limit=256)]) == "rpc_tcp"
    with pytest.raises(BadInput, match=r"allows 20; raise `ulimit -Hn`"):
        check_point(plan.points[0], "rpc_tcp", [host(file_limit=20)], None)


@pytest.mark.parametrize(
    ("platform", "remedy"), [("linux", "use --transport shm"), ("win32", "run it on Linux")]
)
def test_without_rpc_the_remedy_is_one_that_the_host_has(platform, remedy):
    lacking = host(platform=platform, rpc_problem="its torch has no RPC")
    with pytest.raises(BadInput, match=f"has no RPC; {remedy}$"):
        check_point(make_plan({}).points[0], "rpc_tcp", [lacking], None)
