import time
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from bench.errors import BadInput
from bench.experiment import advise, other_ranks, run
from bench.output.report_json import to_content
from bench.plan.settings import Options
from bench.processes.supervisor import connections
from tests.launching import sim
from tests.sessions import open_supervisor

FLAGS = {"observers": "1", "steps": "5", "episodes": "1", "warmup_s": "0", "run_dir": "run"}


def test_a_script_chooses_each_point_from_the_last(supervisor, virtual, tmp_path):
    session = run.begin(supervisor, FLAGS | {"transport": "shm"})
    first = session.measure(session.run.plan.points[0])
    added = replace(first.settings, steps=first.requests * 2, device=sim(tmp_path, 1))
    assert session.measure(added).requests == 10
    again = session.measure(added)
    assert again.point == 2 and len(again.per_repeat.requests_per_s.values) == 2
    assert again.resolved.simulated and not first.resolved.simulated
    content = bench.load("run")
    assert content == to_content(session.report())
    assert content["swept"] == ["device", "steps"] and content["complete"]
    with pytest.raises(BadInput, match="needs a CUDA device"):
        session.measure(replace(added, cuda_graphs=True))
    assert bench.load("run") == content


def test_a_point_that_is_named_twice_is_measured_twice(supervisor, virtual):
    session = run.begin(supervisor, FLAGS | {"transport": "shm,shm"})
    assert [session.measure(point).point for point in session.run.plan.points] == [1, 2]


def test_advise_records_that_it_left_out_graphs(supervisor, virtual, monkeypatch):
    monkeypatch.setattr(advise.preflight, "on_cuda", lambda *args: True)
    monkeypatch.setattr("bench.experiment.session.check_plan", lambda *args: None)
    session, tried = advise.begin(supervisor, FLAGS | {"repeats": "1"}), []
    really_measure = session.measure_group

    def measure_group(group):
        tried.append(group.point)
        if session.run.plan.points[group.point].cuda_graphs:
            raise BadInput("the model cannot be captured")
        really_measure(group)

    monkeypatch.setattr(session, "measure_group", measure_group)
    advise.script(session)
    graphed = [i for i, point in enumerate(session.run.plan.points) if point.cuda_graphs]
    assert list(session.run.folder.read_header()["left_out"]) == graphed
    assert [index for index in tried if index in graphed] == graphed[:1]
    assert bench.load("run")["complete"]


@pytest.mark.soak
def test_heartbeats_go_on_during_a_long_analysis(monkeypatch, many_files):
    """The fork server is as impatient as torchrun's ranks are, and all descriptors are high."""
    start = connections.start_fork_server
    monkeypatch.setattr(connections, "start_fork_server", lambda needs_beats: start(True))
    with open_supervisor() as supervisor:
        session = run.begin(supervisor, FLAGS)
        result = session._analysis.result

        def slow(*args):
            time.sleep(7)
            return result(*args)

        monkeypatch.setattr(session._analysis, "result", slow)
        assert session.measure(session.run.plan.points[0]).requests == 5
        assert supervisor.inspect(Options(), [])


def test_other_ranks_take_the_timeout_from_wherever_rank_0_does(measure, virtual):
    Path("c.yaml").write_text("timeout_s: 300")
    assert other_ranks._timeout_of({}, None) == 60
    assert other_ranks._timeout_of({"config": "c.yaml"}, None) == 300
    assert other_ranks._timeout_of({"config": "c.yaml", "timeout_s": "5"}, None) == 5
    assert other_ranks._timeout_of({"config": "on_another_host.yaml"}, None) == 600
    measure("--observers", 1, "--steps", 5, "--timeout_s", 90)
    assert other_ranks._timeout_of({}, "run") == 90
