import contextlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bench.errors import BadInput
from bench.plan.curve import curve_to_yaml, read_curve
from bench.plan.sweep import make_plan
from bench.store.curve import Curve

CLEAN = "state_size: 2048-12-12\nthink_ms: 0.001\nbatch: [False, True]\nobservers: 3\n"


def plan_of(data, **flags):
    Path("own").mkdir(exist_ok=True)
    Path("own/c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return make_plan({"config": "own/c.yaml", **flags})


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\nstate-size: \"2048-12-12\"\nthink_ms: 1e-3 # c\nbatch: off, TRUE\nobservers: '3'",
        "state_size: 2048-12-12\nthink_ms: .001\nbatch:\n  - no\n  - y\nobservers: 3.0\n",
    ],
)
def test_files_as_people_save_them(data):
    flags = {"state_size": "2048-12-12", "think_ms": "0.001", "batch": "0,1", "observers": "3"}
    assert plan_of(data).points == make_plan(flags).points


def test_flags_beat_the_file_and_drop_their_alternatives():
    point = plan_of("observers: 3\nduration_s: 2\nseed: 4", world_size="7", steps="5").points[0]
    assert (point.observers, point.duration_s, point.steps, point.seed) == (5, None, 5, 4)


def test_paths_are_relative_to_the_file():
    Path("own").mkdir()
    Path("own/best.pt").touch()
    plan = plan_of(
        "model: n.py:f\ndevice: sim:d.yaml\nmodel_args: {file: best.pt, lr: 1e-3, tag: '7', on: no}"
    )
    assert (plan.points[0].model, plan.points[0].device) == ("own/n.py:f", "sim:own/d.yaml")
    assert plan.options.model_args == {"file": "own/best.pt", "lr": 0.001, "tag": "7", "on": False}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}x]\n" for i in range(9))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("seed: 1\nobservrs: 3", "line 2: unknown setting 'observrs'; did you mean observers"),
        ("seed: 1\nseed: 2", "line 2: the key seed is repeated"),
        ("max_batch: 1\nmax-batch: 2", "line 2: the key max_batch is repeated"),
        ("seed: 1\n\tsteps: 2", "line 2: YAML allows no tab"),
        ("seed:", "line 1: seed '': the value is empty"),
        ("# nothing", "is empty"),
        ("- seed", "key: value"),
        (BOMB, "100,000 values"),
        ("model_args: &a {x: *a}", "without end"),
        ("seed: " + "[" * 50_000, "20 levels"),
        ("#" * (1 << 21), "1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_cause(data, cause):
    with pytest.raises(BadInput, match=cause):
        plan_of(data)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    st.integers(0, len(CLEAN)),
    st.binary(max_size=6) | st.text("[]{}&*!:-,#'\"\n |>%a", max_size=8).map(str.encode),
)
def test_damage_gives_a_plan_or_a_clear_error(at, junk):
    with contextlib.suppress(BadInput):
        assert plan_of(CLEAN.encode()[:at] + junk + CLEAN.encode()[at:]).points


def test_a_curve_interpolates_and_survives_saving():
    curve = Curve("ä: b", [2, 4, 8], [10, 20, 60])
    assert [curve.cost_us(size) for size in (1, 3, 6, 8, 10)] == [10, 15, 40, 60, 80]
    Path("c.yaml").write_text(curve_to_yaml(curve))
    assert read_curve("c.yaml") == curve


def test_the_shipped_curve_is_the_published_one():
    curve = read_curve("rtx3090")
    assert curve.forward_us == [80, 81, 91, 94, 88, 162] and curve.sizes[-1] == 1024
