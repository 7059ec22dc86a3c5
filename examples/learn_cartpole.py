"""Learn CartPole with PPO: workers play on a `bench.Server`, and the learner updates its weights.

python examples/learn_cartpole.py [FOLDER]     # needs gymnasium; FOLDER gets a recording
"""

import multiprocessing
import sys
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import nn

import bench

WORKERS, STEPS_AN_UPDATE, GOAL, LONGEST_S = 4, 2000, 300, 120
DISCOUNT, CLIP, EPOCHS = 0.98, 0.2, 10


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the server runs: an action for each state, and its log-probability."""
        log_probs = self.actor(states).log_softmax(1)
        actions = (log_probs - torch.rand_like(log_probs).log().neg().log()).argmax(1)
        return actions, log_probs.gather(1, actions[:, None])[:, 0]


def play(infer: Any, episodes: Any, seed: int) -> None:
    """A worker. It has no model of its own."""
    env = gymnasium.make("CartPole-v1")
    state, _ = env.reset(seed=seed)
    steps = []
    while True:
        action, log_prob = infer(state)
        steps.append((state, action, log_prob))
        state, _, fell, timed_out, _ = env.step(action)
        if fell or timed_out:
            episodes.put([np.array(column) for column in zip(*steps)])
            state, steps = env.reset()[0], []


def learn(policy: Policy, optimizer: torch.optim.Optimizer, played: list[Any]) -> None:
    """Some episodes come from older weights, which the ratio of probabilities allows for."""
    states, actions, old_log_probs = (torch.from_numpy(np.concatenate(c)) for c in zip(*played))
    # Each step earns 1, so the return follows from how many steps are left. It is scaled to 0-1.
    steps_left = torch.cat([torch.arange(len(episode[0]), 0, -1) for episode in played])
    returns = 1 - DISCOUNT**steps_left
    advantages = returns - policy.critic(states)[:, 0].detach()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        log_probs = policy.actor(states).log_softmax(1).gather(1, actions[:, None])[:, 0]
        ratio = (log_probs - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = nn.functional.mse_loss(policy.critic(states)[:, 0], returns) - gain.mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main(record: str | None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy, began = Policy(), time.monotonic()
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    episodes: Any = multiprocessing.Queue(WORKERS)  # short, so that episodes stay fresh
    example = np.zeros(4, np.float32)
    with bench.Server(model=policy, example=example, record=record) as server:
        for seed in range(WORKERS):
            args = (server.client(), episodes, seed)
            multiprocessing.Process(target=play, args=args, daemon=True).start()
        length = 0.0
        while length < GOAL and time.monotonic() - began < LONGEST_S:
            played, steps = [], 0
            while steps < STEPS_AN_UPDATE:
                played.append(episodes.get(timeout=60))
                steps += len(played[-1][0])
            learn(policy, optimizer, played)
            version, length = server.update(policy.state_dict()), steps / len(played)
            print(
                f"{time.monotonic() - began:5.1f} s  version {version:3}  {length:3.0f} steps an "
                f"episode  {server.stats()['states_per_s']:6,.0f} states/s"
            )
        for worker in multiprocessing.active_children():
            worker.terminate()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
