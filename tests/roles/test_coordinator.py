import threading
import time
from pathlib import Path

from bench.analysis.metrics.summary import summarise
from bench.analysis.read.group import read_group
from bench.plan.sweep import make_plan
from bench.roles.activity import SetUp
from bench.roles.agent import Agent
from bench.roles.coordinator import Coordinator
from bench.roles.job import Job
from bench.roles.observer import Observer


class Threads:
    """Control without torch RPC, which the roles must not depend on."""

    def __init__(self, point):
        self.members = {
            name: Observer(time.perf_counter_ns, SetUp(Path())) for name in point.observer_names
        }
        self.members["agent"] = Agent(time.perf_counter_ns, SetUp(Path()), "127.0.0.1")
        for member in self.members.values():
            threading.Thread(target=member.work, daemon=True).start()

    def call(self, name, method, *args):
        return self.members[name].submit(method, args)


def test_a_whole_point_in_one_process():
    flags = {"observers": "2", "episodes": "3", "steps": "4", "warmup_s": "0", "device": "cpu"}
    point = make_plan(flags).points[0]
    job = Job(point=point, transport="tcp")
    group = Coordinator(Threads(point), "127.0.0.1").measure(job, 0, ("127.0.0.1", 0))
    assert summarise(read_group(group, point, Path())).requests == 24
