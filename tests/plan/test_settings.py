import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.errors import BadInput
from bench.plan.saved import restore_plan
from bench.plan.settings import SETTINGS, Options, Point
from bench.plan.sweep import Plan, make_plan
from bench.plan.values import FALSE, TRUE, to_text


def test_no_flags_give_the_defaults():
    assert make_plan({}) == Plan((Point(),), (), Options())


@pytest.mark.parametrize("word", TRUE + FALSE)
def test_booleans_in_any_case(word):
    for text in (word, word.upper(), word.title()):
        assert make_plan({"batch": text}).points[0].batch is (word in TRUE)


def test_swept_flags_give_their_product_in_order():
    plan = make_plan({"batch": "True,False", "world-size": "4,10"})
    assert plan.swept == ("world_size", "batch")
    assert [(p.observers, p.batch) for p in plan.points] == [
        *((2, True), (2, False), (8, True), (8, False))
    ]


def test_defaults_that_follow_other_settings():
    point = make_plan({"observers": "5", "agents": "2", "out_features": "7", "rate": "9"}).points[0]
    assert (point.world_size, point.width, point.in_flight) == (8, 7, 64)
    assert point.observers_of(1) == ["observer4", "observer6"]


def test_commas_in_a_shape_warn():
    plan = make_plan({"state_size": "10,20,10"})
    assert len(plan.points) == 3 and "10-20-10" in plan.warnings[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"world_size": "2"}, "at least one observer"),
        ({"world_size": "513"}, "512"),
        ({"steps": ""}, "empty"),
        ({"world_size": "4,,10"}, "empty"),
        ({"think_ms": "-1"}, "from 0"),
        ({"max_wait_ms": "nan"}, "finite"),
        ({"duration_s": "inf"}, "finite"),
        ({"steps": "1.5"}, "whole"),
        ({"world_size": "4", "observers": "2"}, "alternatives"),
        ({"duration_s": "1", "steps": "2"}, "alternatives"),
        ({"agents": "3", "observers": "2"}, "each agent needs"),
        ({"agents": "3", "device": "cpu+cpu"}, "2 devices"),
        ({"worker": "a.py:b", "rate": "5"}, "--rate"),
        ({"worker": "a.py:b", "in_flight": "2"}, "--in_flight"),
        ({"max_batch": "4,64", "states_per_request": "8"}, "at max_batch=4"),
        ({"cuda_graphs": "1", "device": "cpu"}, "needs a CUDA device"),
        ({"state_size": "99999-99999"}, "256 MiB"),
        ({"state_size": "9999-999", "in_flight": "99"}, "8 GiB"),
        ({"in_flight": "60000"}, "65,536"),
        ({"steps": "9999999"}, "20,000,000"),
        ({"seed": to_text(range(50)), "steps": to_text(range(1, 51))}, "2,500 points"),
        ({"model_args": "{}x"}, "JSON"),
        ({"wolrd_size": "4"}, "did you mean world_size"),
    ],
)
def test_bad_input_names_its_cause(flags, cause):
    with pytest.raises(BadInput, match=cause):
        make_plan(flags)


TEXTS = st.one_of(
    st.text(max_size=12),
    st.integers(-5, 70).map(str),
    st.floats().map(str),
    st.sampled_from(["true", "tcp", "local", "cuda:1", "3-4-5", "a.py:b", "4,6", "sim:x", "{}"]),
)


@given(st.dictionaries(st.sampled_from(sorted(set(SETTINGS) - {"config"})), TEXTS, max_size=3))
def test_any_text_is_refused_or_survives_saving(flags):
    try:
        plan = make_plan(flags)
    except BadInput:
        pass
    else:
        saved = [[asdict(point) for point in plan.points], plan.swept, asdict(plan.options)]
        restored = restore_plan(*json.loads(json.dumps(saved)), Path())
        assert (restored.points, restored.options) == (plan.points, plan.options)


def test_every_default_parses_back():
    for name, value in (asdict(Point()) | asdict(Options())).items():
        assert value is None or SETTINGS[name].read(to_text(value)) == value


def test_python_s_own_values_become_settings():
    arguments = to_text({"checkpoint": Path("best.pt"), "width": np.int64(3)})
    plan = make_plan({"model": "n.py:f", "model_args": arguments, "max_batch": to_text([None, 8])})
    assert plan.options.model_args == {"checkpoint": "best.pt", "width": 3}
    assert [point.max_batch for point in plan.points] == [None, 8]
    with pytest.raises(BadInput, match="cannot hold a set"):
        to_text({"ids": {1}})
