import numpy as np
import torch


def observation():
    image = np.zeros((224, 224, 3), np.uint8)
    return {"state": np.zeros(8), "images": {"base": image, "wrist": image}, "prompt": "pick <it>"}


def doubling(times=2):
    return lambda states: states[:, :2] * times, np.zeros(4, np.float32)


def sampling():
    return lambda states: torch.rand(len(states), 2).numpy(), np.zeros(4, np.float32)


def worker(infer, *, rank, seed):
    state = np.random.default_rng(seed).random(4, np.float32)
    assert (infer(state) == state[:2] * 2).all()
