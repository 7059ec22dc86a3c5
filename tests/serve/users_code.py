import os
import time
from pathlib import Path

import numpy as np
import torch


def observation():
    return {
        "joints": np.zeros(3, np.float32),
        "images": {"top": np.zeros((4, 4, 3), np.uint8)},
        "prompt": "go",
    }


def robot():
    """The prompt "raise" fails, and "wait" holds its batch until the file `go` exists."""

    def policy(joints, images, prompt):
        if "raise" in prompt:
            raise ValueError("no such <task>")
        if "wait" in prompt:
            Path("waiting").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)
        actions = joints * 2 + images["top"].max((1, 2, 3))[:, None]
        return {"actions": actions, "info": {"letters": np.array([len(each) for each in prompt])}}

    return policy, observation()


def linear():
    net = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(net.weight)
    return net, np.zeros(2, np.float32)
