"""No value of a state or a reply changes or vanishes on its way."""

import collections
import pickle
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from bench.errors import BadInput, RunFailed
from bench.wire.casting import cast
from bench.wire.layout import Layout
from tests.serving_in_process import MODELS, Served
from tests.users_models import Move, Position

F, U = np.zeros(2, np.float32), np.zeros(2, np.uint8)
NESTED = {"arm": {"joints": (F, U), "spare": None}, "goal": F}
NUMBERS = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes()
NUMBERS |= arrays.floating_dtypes()


def through(example, state):
    layout = Layout.of(example)
    return layout.decode(layout.encoder_of_one()(state))[0]


@given(arrays.arrays(NUMBERS, st.integers(1, 2)), NUMBERS)
def test_a_cast_is_exact_or_rounds_a_float_or_is_refused(array, dtype):
    with np.errstate(all="ignore"):
        plain = array.astype(dtype).tolist()
    pairs = list(zip(array.tolist(), plain))  # Python compares any two numbers exactly
    if array.dtype.kind == dtype.kind == "f":
        fits = all(np.isfinite(before) == np.isfinite(after) for before, after in pairs)
    else:
        fits = all(before == after for before, after in pairs)
    if fits:
        np.testing.assert_array_equal(cast(array, dtype, "it"), plain)
    else:
        with pytest.raises(BadInput, match="cannot hold"):
            cast(array, dtype, "it")


@pytest.mark.parametrize(
    ("example", "state", "cause"),
    [
        (F, [123456789, 0], "123456789, which float32 cannot hold"),
        (np.zeros(1), [2**53 + 1], "float64 cannot hold"),
        (np.zeros(1), [2**70], "float64 cannot hold"),
        (F, np.array([1e300, 0]), "1e.300, which float32"),
        (U, [np.nan, 1], "nan, which uint8"),
        (np.zeros(2, bool), [2, 0], "2, which bool"),
        (F, [1j, 0], "complex128"),
        (F, np.ma.masked_array([1, 2], [0, 1]), "mask would be lost"),
        (np.zeros((1, 2)), [np.ma.masked_array([1, 2], [0, 1])], "mask would be lost"),
        (np.zeros((2, 2)), [[1], [1, 2]], "cannot be read as an array"),
        ((F, U), (F, U, F), "has 3 items, where 2 are due"),
        ((F, U), None, "must be a tuple of 2, but is NoneType"),
        ((F, U), {0: F, 1: U}, "must be a tuple of 2, but is dict"),
        ((F, U), (F, [0.5, 1]), "the state's item 1 has the value 0.5"),
        (Position(F, U), Move(F, U), r"must be Position\('board', 'legal'\)"),
        ({"goal": F}, F, "must be a dict of"),
        (NESTED, NESTED | {"more": F}, "'more' is unknown"),
        (NESTED, NESTED | {"arm": NESTED["arm"] | {"more": F}}, "'arm.more' is unknown"),
        (NESTED, NESTED | {"arm": {"joints": (F, U, F), "spare": None}}, "'arm.joints' has 3"),
        (NESTED, NESTED | {"arm": {"joints": (F,), "spare": None}}, "'arm.joints' has 1"),
        (NESTED, NESTED | {"arm": {"joints": (F, U), "spare": F}}, "'arm.spare' must be None"),
        (NESTED, NESTED | {"arm": collections.defaultdict(int)}, "'arm.joints' is missing"),
    ],
)
def test_a_state_that_would_change_is_refused(example, state, cause):
    with pytest.raises(BadInput, match=cause):
        through(example, state)


@pytest.mark.parametrize(
    "state",
    [
        torch.tensor([1.5, -2], requires_grad=True),
        torch.tensor([1.5, -2], dtype=torch.bfloat16),
        [torch.tensor(1.5, requires_grad=True), torch.tensor(-2)],
        np.array([1.5 + 1e-12, -2]),
        np.array([1.5, -2], ">f4"),
        np.ma.masked_array([1.5, -2]),
    ],
    ids=["grad", "bfloat16", "list", "rounded", "big-endian", "nothing masked"],
)
def test_any_array_of_the_right_values_is_a_state(state):
    assert through(torch.zeros(2, requires_grad=True), state).tolist() == [1.5, -2]


def test_a_state_must_fit_the_precision_that_it_runs_in():
    served = Served(f"{MODELS}:positional", precision="fp16")
    assert served.infer(([np.inf, 1, 2, 60_000], np.zeros(4))).tolist() == [np.inf, 1, 2, 60_000]
    with pytest.raises(BadInput, match=r"70000\.0, which float16 cannot hold"):
        served.infer((np.full(4, 70_000), np.zeros(4)))


def test_named_tuples_reach_the_model_and_come_back():
    served = Served(f"{MODELS}:named_tuples")
    reply = served.infer(([1, 5, 3, 9], [1, 1, 1, 0]))
    assert type(reply).__name__ == "Move" and reply.action == 1
    assert (reply.best.values, reply.best.indices) == (9, 3)


def test_a_named_tuple_needs_no_import_where_it_arrives(monkeypatch):
    packed = pickle.dumps(Layout.of(Position(F, U)))
    assert type(pickle.loads(packed).decode(bytes(12))[0]) is Position
    monkeypatch.delitem(sys.modules, Position.__module__)
    reply = pickle.loads(pickle.dumps(pickle.loads(packed).decode(bytes(12))[0]))
    assert reply.legal.tolist() == [0, 0] and Position.__module__ not in sys.modules


def test_a_dtype_that_follows_the_values_is_found_at_start_up():
    assert Served(f"{MODELS}:rectifier").infer([-2.75, 0, 0, 0]) == 2.75


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (101, "0.5, which int64 cannot hold.*one dtype"),
        (102, r"returned shape \(1, 1\)"),
        (103, "'more' is unknown"),
    ],
)
def test_a_reply_that_differs_from_the_dry_run_is_never_cut_to_fit(command, cause):
    served = Served(f"{MODELS}:changing_reply")
    assert served.infer([100, 0, 0, 0]) == {"action": 7}  # another dtype, but the same value
    with pytest.raises((BadInput, RunFailed), match=cause):
        served.infer([command, 0, 0, 0])
