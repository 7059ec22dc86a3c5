"""Saved models, made here by the real libraries, answer as those libraries do."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.errors import BadInput
from bench.models.files import onnx_file
from bench.plan.engine import engine_spec
from bench.plan.settings import Point
from tests import users_models
from tests.launching import QUICK, errors_in
from tests.serving_in_process import ENVS, Served

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
STATES = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))
BATCH = torch.export.Dim("batch")


def save(name, is_fixed=False, states=STATES):
    net = users_models.net()
    if name in ("traced.pt", "scripted.pt") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if name == "traced.pt":
        torch.jit.trace(net, STATES).save(name)
    elif name == "scripted.pt":
        torch.jit.script(net).save(name)
    elif name == "pickled.pt":
        torch.save(net, name)
    elif name == "weights.pt":
        torch.save(net.state_dict(), name)
    elif name.endswith(".pt2"):
        sizes = None if is_fixed else ({0: BATCH},)
        torch.export.save(torch.export.export(net, (states,), dynamic_shapes=sizes), name)
    elif name.endswith(".onnx"):
        pytest.importorskip("onnx")
        pytest.importorskip("onnxruntime")
        axes = None if is_fixed else {"x": {0: "batch"}}
        torch.onnx.export(net, (states,), name, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return name


@pytest.mark.parametrize("name", ["traced.pt", "scripted.pt", "pickled.pt", "net.pt2", "net.onnx"])
def test_one_net_in_each_format(name):
    holds_shape = name not in ("scripted.pt", "pickled.pt")
    served = Served(save(name), **({} if holds_shape else {"state_size": 4}))
    assert served.state == "float32[4]"
    assert served.opened.model.parameters == (None if name == "net.onnx" else 58)
    expected = users_models.net()(STATES).detach()
    np.testing.assert_allclose(served.infer.many(STATES.numpy()), expected, atol=1e-6)
    np.testing.assert_allclose(served.infer(STATES[1].numpy()), expected[1], atol=1e-6)


@pytest.mark.parametrize("name", ["net.pt2", "net.onnx"])
def test_a_fixed_batch_of_one_runs_wherever_no_batch_is_larger(name):
    save(name, is_fixed=True, states=STATES[:1])
    with pytest.raises(BadInput, match=r"fixed batch size of 1.*set --max_batch 1, or export"):
        Served(name, observers=2, states_per_request=1)
    expected = users_models.net()(STATES).detach()
    for flags in ({"max_batch": 1}, {"batch": False}, {"observers": 1}, {"transport": "local"}):
        served = Served(name, **{"observers": 2, "states_per_request": 1, **flags})
        np.testing.assert_allclose(list(map(served.infer, STATES.numpy())), expected, atol=1e-6)
        assert not served.remarks


class Counting(torch.nn.Module):
    def forward(self, x, h, c):
        return x[:, :2], h + 1, c + 2


def save_counting(inputs, outputs):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    pytest.importorskip("gymnasium")
    zeros = [torch.zeros(1, 1, 3) for _ in "hc"]
    names = {"input_names": ["obs", *inputs], "output_names": ["logits", *outputs]}
    torch.onnx.export(Counting(), (STATES[:1], *zeros), "net.onnx", **names, dynamo=False)
    return Served("net.onnx", env=f"{ENVS}:two_choices", states_per_request=1)


@pytest.mark.parametrize(
    "names",
    [
        "h_in c_in h_out c_out",
        "h0 c0 hn cn",
        "h_0 c_0 h_n c_n",
        "h c next_h next_c",
        "prevHidden prevCell hidden cell",
        "state_in_0 state_in_1 state_out_0 state_out_1",
        "in_h in_c new_h new_c",
    ],
)
def test_an_onnx_file_s_recurrent_state_is_fed_back_under_the_usual_names(names):
    h, c, *outputs = names.split()
    served = save_counting([h, c], outputs)
    seen = [(states[0][h].max(), states[0][c].max()) for states, _ in served.play(4)]
    assert seen == [(0, 0), (1, 2), (2, 4), (0, 0)]  # an episode has three steps
    assert not served.remarks


def test_an_input_that_stays_constant_is_named():
    served = save_counting(["h_in", "goal"], ["h_out", "value"])
    assert "input `goal` stays at the example's value" in served.remarks["note"]


def test_onnx_runtime_is_told_that_fp32_is_no_tf32(monkeypatch):
    name, asked = save("net.onnx"), []
    import onnxruntime

    def session(path, options, providers, real=onnxruntime.InferenceSession):
        asked.extend(providers)
        return real(path, options, providers[1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    onnx_file.read(Path(name), engine_spec(Point()), torch.device("cuda:0"))
    assert asked[0] == ("CUDAExecutionProvider", {"device_id": 0, "use_tf32": 0})


class Recurrent(torch.nn.Module):
    def forward(self, x, memory):
        return {"action": x[:, :2].argmax(1), "memory": memory + x}


@pytest.mark.parametrize("by_name", [False, True])
def test_an_exported_program_says_where_its_batch_is(by_name):
    memory, sizes = torch.zeros(2, 3, 4), {"x": {0: BATCH}, "memory": {1: BATCH}}
    inputs = ((STATES,), {"memory": memory}) if by_name else ((STATES, memory),)
    torch.export.save(torch.export.export(Recurrent(), *inputs, dynamic_shapes=sizes), "net.pt2")
    served, x, memory = Served("net.pt2"), np.arange(4), np.ones((2, 4))
    reply = served.infer({"x": x, "memory": memory} if by_name else (x, memory))
    assert reply["memory"].tolist() == [[1, 2, 3, 4]] * 2
    pytest.importorskip("gymnasium")
    first, second = Served("net.pt2", env=f"{ENVS}:two_choices").play(2)
    assert np.array_equal(second[0][0]["memory" if by_name else 1], first[1][0]["memory"])


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("weights.pt", {}, "only weights.*load_state_dict"),
        ("scripted.pt", {}, r"fails on a batch of float32\[10, 20, 10\].*--state_size"),
        ("traced.pt", {"compile": "inductor"}, "cannot look into a TorchScript model"),
        ("fixed.pt2", {}, "fixed batch size.*dynamic_shapes"),
        ("fixed.onnx", {}, "fixed batch size.*dynamic_axes"),
        ("net.onnx", {"precision": "bf16"}, "needs a torch module"),
        ("traced.pt", {"model_args": {"width": 3}}, "takes none"),
    ],
)
def test_a_file_that_cannot_be_served_is_told_why(name, flags, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        Served(save(name, is_fixed=name.startswith("fixed")), **flags)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("suffix", [".zip", ".pt2", ".pt", ".onnx"])
def test_a_damaged_file_is_one_line(suffix, capfd):
    Path(f"net{suffix}").write_text("version https://example.com/large-files\n")
    with pytest.raises(BadInput, match=r"cannot be read as|pip install") as caught:
        Served(f"net{suffix}")
    assert "\n" not in str(caught.value) and not capfd.readouterr().err


def test_a_torch_without_torchscript_says_so(monkeypatch):
    name = save("traced.pt")
    monkeypatch.delattr(torch.jit, "load")
    with pytest.raises(BadInput, match=r"no longer reads; save the model with torch\.export"):
        Served(name)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BadInput, match="pip install stable-baselines3"):
        Served("policy.zip")


def test_a_missing_file_is_found_before_anything_starts(measuring_command):
    (error,) = errors_in(measuring_command("--model", "absent.onnx", code=2).err)
    assert "has no file absent.onnx" in error


def saved_policy(algorithm, policy, env, **options):
    library = pytest.importorskip("stable_baselines3")
    from bench.environments import stepping

    if algorithm not in ("PPO", "A2C"):
        options["buffer_size"] = 10
    model = getattr(library, algorithm)(policy, stepping.start(env, 0)[0], seed=0, **options)
    model.save("policy.zip")
    return model


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "options"),
    [
        ("PPO", "MlpPolicy", "Pendulum-v1", {}),
        ("PPO", "MlpPolicy", "Pendulum-v1", {"use_sde": True}),
        ("SAC", "MlpPolicy", "Pendulum-v1", {}),
        ("TD3", "MlpPolicy", "Pendulum-v1", {}),
        ("DQN", "MlpPolicy", "CartPole-v1", {}),
        ("A2C", "MlpPolicy", "FrozenLake-v1", {}),
        ("PPO", "MultiInputPolicy", f"{ENVS}:goal", {}),
        pytest.param("PPO", "CnnPolicy", f"{ENVS}:pong", {"n_steps": 64}, marks=pytest.mark.soak),
    ],
)
def test_a_stable_baselines3_policy_answers_as_predict_does(algorithm, policy, env, options):
    if policy == "CnnPolicy":
        pytest.importorskip("ale_py")
        pytest.importorskip("cv2")
    model = saved_policy(algorithm, policy, env, **options)
    for states, replies in Served("policy.zip", env=env).play(3):
        for state, reply in zip(states, replies, strict=True):
            np.testing.assert_allclose(
                reply, model.predict(state, deterministic=True)[0], atol=1e-5
            )


def test_a_stable_baselines3_policy_can_sample_or_give_its_values():
    saved_policy("PPO", "MlpPolicy", "Pendulum-v1")
    sampling = Served("policy.zip", {"deterministic": False})
    assert sampling.infer(np.ones(3)) != sampling.infer(np.ones(3))
    assert len(Served("policy.zip", model_method="forward").infer(np.ones(3))) == 3


def test_files_go_through_a_real_run(measure):
    pytest.importorskip("gymnasium")
    models = ",".join(save(name) for name in ("scripted.pt", "net.onnx"))
    done = measure("--model", models, "--env", "CartPole-v1", "--observers", 2, *QUICK)
    assert [result["resolved"]["reply"] for result in done.results()] == ["float32[2]"] * 2
