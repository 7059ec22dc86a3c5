import contextlib
import json
import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bench.errors import BadInput
from bench.plan.curve import curve_to_yaml, read_curve
from bench.plan.model_args import for_the_call
from bench.plan.settings import SETTINGS, Options, Point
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


@pytest.mark.parametrize("null", ["null", "~", "Null"])
def test_null_is_the_default_for_every_setting(null):
    plan = plan_of("".join(f"{name}: {null}\n" for name in SETTINGS if name != "config"))
    assert plan.points == (Point(),) and plan.options == Options(config="own/c.yaml")


def test_null_may_be_one_value_of_a_sweep_and_is_text_when_quoted():
    plan = plan_of("max_batch: [null, 4]\nwidth: ~, 3\nout_features: 7\nenv: 'null'")
    assert [(p.max_batch, p.width) for p in plan.points] == [(None, 7), (None, 3), (4, 7), (4, 3)]
    assert plan.points[0].env == "null"


def test_model_args_take_merge_keys_infinity_and_hexadecimals():
    plan = plan_of(
        "model: n.py:f\nmodel_args:\n"
        "  actor: &net {width: 0xFF, clip: .inf, floor: -.inf, zip: 010, day: 2048-12-12}\n"
        "  critic: {<<: *net, width: 8}\n"
        "  separator: .\n"
        "  quoted: ['.inf', '0xFF']\n"
    )
    actor = {"width": 255, "clip": math.inf, "floor": -math.inf, "zip": 10, "day": "2048-12-12"}
    saved = json.loads(json.dumps(plan.options.model_args, allow_nan=False))
    assert for_the_call(saved) == {
        "actor": actor,
        "critic": actor | {"width": 8},
        "separator": ".",
        "quoted": [".inf", "0xFF"],
    }


@pytest.mark.parametrize(
    ("line", "meant"),
    [("rate: 1,500", "1500"), ("max_wait_ms: 0,5", "0.5"), ("steps: 2,500", "2500")],
)
def test_a_comma_that_may_be_part_of_a_number_is_named(line, meant):
    plan = plan_of(line)
    (warning,) = plan.warnings
    assert len(plan.points) == 2 and "line 1: The comma" in warning and meant in warning


@pytest.mark.parametrize("line", ["observers: 2,4", "rate: 1, 500", "rate: [1,500]", "batch: 0,1"])
def test_a_clear_sweep_gets_no_warning(line):
    assert not plan_of(line).warnings


def test_a_thousands_comma_that_makes_a_bad_value_is_named():
    for read in (lambda: plan_of("rate: 1,000"), lambda: make_plan({"rate": "1,000"})):
        with pytest.raises(BadInput, match=r"The comma .* one number is written 1000"):
            read()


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
