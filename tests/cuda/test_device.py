"""A device and its set-up, in the test's own process."""

import itertools
import random
import time

import cloudpickle
import numpy as np
import pytest
import torch

from bench.devices.protocol import run_batch
from bench.errors import FAILURES_OF_A_SETTING
from tests.cuda.users_code import STATE, Doubling, EpsilonGreedy
from tests.sb3_models import Trained
from tests.serving_in_process import Served


class Greedy(Doubling):
    is_greedy = False

    def forward(self, state):
        if self.is_greedy and len(state) == 8:
            torch.empty(1 << 40, device=state.device)
        return super().forward(state)


@pytest.mark.parametrize("failures", [1, 2])
def test_batches_overlap_after_memory_has_run_out(failures):
    flags = {"device": "cuda", "overlap": True, "in_flight": 2, "states_per_request": 4}
    device = Served.of(net := Greedy(), STATE, **flags, max_batch=8).opened.device
    net.is_greedy = True
    with torch.inference_mode():
        run_batch(device, 1)
        for _ in range(failures):
            with pytest.raises(torch.OutOfMemoryError):
                run_batch(device, 8)
        torch.cuda._sleep(50_000_000)
        before = time.perf_counter_ns()
        first = device.submit(0, 1)
        torch.cuda._sleep(50_000_000)
        second = device.submit(1, 1)
        stamps = [*device.wait(first), *device.wait(second)]
    assert before <= stamps[0] and np.diff(stamps)[1] >= 49e6


@pytest.mark.parametrize("name", ["PPO", "A2C", "SAC", "TD3", "DQN"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_deterministic_stable_baselines3_policy_is_captured(name):
    trained = Trained(name, "dict", is_normalised=True, device="cpu")
    served = Served("policy.zip", trained.model_args, cuda_graphs=True)
    for seed in range(5):
        observation, _ = trained.make_env().reset(seed=seed)
        assert served.infer(observation) == pytest.approx(trained.predict(observation)[0], abs=1e-4)


class Choosing(Doubling):
    def forward(self, state):
        return torch.distributions.Categorical(logits=super().forward(state)).sample()


def test_a_categorical_is_captured_and_samples_afresh():
    served = Served.of(Choosing(), STATE, cuda_graphs=True)
    assert {int(served.infer(STATE)) for _ in range(100)} == {0, 1, 2, 3}
    with pytest.raises(ValueError):  # other code is still validated
        torch.distributions.Categorical(probs=torch.tensor([-1.0, 2.0]))


DRAWS = {
    "Python": lambda: random.random,
    "NumPy": lambda: np.random.random,
    "its own generator": lambda: np.random.default_rng(0).random,
    "torch on the CPU": lambda: lambda: torch.rand(()),
    "the system": lambda: random.SystemRandom().random,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_on_the_host_is_never_frozen_in_a_graph(name):
    with pytest.raises(FAILURES_OF_A_SETTING, match="--cuda_graphs True"):
        Served.of(EpsilonGreedy(DRAWS[name]()), STATE, cuda_graphs=True, check=False)
    served = Served.of(EpsilonGreedy(DRAWS[name]()), STATE, device="cuda", check=False)
    assert {int(served.infer(STATE)) for _ in range(100)} == {-1, 0}


def now_and_then():
    calls = itertools.count(1)
    return lambda: 1 if next(calls) % 100 else random.random()


@pytest.mark.parametrize(
    "draw",
    [now_and_then(), lambda: np.random.default_rng().random(), lambda: random.Random().random()],
)
def test_a_rare_draw_and_a_rare_choice_are_refused_too(draw):
    with pytest.raises(FAILURES_OF_A_SETTING, match="draws random numbers on the CPU"):
        Served.of(EpsilonGreedy(draw, 0.001), STATE, cuda_graphs=True, check=False)


class Scaled(Doubling):
    def forward(self, state):
        return super().forward(state) * self.scale * self.lengths.numpy().sum()


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1", "cpu"])
def test_a_pickled_model_has_on_the_cpu_only_what_it_had_there(device):
    net = Scaled().cuda()
    net.scale, net.lengths = torch.arange(4.0).cuda(), torch.ones(3)
    torch.save(net, "net.pt", pickle_module=cloudpickle)
    assert Served("net.pt", state_size=4, device=device).infer(STATE + 1).tolist() == [0, 6, 12, 18]


class NamesItsGpu(Doubling):
    def forward(self, state):
        return super().forward(state.to(self.where)) * self.lengths.numpy().sum()


def test_a_device_in_an_attribute_is_renamed_and_a_table_stays_on_the_cpu():
    net = NamesItsGpu()
    net.where, net.lengths = torch.device("cuda:0"), torch.ones(3)
    assert Served.of(net, STATE, device="cuda:1").infer(STATE + 1).tolist() == [6] * 4


@pytest.mark.parametrize("name", ["MaskablePPO", "RecurrentPPO"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_policy_whose_library_waits_for_the_gpu_is_refused(name, measuring_command):
    Trained(name, "box", device="cpu")
    printed = measuring_command("forward", "--model", "policy.zip", "--cuda_graphs", True, code=2)
    assert "cannot be captured" in printed.err
