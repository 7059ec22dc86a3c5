"""A user's model from code: any callable, any nesting, a method, a recurrent state."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bench
from bench.errors import BadInput
from bench.wire.layout import Layout
from tests import users_models
from tests.launching import USERS
from tests.serving_in_process import MODELS, Served
from tests.users_models import Position

A, B = np.arange(4, dtype=np.float32), np.ones(4, np.float32)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("one_dict", {"b": B, "a": A}),
        ("positional", (A, B)),
        ("one_tuple", (A, B)),
        ("with_numpy", {"a": A, "b": B}),
    ],
)
def test_a_state_arrives_as_the_model_takes_it(name, state, overlap):
    served = Served(f"{MODELS}:{name}", overlap=overlap)
    assert served.infer(state).tolist() == [-1, 0, 1, 2]
    assert served.opened.model.parameters == (None if name == "with_numpy" else 0)


def test_a_named_tuple_of_numbers_keeps_its_names():
    served = Served.of(lambda state: state.board - state.legal, Position(1.0, 2.0))
    assert served.infer(Position(5.0, 3.0)) == 2


def test_a_tuple_of_plain_numbers_is_one_array():
    served = Served(f"{MODELS}:plain_numbers")
    assert served.state == "float64[3]" and served.infer((1, 2, 3)) == 6


def test_nesting_is_kept_in_and_out_and_none_keeps_its_place():
    served = Served(f"{MODELS}:nested")
    assert served.state == "arm.joints.0: float32[4], arm.joints.1: int64[], goal: float32[4]"
    states = [{"goal": B, "arm": {"joints": (A * i, i)}} for i in range(3)]
    for i, reply in enumerate(served.infer.many(states)):
        assert list(reply) == ["sum", "same"] and reply["same"] == (i,)
        assert reply["sum"][0].tolist() == (A * i + B).tolist() and reply["sum"][1] is None
    with pytest.raises(BadInput, match=r"'arm\.joints' is missing"):
        served.infer({"goal": B, "arm": {}})


def test_a_method_is_called_in_eval_mode_even_if_eval_raises():
    served = Served(f"{MODELS}:Agent", model_method="get_action_and_value", state_size=4)
    action, _, nothing, value = served.infer(A)
    assert action == users_models.net()(torch.from_numpy(A)).argmax() and nothing is None
    assert value != 0 and value == served.infer(A)[3]


def test_eval_may_return_nothing():
    assert Served(f"{MODELS}:own_train").infer(A).shape == (2,)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_lstm_has_the_batch_in_dimension_1(precision):
    served, rng = Served(f"{MODELS}:lstm", precision=precision), np.random.default_rng(0)
    x, h, c = (rng.random(shape, np.float32) for shape in [(3, 4), (2, 3, 6), (2, 3, 6)])
    states = [{"x": x[i], "lstm_state": (h[:, i], c[:, i]), "done": 0} for i in range(3)]
    x, h, c = map(torch.from_numpy, (x, h, c))
    _, expected = users_models.LstmAgent().get_action_and_value(x, (h, c), torch.zeros(3))
    for i, reply in enumerate(served.infer.many(states)):
        for found, due in zip(reply["lstm_state"], expected, strict=True):
            tolerance = 1e-5 if precision == "fp32" else 0.03
            np.testing.assert_allclose(found, due[:, i].detach(), atol=tolerance)


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("Agent", {}, "no forward.*--model_method.*get_action_and_value"),
        ("Agent", {"model_method": "act"}, "Agent has no such method"),
        ("other_names", {}, r"takes \(board, legal\).*mask"),
        ("batch_last", {}, r"'memory' must have the batch in dimension 0 or 1.*\(2, 2, 3\)"),
        ("returns_a_distribution", {}, "output is Normal"),
        ("with_numpy", {"compile": "aot"}, "--compile aot needs a torch module"),
        ("with_numpy", {"precision": "fp16"}, "--precision fp16 needs a torch module"),
    ],
)
def test_what_cannot_work_is_named(name, flags, cause):
    with pytest.raises(BadInput, match=cause):
        Served(f"{MODELS}:{name}", **flags)


def test_a_method_needs_a_model_of_one_s_own():
    with pytest.raises(BadInput, match="--model_method is for your own model"):
        Served(model_method="act")


def test_a_state_of_another_length_is_told_to_pad():
    with pytest.raises(BadInput, match=r"\(5, 2\).*\(9, 2\).*np\.pad"):
        Layout.of(np.zeros((9, 2))).encode([np.zeros((5, 2))])


def test_an_object_is_no_model_for_another_process():
    with pytest.raises(BadInput, match=r'Linear object.*model="FILE\.py:NAME"'):
        bench.run(model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("package", "imported", "has_init"),
    [("brain", "brain.layers", True), ("mind", ".layers", True), ("wits", ".layers", False)],
)
def test_a_file_in_a_package_imports_the_rest_of_it(package, imported, has_init, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    folder = Path("source", package)
    folder.mkdir(parents=True)
    if has_init:
        (folder / "__init__.py").touch()
    (folder / "layers.py").write_text("import torch\ndef head(): return torch.nn.Linear(4, 7)")
    (folder / f"{package}.py").write_text(f"from {imported} import head")
    assert Served(f"{folder}/{package}.py:head", state_size=4).infer(A).shape == (7,)


@pytest.mark.soak
def test_jax_is_served(measure):
    pytest.importorskip("jax")
    done = measure("--model", f"{MODELS}:with_jax", "--observers", 2, "--episodes", 1)
    assert done.results()[0]["resolved"]["reply"] == "difference: float32[4]"


def lengths(image, prompt):
    assert type(prompt) is list and all(type(text) is str for text in prompt)
    return np.array([len(text) for text in prompt]) + image[:, 0]


@pytest.mark.parametrize("prompt", ["", "pick up the 杯子\0 ", "é" * 2048, np.str_("go")])
def test_text_reaches_the_model_as_a_list_of_str(prompt):
    served = Served.of(lengths, {"image": A, "prompt": "an example"})
    assert served.state == "image: float32[4], prompt: text" and not served.remarks
    assert served.infer.example["prompt"] == "an example"
    states = [{"image": B, "prompt": prompt}, {"image": A, "prompt": "ab"}]
    assert served.infer.many(states) == [len(prompt) + 1, 2]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [("é" * 2049, "4,098 bytes of text"), (b"go", "must be a str"), ("\ud800", "no valid text")],
    ids=["long", "bytes", "surrogate"],
)
def test_text_that_does_not_fit_is_named(prompt, cause):
    with pytest.raises(BadInput, match=f"'prompt'.*{cause}"):
        Served.of(lengths, {"image": A, "prompt": "go"}).infer({"image": A, "prompt": prompt})


def test_a_model_that_pads_text_to_the_longest_of_its_batch_is_found_out():
    served = Served.of(lambda texts: np.full(len(texts), max(map(len, texts)), float), "go on")
    assert "other states in its batch" in served.remarks["refusal"]


def test_compiling_would_freeze_text():
    class Reads(torch.nn.Module):
        def forward(self, texts):
            return torch.tensor([len(text) for text in texts])

    assert Served.of(Reads(), "go").infer("stop") == 4
    with pytest.raises(BadInput, match="--compile aot cannot take a state with text"):
        Served.of(Reads(), "go", compile="aot")


def test_an_example_function_that_returns_a_model_too_is_named(measuring_command):
    pair = f"{USERS}:echo"
    printed = measuring_command("--model", pair, "--example", pair, code=2)
    assert "returns a model too, so give it as --model" in printed.err
