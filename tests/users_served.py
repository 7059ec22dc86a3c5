"""A model whose answers show which weights made them, and which obeys a command in its state."""

import time

import numpy as np
import torch

RAISE, SLOW, HANG, BREAK = 1, 2, 3, 4  # as in tests/server/clients.py


class Stamped(torch.nn.Module):
    """It answers a state (x, command) with x and its two weights, read at different times."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("last", torch.zeros(1))
        self.is_broken = False

    def forward(self, states):
        first = self.first.expand(len(states)).clone()
        commands = states[:, 1].tolist()
        self.is_broken |= BREAK in commands
        if RAISE in commands or self.is_broken:
            raise KeyError("the model's own bug")
        time.sleep(600 if HANG in commands else 0.5 if SLOW in commands else 0.0002)
        return torch.stack([states[:, 0], first, self.last.expand(len(states))], 1)


def stamped():
    return Stamped(), np.zeros(2, np.float32)


def slow_to_report():
    """Its agent takes half a second from dropping its clients to reporting why."""
    from bench.server.ledger import Ledger

    Ledger.close = lambda self: time.sleep(0.5)
    return stamped()


class Assorted(torch.nn.Module):
    """Weights that a compiler is tempted to fold, inline or repack."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = torch.nn.Conv2d(2, 8, 3), torch.nn.BatchNorm2d(8)
        self.hidden, self.tied = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)
        self.tied.weight = self.hidden.weight
        self.scale = torch.nn.Parameter(torch.rand(()) + 0.5)
        self.register_buffer("shift", torch.rand(2))
        self.norm.running_mean.normal_()

    def forward(self, states):
        x = self.norm(self.convolution(states)).flatten(1)
        return self.tied(self.hidden(x).relu())[:, :2] * self.scale + self.shift


def assorted():
    return Assorted(), np.zeros((2, 4, 4), np.float32)
