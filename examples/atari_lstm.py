"""An Atari-shaped recurrent policy: uint8 frames, a carried LSTM state and an action mask.

actorbench --config atari_lstm
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

FRAMES, ACTIONS, HIDDEN, STEPS = (4, 84, 84), 18, 256, 200


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.sight = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 9 * 9, HIDDEN), nn.ReLU()),
        )
        self.memory = nn.LSTMCell(HIDDEN, HIDDEN)
        self.head = nn.Linear(HIDDEN, ACTIONS)

    def forward(self, frames: Tensor, hidden: Tensor, cell: Tensor, mask: Tensor) -> dict[str, Any]:
        hidden, cell = self.memory(self.sight(frames.to(hidden.dtype) / 255), (hidden, cell))
        logits = self.head(hidden).float()
        noisy = logits - torch.empty_like(logits).exponential_().log_()
        action = noisy.masked_fill(~mask, -torch.inf).argmax(1)
        return {"action": action, "hidden": hidden, "cell": cell}


def first_state() -> dict[str, np.ndarray]:
    return {
        "frames": np.zeros(FRAMES, np.uint8),
        "hidden": np.zeros(HIDDEN, np.float32),
        "cell": np.zeros(HIDDEN, np.float32),
        "mask": np.ones(ACTIONS, bool),
    }


def net() -> tuple[nn.Module, dict[str, np.ndarray]]:
    return Policy(), first_state()


def play(infer: Any, *, rank: int, seed: int) -> None:
    """Noise stands in for the emulator."""
    rng, state = np.random.default_rng(seed), first_state()
    for _ in range(STEPS):
        state["frames"] = np.roll(state["frames"], 1, 0)
        state["frames"][0] = rng.integers(256, size=FRAMES[1:], dtype=np.uint8)
        state["mask"] = rng.permutation(ACTIONS) < 6
        reply = infer(state)
        state["hidden"], state["cell"] = reply["hidden"], reply["cell"]
