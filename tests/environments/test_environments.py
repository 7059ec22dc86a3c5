import shutil
from pathlib import Path

import numpy as np
import pytest

from bench.errors import BadInput
from bench.plan.sweep import make_plan
from tests.launching import QUICK
from tests.serving_in_process import ENVS, MODELS, Served

pytest.importorskip("gymnasium")


@pytest.mark.parametrize(
    ("env", "model", "state"),
    [
        ("two_choices", "net", "float32[4]"),
        (
            "nested",
            "for_nested_env",
            "arm.angle: float32[4], arm.speed: float32[4], goal: float32[4]",
        ),
        ("pair", "for_tuple_env", "0: float32[4], 1: int64[]"),
        ("Pair-v0", "for_tuple_env", "0: float32[4], 1: int64[]"),
        ("mission", "for_channels_first", "uint8[3, 7, 7]"),
    ],
)
def test_an_observation_reaches_the_model(env, model, state):
    served = Served(f"{MODELS}:{model}", env=f"{ENVS}:{env}")
    assert served.state == state and len(served.play(5)) == 5


def test_a_mask_that_the_environment_lacks_is_not_asked_of_a_client():
    example = {"observation": np.zeros(4, np.float32), "action_mask": np.ones(3, bool)}
    served = Served.of(lambda **state: state["action_mask"] * [1, 3, 2], example, env=f"{ENVS}:Env")
    assert served.client(np.zeros(4)) == 1 and "`action_mask` stays" in served.remarks["note"]


def test_a_doubt_about_which_output_acts_is_named():
    served = Served.of(lambda x: {"q": x[:, :3], "logits": x[:, 1:]}, None, env=f"{ENVS}:Env")
    assert "from the output `q`, but could also be `logits`" in served.remarks["note"]


def test_a_model_of_one_flat_input_gets_a_tuple_flattened():
    served = Served(f"{MODELS}:for_flattened_tuple_env", env=f"{ENVS}:pair")
    (states, _), *_ = served.play(2)
    assert sorted(states[0][4:]) == [0, 0, 0, 0, 1]


def test_channels_are_moved_and_not_just_reshaped():
    frames = [
        Served(model, env=f"{ENVS}:mission").play(1)[0][0][0]
        for model in ("tower", f"{MODELS}:for_channels_first")
    ]
    assert np.array_equal(frames[0].transpose(2, 0, 1), frames[1])


@pytest.mark.parametrize("model", ["mlp", "tower", "noop"])
@pytest.mark.parametrize("env", ["steering", "dials", "buttons", "mission"])
def test_the_built_in_models_act_in_every_space(model, env):
    served = Served(model, env=f"{ENVS}:{env}", nlayers=1)
    assert len(served.play(5)) == 5  # the environment checks each action


def test_the_tower_convolves_over_frames_whose_channels_are_last():
    last = Served("tower", env=f"{ENVS}:mission").opened
    assert (
        last.model.parameters
        == Served("tower", state_size="3-7-7", out_features=3, width=10).opened.model.parameters
    )


def test_a_state_is_carried_and_starts_again_with_each_episode():
    steps = Served(f"{MODELS}:counter", env=f"{ENVS}:two_choices").play(7)
    assert [states[0][1] for states, _ in steps] == [100, 102, 104, 100, 102, 104, 100]


def test_each_game_carries_its_own_lstm_state():
    first, second, _, again = Served(f"{MODELS}:lstm", env=f"{ENVS}:two_choices").play(4)
    for reply, state in zip(first[1], second[0], strict=True):
        assert np.any(reply["lstm_state"]) and state["done"] == 0
        assert np.array_equal(reply["lstm_state"], state["lstm_state"])
    assert not np.any(again[0][0]["lstm_state"])


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (f"{ENVS}:broken", r"OSError: no licence for the simulator"),
        (f"{ENVS}:absent", "no function called absent"),
        (f"{ENVS}:vector", "SyncVectorEnv; return one"),
        (f"{ENVS}:typing", "has the actions Text"),
        (f"{ENVS}:steering", r"observes uint8\[6, 6, 3\], but the model takes float32\[4\]"),
        ("absent_module:Game-v0", "has no module absent_module"),
        ("CartPool-v1", "Did you mean: `CartPole`"),
    ],
)
def test_a_failure_is_one_line(env, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        Served(f"{MODELS}:own_train", env=env)
    assert "\n" not in str(caught.value) and str(caught.value).startswith(f"--env {env}")


def test_a_config_finds_its_files_beside_it():
    Path("folder").mkdir()
    Path("folder/c.yaml").write_text("model: policy.zip\nenv: game.py:make")
    (point,) = make_plan({"config": "folder/c.yaml"}).points
    assert (point.model, point.env) == ("folder/policy.zip", "folder/game.py:make")


def test_text_is_left_out_with_a_note(measure):
    done = measure("--env", f"{ENVS}:mission", "--observers", 1, *QUICK)
    assert done.results()[0]["resolved"]["state"] == "uint8[147]"
    assert "does not get the observation's `mission`" in done.out


@pytest.mark.parametrize("env", ["games.py:wandering", "games:wandering", "games:Pair-v0"])
def test_files_are_found_in_the_directory_that_the_command_started_in(env, measure):
    shutil.copy(ENVS, "games.py")
    Path("net.py").write_text(
        "import os, torch\ndef make():\n    os.chdir('/')\n    return torch.nn.LazyLinear(3)"
    )
    words = ("--env", env, "--model", "net.py:make", "--transport", "local", "--in_flight", 2)
    assert measure(*words, "--observers", 1, *QUICK).results()[0]["requests"] == 20


@pytest.mark.soak
@pytest.mark.parametrize(
    ("module", "env", "state"),
    [
        ("ale_py", "ALE/Pong-v5", "uint8[210, 160, 3]"),
        ("minigrid", "MiniGrid-Empty-5x5-v0", "uint8[7, 7, 3]"),
    ],
)
def test_other_packages_ids_need_no_import(module, env, state, measure):
    pytest.importorskip(module)
    done = measure("--env", env, "--model", "tower", "--nlayers", 1, "--observers", 1, *QUICK)
    assert done.results()[0]["resolved"]["state"] == state
