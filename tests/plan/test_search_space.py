import os
from pathlib import Path

import pytest

from bench.plan.config import point_to_yaml
from bench.plan.search_space import Space
from bench.plan.sweep import make_plan
from bench.store.curve import Curve

STEPPED = Curve("stepped", [1, 32, 33, 64], [3500, 3800, 6200, 7500])


def space_of(free=("max_batch", "max_wait_ms", "overlap"), **flags):
    plan = make_plan({name: str(value) for name, value in flags.items()})
    return Space(plan.points, plan.swept, free, plan.options)


def test_batches_are_parts_of_the_supply_or_end_before_a_step():
    space = space_of(observers=3, in_flight=13)
    limits = {point.batch_limit() for point in space.along(space.given[0], "max_batch", STEPPED)}
    assert {32, 20, 13, 1} <= limits and max(limits) < 39


def test_no_batch_is_smaller_than_a_request():
    space = space_of(observers=4, states_per_request=5)
    limits = {point.batch_limit() for point in space.along(space.given[0], "max_batch", STEPPED)}
    assert limits == {5, 10, 15}


def test_advice_may_change_only_what_is_searched():
    space = space_of(free=("overlap",), observers="2,4", max_wait_ms=3)
    advice = {"max_wait_ms": 0, "precision": "fp16", "in_flight": 8, "overlap": True}
    moved = space.moved(space.given[0], advice | {"observers": 4})
    assert (moved.max_wait_ms, moved.precision, moved.in_flight) == (3, "fp32", 1)
    assert (moved.overlap, moved.observers, moved.world_size) == (True, 4, 6)
    assert space.moved(space.given[0], {"observers": 16}).observers == 2


def test_one_setting_has_one_form():
    space = space_of(transport="shm,local", observers=4)
    served, local = space.given
    assert space.moved(served, {"max_batch": 100}) == served
    assert space.moved(served, {"max_batch": 2, "overlap": True}).max_batch is None
    assert space.moved(local, {"max_wait_ms": 0, "max_batch": 2}) == local


@pytest.mark.parametrize("folder", ["plain", "a, b: #c \u00e9"])
def test_a_written_point_reads_back_from_any_directory(tmp_path, monkeypatch, folder):
    home = tmp_path / folder
    (home / "pkg").mkdir(parents=True)
    for name in ("pkg/net.py", "play.py", "gpu.yaml", "best.pt"):
        (home / name).touch()
    flags = {
        "model": "pkg.net:make",
        "worker": "play.py:play",
        "device": "sim:gpu.yaml",
        "state_size": "2048-12-12",
        "max_wait_ms": "0.00001",
        "model_args": '{"path": "best.pt", "dot": ".", "lr": "1e-3", "off": "no", "n": [1e-05]}',
    }
    plan = make_plan(flags)
    Path("best.yaml").write_text(point_to_yaml(plan.points[0], plan.options, home))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = make_plan({"config": os.path.join("..", "best.yaml")})
    absolute = {
        "model": f"{home}/pkg/net.py:make",
        "worker": f"{home}/play.py:play",
        "device": f"sim:{home}/gpu.yaml",
    }
    assert [vars(point) for point in again.points] == [vars(plan.points[0]) | absolute]
    assert again.options.model_args == plan.options.model_args | {"path": f"{home}/best.pt"}
