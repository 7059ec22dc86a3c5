"""Environments with each kind of space. They insist on valid actions."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-1, 1, (4,), np.float32)


class Env(gymnasium.Env):
    def __init__(self, observations=BOX, actions=None, length=3):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(3)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observe(), 0.0, self.steps == self.length, False, {}

    def observe(self):
        return self.observation_space.sample()


class Doubles(Env):
    """Declares float32, and gives float64."""

    def observe(self):
        return super().observe().astype(np.float64)


def two_choices():
    return Doubles(actions=spaces.Discrete(2))


def nested():
    return Env(spaces.Dict(arm=spaces.Dict(angle=BOX, speed=BOX), goal=BOX))


def goal():
    return Env(spaces.Dict(position=BOX, stage=spaces.Discrete(4)), spaces.MultiDiscrete([2, 3]))


def pair():
    return Env(spaces.Tuple((BOX, spaces.Discrete(5))))


def mission():
    return Env(spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=spaces.Text(9)))


def with_actions(space):
    return lambda: Env(spaces.Box(0, 255, (6, 6, 3), np.uint8), space)


steering = with_actions(spaces.Box(-0.1, 0.1, (2, 3)))
dials = with_actions(spaces.MultiDiscrete([2, 5], start=[1, -2]))
buttons = with_actions(spaces.MultiBinary(4))
typing = with_actions(spaces.Text(5))


class Room(Env):
    """Its camera has the channels last. The position is far from 0, unless it is small."""

    def __init__(self, kind, has_choices=False, has_doors=False, is_small=False):
        position = spaces.Box(*((-2, 2) if is_small else (900, 1100)), (3,), np.float64)
        camera = spaces.Box(0, 255, (36, 40, 3), np.uint8)
        whole = spaces.Dict(position=position, tool=spaces.Discrete(3), speed=BOX)
        actions = spaces.Discrete(5) if has_choices else spaces.Box(-2, 3, (2,), np.float32)
        super().__init__({"box": position, "image": camera, "dict": whole}[kind], actions, 5)
        self.has_doors = has_doors

    def observe(self):
        self.doors = self.np_random.permutation(5) < 2
        seen = super().observe()
        if isinstance(seen, np.ndarray) and seen.ndim == 3:  # light of any colour
            return (seen * self.np_random.random(3) ** 3).astype(np.uint8)
        return seen

    def action_masks(self):
        return self.doors

    def step(self, action):
        assert not self.has_doors or self.doors[action], "that door is closed"
        return super().step(action)


def box_room():
    return Room("box")


def image_room():
    return Room("image")


def dict_room():
    return Room("dict")


def dict_room_with_doors():
    return Room("dict", True, True)


def broken():
    raise OSError("no licence\nfor the simulator")


def vector():
    return gymnasium.vector.SyncVectorEnv([Env])


def wandering():
    os.chdir("/")
    return Env()


def pong():
    import ale_py  # noqa: F401
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    return AtariWrapper(gymnasium.make("PongNoFrameskip-v4"))


if "Pair-v0" not in gymnasium.registry:
    gymnasium.register("Pair-v0", pair)
