import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

STATE = np.ones(4, np.float32)


def linear():
    return nn.Linear(4, 1).double(), STATE.astype(float)


def notes_replies(infer, *, rank, seed):
    replies = []
    try:
        while True:
            replies.append(round(infer(STATE.astype(float)).item(), 12))
    finally:
        Path(f"replies{rank}.json").write_text(json.dumps(replies))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.value, self.policy = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 3)

    def forward(self, states):
        hidden = self.trunk(states).tanh()
        return self.value(hidden).detach(), self.policy(hidden).argmax(1)


def two_heads():
    return TwoHeads(), STATE


def scripted():
    return torch.jit.script(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))), STATE


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, frames):
        return self.head(self.core(frames)[0][:, -1]).argmax(1)


def lstm():
    return Recurrent(), np.ones((3, 4), np.float32)


class WithoutGradients(nn.Linear):
    @torch.no_grad()
    def forward(self, states):
        return super().forward(states)


def without_gradients():
    return WithoutGradients(4, 2), STATE


class BreaksBackward(nn.Linear):
    def forward(self, states):
        return super().forward(states).exp().mul_(2)


def breaks_backward():
    return BreaksBackward(4, 2), STATE


def plain_function():
    return (lambda states: states.sum(1)), STATE
