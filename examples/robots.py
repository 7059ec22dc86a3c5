"""A small stand-in for a vision-language-action policy, with its inputs and its output."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CAMERAS, JOINTS, CHUNK, WIDTH = ("base", "wrist"), 8, 50, 32


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.letters = nn.Conv2d(3, WIDTH, 16, 16), nn.Embedding(256, WIDTH)
        self.head = nn.Linear((len(CAMERAS) + 1) * WIDTH + JOINTS, CHUNK * JOINTS)

    def forward(
        self, images: dict[str, Tensor], state: Tensor, prompt: list[str]
    ) -> dict[str, Tensor]:
        frames = (images[name].permute(0, 3, 1, 2).to(state.dtype) / 255 for name in CAMERAS)
        seen = [self.patches(frame).relu().mean((2, 3)) for frame in frames]
        codes = (torch.tensor([0, *text.encode()], device=state.device) for text in prompt)
        told = torch.stack([self.letters(each).mean(0) for each in codes])
        return {"actions": self.head(torch.cat([*seen, told, state], 1)).view(-1, CHUNK, JOINTS)}


def observation() -> dict[str, Any]:
    images = {name: np.zeros((224, 224, 3), np.uint8) for name in CAMERAS}
    return {"images": images, "state": np.zeros(JOINTS, np.float32), "prompt": "fold the towel"}


def policy() -> tuple[Policy, dict[str, Any]]:
    return Policy(), observation()
