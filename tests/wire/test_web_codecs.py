"""The messages of openpi and of the Open Inference Protocol: any bytes give values or an error."""

import contextlib
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from bench.errors import BadInput
from bench.wire import oip, openpi
from tests.target.servers import pack, unpack

NUMBERS = arrays.arrays(
    st.sampled_from([dtype for dtype in oip.DTYPES.values() if not dtype.hasobject]),
    arrays.array_shapes(min_dims=0, max_side=3),
)
KEYS = (
    "inputs outputs name shape datatype data parameters binary_data_size error id FP32 BYTES INT8"
)
JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.sampled_from(KEYS.split()),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=8,
)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found, expected)


@given(NUMBERS, st.text(), st.booleans())
def test_oip_carries_every_value_as_binary_and_as_json(array, text, is_binary):
    sent = {"a": array, "b": np.array([[text], [""]], object)}
    body, length = oip.encode("inputs", sent, sent if is_binary else ())
    found = oip.decode_request(body, length and str(length)).inputs
    for name in sent:
        assert_same(found[name], sent[name])


@given(NUMBERS, st.text())
def test_openpi_s_arrays_are_those_of_its_own_library(array, text):
    theirs = unpack(openpi.encode({("a", "b"): array, ("c",): text}))
    assert_same(theirs["a"]["b"], array)
    ours = openpi.decode(pack(theirs))
    assert_same(ours["a", "b"], array)
    assert ours["c",] == text


@pytest.mark.parametrize(
    ("datatype", "data"), [("INT8", [300]), ("INT64", [1.5]), ("FP32", ["1"]), ("UINT64", [-1])]
)
def test_json_that_a_datatype_cannot_hold_is_refused(datatype, data):
    message = {"inputs": [{"name": "a", "datatype": datatype, "shape": [1], "data": data}]}
    with pytest.raises(BadInput):
        oip.decode_request(json.dumps(message).encode(), None)


def decode_in_every_way(data, length=None):
    """How many of the decoders took it."""
    taken = 0
    for decode in (
        openpi.decode,
        oip.decode_metadata,
        lambda body: oip.decode_request(body, length),
        lambda body: oip.decode_reply(body, length),
    ):
        with contextlib.suppress(BadInput):
            decode(data)
            taken += 1
    return taken


@given(JUNK, JUNK, JUNK, JUNK)
def test_wrong_types_give_only_bad_input(first, second, third, fourth):
    tensor = {"name": "a", "datatype": "FP32", "shape": [1], "data": [1]}
    for change in ({"data": first}, {"shape": second}, {"parameters": third}, {"datatype": fourth}):
        decode_in_every_way(json.dumps({"inputs": [tensor | change], "outputs": fourth}).encode())
        decode_in_every_way(json.dumps({"inputs": [tensor | change]}).encode())
    for marker in (b"__ndarray__", b"__npgeneric__"):
        array = {marker: True, b"data": bytes(4), b"dtype": "<f4", b"shape": [1]}
        for change in ({b"data": first}, {b"shape": second}, {b"dtype": third}):
            decode_in_every_way(pack({"a": array | change, "b": fourth}))


def test_damaged_messages_give_values_or_bad_input():
    rng, sent = random.Random(0), {"a": np.ones((2, 2), "f4"), "b": np.array(["text"], object)}
    whole = [
        (pack({"a": sent["a"], "b": {"c": "text", "d": [[1, 2.5]]}}), None),
        oip.encode("inputs", sent, sent),
        oip.encode("outputs", sent, ()),
    ]
    taken = []
    for body, length in rng.choices(whole, k=6000):
        data = bytearray(body)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        taken.append(decode_in_every_way(bytes(data), length and str(length)))
    assert 0.05 < np.mean(np.array(taken) > 0) < 0.95
    assert not decode_in_every_way(b"\x91" * 100_000) and not decode_in_every_way(b"[" * 100_000)
