"""A stable-baselines3 model is served as its own `predict` answers."""

import json
import re
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from bench.errors import BadInput
from bench.models.source import Given
from bench.server.sb3_models import factory_of
from tests.serving_in_process import ENVS, MODELS, Served

pytest.importorskip("sb3_contrib")
from tests import users_envs
from tests.sb3_models import ALGORITHMS, ROOMS, Trained, room_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAMES = ("PPO", "A2C", "SAC", "TD3", "DQN", "MaskablePPO", "RecurrentPPO")
# Each algorithm, and each kind of observation both with and without VecNormalize.
QUICK = {
    ("PPO", "image", True),
    ("A2C", "dict", False),
    ("SAC", "dict", True),
    ("TD3", "box", False),
    ("DQN", "image", False),
    ("MaskablePPO", "dict", True),
    ("RecurrentPPO", "box", True),
}
TABLE = [
    pytest.param(*row, marks=() if row in QUICK else pytest.mark.soak)
    for row in [(n, room, norm) for n in NAMES for room in ROOMS for norm in (False, True)]
    + [(name, "box", True) for name in ALGORITHMS if name not in NAMES]
]


def assert_same_distribution(ours, theirs):
    ours, theirs = (np.reshape(each, (len(each), -1)) for each in (ours, theirs))
    for column, due in zip(ours.T, theirs.T, strict=True):
        assert stats.ks_2samp(column.round(5), due.round(5), method="asymp").pvalue > 1e-4


@pytest.mark.parametrize(("name", "room", "is_normalised"), TABLE)
def test_served_actions_are_those_of_predict(name, room, is_normalised):
    trained = Trained(name, room, is_normalised)
    served = Served("policy.zip", trained.model_args)
    assert not served.remarks
    env, memory, actions = trained.make_env(), None, set()
    state, (observation, _), is_new = served.infer.example, env.reset(seed=1), True
    for _ in range(25):
        due, memory = trained.predict(observation, env, memory, is_new)
        reply = served.infer(trained.state(state, observation, env, is_new))
        if memory is not None:
            np.testing.assert_allclose(reply["state"], np.array(memory)[:, :, 0], atol=1e-5)
            state["state"], reply = reply["state"], reply["action"]
        np.testing.assert_allclose(reply, due, atol=1e-5)
        actions.add(reply.tobytes())
        observation, _, is_new, _, _ = env.step(due)
        observation = env.reset()[0] if is_new else observation
    assert len(actions) > 1  # or any constant would have passed

    sampling = Served(
        "policy.zip", trained.model_args | {"deterministic": False}, states_per_request=50
    )
    assert not sampling.remarks
    states = [trained.state(served.infer.example, observation, env, True)] * 50
    ours = [reply for _ in range(8) for reply in sampling.infer.many(states)]
    theirs = [trained.predict(observation, env, deterministic=False)[0] for _ in range(400)]
    assert_same_distribution([r["action"] for r in ours] if memory is not None else ours, theirs)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_each_state_gets_gsde_noise_of_the_trained_size(name):
    trained = Trained(name, "box", use_sde=True)
    actor = getattr(trained.model.policy, "actor", trained.model.policy)
    actor.log_std.data.fill_(-3)  # far from where it starts
    trained.model.save("policy.zip")
    served = Served("policy.zip", trained.model_args | {"deterministic": False})
    observation, theirs = trained.make_env().reset(seed=0)[0], []
    for _ in range(400):
        trained.model.policy.reset_noise()
        theirs.append(trained.predict(observation, deterministic=False)[0])
    batches = np.array([served.infer.many([observation] * 4) for _ in range(100)])
    assert_same_distribution(batches.reshape(400, -1), theirs)
    assert len(np.unique(batches[0], axis=0)) == 4 and not served.remarks


def test_dqn_explores_for_each_state_on_its_own():
    trained = Trained("DQN", "box")
    trained.model.exploration_rate = 0.3
    trained.model.save("policy.zip")
    served = Served("policy.zip", trained.model_args | {"deterministic": False})
    observation = trained.make_env().reset(seed=0)[0]
    others = np.array([served.infer.many([observation] * 4) for _ in range(500)])
    others = others != trained.predict(observation)[0]
    assert others.mean() == pytest.approx(0.3 * 4 / 5, abs=0.03)
    assert others.any(1).mean() == pytest.approx(1 - (1 - 0.3 * 4 / 5) ** 4, abs=0.07)


@pytest.mark.parametrize("name", ["MaskablePPO", "RecurrentPPO"])
def test_an_environment_gives_masks_and_episode_starts(name):
    trained = Trained(name, "dict", is_normalised=True)
    served = Served("policy.zip", trained.model_args, env=room_for(name, "dict"))
    steps, memory = served.play(8), None  # the room insists on a legal action
    assert not served.remarks
    for number, ((state, *_), (reply, *_)) in enumerate(steps):
        if name == "MaskablePPO":
            assert state["action_masks"].sum() == 2 and state["action_masks"][reply]
        else:
            assert state["episode_start"] == (number % 5 == 0)
            due, memory = trained.predict(state["observation"], None, memory, number % 5 == 0)
            np.testing.assert_allclose(reply["action"], due, atol=1e-5)
    with pytest.raises(BadInput, match="'observation' is missing"):
        served.client(trained.make_env().reset()[0])


def test_the_remedies_for_unknown_statistics_can_be_followed():
    trained = Trained("PPO", "box", is_normalised=True)
    Path("statistics").mkdir()
    Path("vecnormalize.pkl").rename("statistics/env.pkl")
    text = Served("policy.zip", {"deterministic": True}).remarks["refusal"]
    assert text.startswith("policy.zip was trained under VecNormalize")
    applying, declining = (
        json.loads(shlex.split(each)[0]) for each in re.findall(r"--model_args ('.*?')", text)
    )
    assert applying == {"deterministic": True, "vecnormalize": "statistics/env.pkl"}
    observation = trained.make_env().reset(seed=0)[0]
    due, normalised = trained.predict(observation)[0], trained.wrapper.normalize_obs(observation)
    for arguments, state in ((applying, observation), (declining, normalised)):
        served = Served("policy.zip", arguments)
        assert not served.remarks and served.infer(state) == pytest.approx(due, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "is_normalised", "file", "level"),
    [
        ("PPO", False, None, None),
        ("PPO", False, "old/vec_normalize.pkl", "refusal"),
        ("PPO", True, None, "refusal"),
        ("TD3", True, "vecnormalize.pkl", "refusal"),
        ("TD3", True, None, "warning"),
    ],
)
def test_statistics_are_never_guessed(name, is_normalised, file, level):
    Trained(name, "box", is_normalised)
    Path("vecnormalize.pkl").unlink(missing_ok=True)
    Path("old").mkdir()
    Path(file or "old/rewards.pkl").touch()
    assert list(Served("policy.zip").remarks) == ([level] if level else [])


def served_live(model):
    return Served(f"{MODELS}:net", given=Given(factory_of(model)))


def test_a_live_model_that_has_lost_its_environment_may_have_lost_its_statistics():
    assert not served_live(Trained("SAC", "box").model).remarks
    assert "cannot show" in served_live(ALGORITHMS["SAC"].load("policy.zip")).remarks["warning"]


@pytest.mark.parametrize("method", ["predict", "_normalize_obs", "reset"])
def test_a_subclass_is_refused_only_if_it_answers_in_its_own_way(method):
    trained = Trained("PPO", "box", is_normalised=True)
    changed = trained.model.policy if method == "predict" else trained.wrapper
    changed.__class__ = type("Own", (type(changed),), {method: lambda *args: 0})
    trained.model.policy_class = type(trained.model.policy)
    refusal = served_live(trained.model).remarks.get("refusal", "")
    assert (f"Own has its own `{method}`" in refusal) == (method != "reset")


def test_workers_that_normalise_may_send_fractions_for_a_space_of_integers():
    from gymnasium.spaces import Box

    model = ALGORITHMS["PPO"](
        "MlpPolicy", users_envs.Env(Box(0, 9, (3,), np.int64), users_envs.BOX)
    )
    model.save("policy.zip")
    state = np.array([-1.6, 0.5, 0.2])
    reply = Served("policy.zip", {"vecnormalize": False}).infer(state)
    assert reply == pytest.approx(model.predict(state, deterministic=True)[0], abs=1e-6)


def test_statistics_of_rewards_alone_change_nothing():
    trained = Trained("PPO", "box", is_normalised=True, norm_obs=False)
    observation = trained.make_env().reset(seed=0)[0]
    reply = Served("policy.zip", trained.model_args).infer(observation)
    assert reply == pytest.approx(
        trained.model.predict(observation, deterministic=True)[0], abs=1e-5
    )


def test_a_method_and_a_reduced_precision_get_normalised_observations():
    trained = Trained("PPO", "box", is_normalised=True)
    observation = trained.make_env().reset(seed=0)[0]
    normalised = torch.tensor(trained.wrapper.normalize_obs(observation))[None]
    served = Served("policy.zip", trained.model_args, model_method="predict_values")
    due = trained.model.policy.predict_values(normalised).item()
    assert served.infer(observation) == pytest.approx([due], abs=1e-5)
    served = Served("policy.zip", trained.model_args, precision="bf16")
    assert served.infer(observation) == pytest.approx(trained.predict(observation)[0], abs=0.1)


def test_the_library_repairs_a_file_from_before_its_version_1_7():
    trained = Trained("PPO", "image")
    weights = trained.model.policy.state_dict()
    old = {k: v for k, v in weights.items() if not k.startswith(("pi_features", "vf_features"))}
    with zipfile.ZipFile("policy.zip") as saved, zipfile.ZipFile("old.zip", "w") as archive:
        archive.writestr("data", saved.read("data"))
        with archive.open("policy.pth", "w") as file:
            torch.save(old, file)
    observation = trained.make_env().reset(seed=0)[0]
    due = trained.predict(observation)[0]
    assert Served("old.zip").infer(observation) == pytest.approx(due, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"vecnormalize": True}, "give the file that VecNormalize.save wrote"),
        ({"vecnormalize": "absent.pkl"}, "cannot read VecNormalize's statistics absent.pkl"),
        ({"vecnormalize": "policy.zip"}, "cannot read VecNormalize's statistics"),
        ({"vecnormalize": "vecnormalize.pkl"}, r"of 'position' have shape \(3,\)"),
        ({"deterministic": "false"}, "give true or false"),
    ],
)
def test_arguments_that_cannot_be_right_are_refused(arguments, cause):
    Trained("PPO", "dict", is_normalised=True)
    Trained("PPO", "box")
    with pytest.raises(BadInput, match=cause):
        Served("policy.zip", arguments)


def test_a_network_that_cannot_be_unpickled_is_not_replaced_by_the_default(monkeypatch):
    Trained("PPO", "box")
    monkeypatch.delattr(torch.nn.modules.activation, "ELU")
    with pytest.raises(BadInput, match="policy_kwargs that cannot be unpickled"):
        Served("policy.zip", env=f"{ENVS}:box_room")
