"""What the tests' worker processes run. It imports no torch."""

import sys
import time

import numpy as np

from tests.launching import ROOT

STAMPED = f"{ROOT}/tests/users_served.py:stamped"
RAISE, SLOW, HANG, BREAK = 1, 2, 3, 4


def state(x, command=0):
    return np.array([x, command], np.float32)


def weights(version):
    return {name: np.array([version], np.float32) for name in ("first", "last")}


def ask(infer, first=0, count=30):
    """Checks that each reply is ours, and wholly of the version it names. Returns the versions."""
    versions = []
    for x in range(first, first + count):
        assert infer(state(x)).tolist() == [x, infer.version, infer.version]
        versions.append(infer.version)
    assert versions == sorted(versions)
    return versions


def ask_without_torch(infer, first):
    ask(infer, first)
    assert "torch" not in sys.modules


def act(infer, observation, action):
    assert infer(observation) == action
    assert not {"torch", "gymnasium"} & sys.modules.keys()


def ask_until(infer, first, version):
    seen = set()
    while version not in seen:
        seen.update(ask(infer, first))
    return seen


def publish(control):
    version = control.stats()["version"] + 1
    assert control.update(weights(version)) == version and "torch" not in sys.modules


def idle(infer, has_joined):
    infer(state(0))
    has_joined.set()
    time.sleep(600)


def be_slow(infer, has_joined):
    infer(state(0))
    has_joined.set()
    infer(state(-1, SLOW))
