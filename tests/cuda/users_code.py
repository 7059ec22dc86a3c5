"""Models and workers as people write them for a GPU."""

import random
import threading
import time

import numpy as np
import torch

STATE = np.zeros(4, np.float32)


class Doubling(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.weight.data = 2 * torch.eye(4)


class EpsilonGreedy(Doubling):
    def __init__(self, draw, epsilon=0.4):
        super().__init__()
        self.draw, self.epsilon = draw, epsilon

    def forward(self, state):
        action = super().forward(state).argmax(1)
        return torch.full_like(action, -1) if self.draw() < self.epsilon else action


class Waiting(Doubling):
    def forward(self, state):
        return super().forward(state) + 0 * state.sum().item()


class SlowToLaunch(Doubling):
    """The host takes 4 ms a state, and the GPU 0.1 ms. Validating the distribution would wait."""

    def forward(self, state):
        torch.cuda._sleep(100_000)
        scores = torch.distributions.Categorical(logits=super().forward(state)).logits
        time.sleep(0.004 * len(state))
        return scores


class SlowAndWaiting(SlowToLaunch):
    def forward(self, state):
        return super().forward(state + 0 * state.sum().item())


class SlowAndExploring(SlowToLaunch):
    def forward(self, state):
        return super().forward(state) * (random.random() < 2)


class Distributional(Doubling):
    """`to` moves neither a plain attribute, nor what a closure holds, nor `self.device`."""

    def __init__(self, device):
        super().__init__()
        shift = torch.ones(4, device=device)
        self.support, self.shifted = torch.arange(4.0, device=device), lambda x: x + shift
        self.device = torch.device(device)
        self.to(device)

    def forward(self, state):
        zeros = torch.zeros(4, device=self.device)
        return self.shifted(super().forward(state) * self.support) + zeros


def doubling():
    return Doubling(), STATE


def epsilon_greedy():
    return EpsilonGreedy(random.random), STATE


def waiting():
    return Waiting(), STATE


def slow_to_launch():
    return SlowToLaunch(), STATE


def slow_and_waiting():
    return SlowAndWaiting(), STATE


def slow_and_exploring():
    return SlowAndExploring(), STATE


def checking(infer, *, rank, seed):
    state = np.random.default_rng(seed).random(4, np.float32)
    assert np.allclose(infer(state), 2 * state, rtol=0.02)


def checking_in_its_own_way(infer, *, rank, seed):
    """From another thread, whose stream and autocast are not for the model."""

    def play():
        state = np.random.default_rng(seed).random(4, np.float32)
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
            assert (infer(state) == 2 * state).all()

    thread = threading.Thread(target=play)
    thread.start()
    thread.join()
    checking(infer, rank=rank, seed=seed)
