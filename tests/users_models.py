"""Models in the shapes that RL code has them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tests.users_code import Module

STATE = np.zeros(4, np.float32)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


class Agent(nn.Module):
    """It has no `forward`, and its `train` means learning."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = net(), nn.Sequential(nn.Linear(4, 1), nn.Dropout(0.9))

    def train(self, batch=None):
        raise TypeError("needs a batch")

    def get_action_and_value(self, x, action=None):
        choices = torch.distributions.Categorical(logits=self.actor(x))
        action = choices.mode if action is None else action
        return action, choices.log_prob(action), None, self.critic(x)


class LstmAgent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        # As many layers as one dry run has states.
        self.lstm, self.actor = nn.LSTM(4, 6, num_layers=2), nn.Linear(6, 2)

    def get_action_and_value(self, x, lstm_state, done):
        keep = (1 - done).view(1, -1, 1)
        hidden, lstm_state = self.lstm(x[None], (keep * lstm_state[0], keep * lstm_state[1]))
        return self.actor(hidden[0]).argmax(1), lstm_state


def lstm():
    class Named(LstmAgent):
        def forward(self, x, lstm_state, done):
            action, lstm_state = self.get_action_and_value(x, lstm_state, done)
            return {"lstm_state": lstm_state, "action": action}

    zeros = np.zeros((2, 6), np.float32)
    return Named(), {"x": STATE, "lstm_state": (zeros, zeros), "done": np.float32(0)}


def counter():
    """Counts the steps of an episode, in a tuple state."""

    def forward(x, steps, increment):
        return {"steps": steps + increment, "logits": x[:, :2]}

    return Module(forward), (STATE, np.array(100), np.array(2))


def own_train():
    class Net(nn.Linear):
        def train(self, mode=True):
            super().train(mode)

    return Net(4, 2), STATE


def nested():
    def forward(arm, goal):
        return {"sum": (arm["joints"][0] + goal, None), "same": [arm["joints"][1]]}

    return Module(forward), {"arm": {"joints": (STATE, np.array(0))}, "goal": STATE}


def one_dict():
    return Module(lambda state: state["a"] - state["b"]), {"a": STATE, "b": STATE}


def positional():
    return Module(lambda a, b: a - b), (STATE, STATE)


def one_tuple():
    return Module(lambda pair: pair[0] - pair[1]), (STATE, STATE)


def plain_numbers():
    return Module(lambda states: states.sum(1)), (0.0, 0.0, 0.0)


def with_numpy():
    def policy(a, b):
        assert type(a) is np.ndarray
        return a - b

    return policy, {"a": STATE, "b": STATE}


def with_jax():
    import jax

    return jax.jit(lambda a, b: {"difference": a - b}), {"a": STATE, "b": STATE}


def other_names():
    return Module(lambda board, legal: board), {"board": STATE, "mask": STATE}


def batch_last():
    return Module(lambda states: {"memory": states.new_zeros(2, 2, len(states))}), STATE


def returns_a_distribution():
    return Module(lambda states: torch.distributions.Normal(states, 1)), STATE


def for_nested_env():
    """Its output is named like a part of the observation, which is no recurrent state."""
    return Module(lambda arm, goal: {"goal": (arm["angle"] + goal)[:, :3]})


def for_tuple_env():
    return Module(lambda box, choice: box[:, :3] + choice[:, None])


def for_flattened_tuple_env():
    return nn.Linear(4 + 5, 3)


def for_channels_first():
    return Module(lambda frames: frames[:, :, 0, 0]), np.zeros((3, 7, 7), np.uint8)


class Position(NamedTuple):
    board: Any
    legal: Any


class Move(NamedTuple):
    action: Any
    best: Any


def named_tuples():
    def forward(position):
        scores = position.board.masked_fill(~position.legal, -1)
        return Move(scores.argmax(1), position.board.max(1))

    return Module(forward), Position(STATE, np.ones(4, bool))


def centred():
    return lambda states: states - states.mean(0), np.zeros(4, np.float32)


def too_large():
    return nn.Linear(1 << 24, 1 << 24)


def rectifier():
    """Its reply is of integers for as long as no state is negative."""
    return lambda states: np.array([max(0, -float(x)) for x in states[:, 0]]), STATE


def changing_reply():
    def forward(states):
        usual = torch.full((len(states),), 7)
        return {
            100: {"action": usual.double()},
            101: {"action": usual / 14},
            102: {"action": usual[:, None]},
            103: {"action": usual, "more": usual},
        }.get(states[0, 0].item(), {"action": usual})

    return Module(forward), STATE
