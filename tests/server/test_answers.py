"""A real `bench.Server` gives the model's own answers, or does not start."""

import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch

import bench
from tests.server import clients
from tests.serving_in_process import ENVS

pytestmark = pytest.mark.timeout(180)
EXAMPLE = np.zeros(4, np.float32)


def sampler():
    own = np.random.default_rng(0)

    def sample(states):
        size = len(states)
        return torch.rand(size), np.random.random(size), own.random(size)

    return sample


def test_servers_sample_alike_only_if_they_are_given_a_seed(shared_servers, serve):
    def draws(server):
        server.add("sampler", sampler(), example=EXAMPLE)
        clients = [server.client("sampler") for _ in range(2)]
        return np.array([infer(EXAMPLE) for infer in clients])

    seeded = []
    for _ in range(2):
        with bench.Server(seed=3, max_batch=1) as server:
            seeded.append(draws(server))
    fresh = [draws(server) for server in (shared_servers["shm"], shared_servers["tcp"])]
    shared_servers["tcp"].remove("sampler")
    # The second of those servers has two agents, each with one of the clients.
    assert np.array_equal(*seeded) and len(np.unique([seeded[0], *fresh])) == 18


def test_adding_a_model_does_not_make_the_others_repeat_their_draws(shared, serve):
    first, drawn = serve(sampler(), example=EXAMPLE), []
    for _ in range(2):
        drawn += [*first(EXAMPLE), *serve(sampler(), example=EXAMPLE)(EXAMPLE)]
        with pytest.raises(bench.BadInput):
            shared.add("refused", lambda states: states - states.mean(0))
    assert len(set(drawn)) == 12


def test_a_model_that_mixes_its_batch_is_served_only_as_the_refusal_says(serve):
    def centred(states):
        return states - states.mean(0)

    with pytest.raises(bench.BadInput, match=r"other states.*max_batch=1.*check=False") as caught:
        serve(centred, example=EXAMPLE)
    assert "--" not in str(caught.value)
    for remedy in ({"max_batch": 1}, {"check": False}):
        assert not serve(centred, example=EXAMPLE, **remedy)(EXAMPLE + 1).any()


def test_an_example_that_is_too_large_is_refused_before_it_is_copied():
    example = np.broadcast_to(np.float32(0), (1 << 20, 1 << 20))
    with pytest.raises(bench.BadInput, match=r"4,398,046,511,104 bytes.*one state"):
        bench.Server(torch.nn.Identity(), example=example)


def test_a_server_with_an_environment_takes_its_observations_and_gives_its_actions():
    pytest.importorskip("gymnasium")
    from gymnasium.spaces import flatten

    from tests.users_envs import pair

    torch.manual_seed(0)
    env, net = pair(), torch.nn.LazyLinear(3)
    observations = [env.reset(seed=seed)[0] for seed in range(20)]
    flat = np.array([flatten(env.observation_space, each) for each in observations], np.float32)
    expected = net(torch.from_numpy(flat)).argmax(1).tolist()
    assert len(set(expected)) > 1
    with bench.Server(net, env=f"{ENVS}:pair", states_per_request=20) as server:
        infer = server.client()
        assert infer.many(observations) == [infer(each) for each in observations] == expected
        stacked = tuple(np.array(column) for column in zip(*observations))
        assert infer.stacked(stacked).tolist() == expected
        server.add("old", net)
        assert infer.using("old").many(observations) == expected
        assert env.observation_space.contains(infer.example)
        assert env.action_space.contains(infer(infer.example))
        assert server.update(net) == 1
        with pytest.raises(bench.BadInput):
            infer((*observations[0], 1))
        arguments = (server.client(), observations[0], expected[0])
        worker = multiprocessing.get_context("spawn").Process(target=clients.act, args=arguments)
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0


def assert_predicts(infer, trained):
    env = trained.make_env()
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        np.testing.assert_allclose(infer(observation), trained.predict(observation)[0], atol=1e-4)


def test_a_live_stable_baselines3_model_is_served_and_updated_with_its_statistics(shared, serve):
    pytest.importorskip("sb3_contrib")
    from tests.sb3_models import Trained

    first, second = (Trained("PPO", "box", is_normalised=True, seed=seed) for seed in (0, 1))
    second.wrapper.obs_rms.mean += 30
    infer = serve(first.model)
    assert_predicts(infer, first)
    with pytest.raises(bench.BadInput, match=r"VecNormalize's mean.*model itself"):
        shared.update(second.model.policy.state_dict(), infer.name)
    second.model.policy.mlp_extractor.policy_net[1] = torch.nn.ReLU()
    with pytest.raises(bench.BadInput, match="is a ReLU, but the served one's is a ELU"):
        shared.update(second.model, infer.name)
    second.model.policy.mlp_extractor.policy_net[1] = torch.nn.ELU()
    assert_predicts(infer, first)
    assert shared.update(second.model, infer.name) == 1
    assert_predicts(infer, second)


def test_a_config_s_statistics_never_stand_in_for_a_live_model_s_own():
    pytest.importorskip("sb3_contrib")
    from tests.sb3_models import Trained

    trained = Trained("PPO", "box", is_normalised=True)
    trained.wrapper.obs_rms.mean += 30  # training has gone on since they were saved
    Path("best.yaml").write_text("model: policy.zip\nmodel_args: {vecnormalize: vecnormalize.pkl}")
    with pytest.raises(bench.BadInput, match=r"other statistics.*\{'vecnormalize': True\}"):
        bench.Server(trained.model, config="best.yaml")
    remedy = {"model_args": {"vecnormalize": True}}
    with bench.Server(trained.model, config="best.yaml", **remedy) as server:
        assert_predicts(server.client(), trained)


def test_an_image_policy_takes_frames_as_its_environment_gives_them(serve):
    pytest.importorskip("sb3_contrib")
    from tests.sb3_models import Trained

    trained = Trained("PPO", "image")
    infer = serve("policy.zip")
    assert_predicts(infer, trained)
    frames = np.array([trained.make_env().reset(seed=seed)[0] for seed in range(3)])
    np.testing.assert_allclose(infer.stacked(frames), list(map(infer, frames)), atol=1e-4)


def test_an_update_brings_the_exploration_rate_along(shared, serve):
    pytest.importorskip("sb3_contrib")
    from tests.sb3_models import Trained

    trained = Trained("DQN", "box")
    trained.model.exploration_rate = 1.0
    infer = serve(trained.model, model_args={"deterministic": False})
    assert len({int(infer(infer.example)) for _ in range(200)}) == 5
    trained.model.exploration_rate = 0.0
    shared.update(trained.model, infer.name)
    assert_predicts(infer, trained)


def test_one_nan_fails_only_its_own_call_to_a_stock_policy(serve):
    pytest.importorskip("sb3_contrib")
    from tests.sb3_models import Trained

    trained = Trained("PPO", "box")
    infer = serve("policy.zip")
    with pytest.raises(bench.ModelError, match="nan"):
        infer(infer.example * np.nan)
    assert_predicts(infer, trained)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_a_policy_that_has_learned_earns_its_own_return_on_the_readme_s_path(measuring_command):
    library = pytest.importorskip("stable_baselines3")
    import gymnasium
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    wrapper = VecNormalize(make_vec_env("CartPole-v1", 8, seed=0))
    model = library.PPO("MlpPolicy", wrapper, n_steps=128, batch_size=256, seed=0).learn(40_000)
    model.save("policy.zip")
    wrapper.save("vecnormalize.pkl")

    def returns(act):
        env, found = gymnasium.make("CartPole-v1"), []
        for seed in range(10):
            (observation, _), total, ends = env.reset(seed=seed), 0, []
            while not any(ends):
                observation, reward, *ends, _ = env.step(act(observation))
                total += reward
            found.append(total)
        return found

    own = returns(lambda seen: model.predict(wrapper.normalize_obs(seen), deterministic=True)[0])
    raw = returns(lambda seen: model.predict(seen, deterministic=True)[0])
    assert np.mean(own) > 450 and raw != own
    measuring_command(
        *("tune", "--model", "policy.zip", "--env", "CartPole-v1", "--run_dir", "reports/tuned"),
        *("--model_args", '{"vecnormalize": "vecnormalize.pkl"}', "--trials", 2),
        *("--duration_s", 0.2, "--repeats", 1),
    )
    with bench.Server(config="reports/tuned/best.yaml") as server:
        assert returns(server.client()) == own


def test_a_reply_that_takes_several_reads_comes_whole(monkeypatch):
    monkeypatch.setattr("bench.wire.link.LONGEST_READ", 1000)
    state = np.arange(5000, dtype=np.float32)
    with bench.Server(lambda states: states, example=state, transport="tcp") as server:
        infer = server.client()
        for added in range(3):
            assert np.array_equal(infer(state + added), state + added)
