"""The built-in models."""

import itertools
import math

import torch
from torch import nn


class Mlp(nn.Sequential):
    """Linear layers with ReLU between. Returns a sampled action, or noisy scores, for each row."""

    def __init__(
        self, shape: tuple[int, ...], width: int, nlayers: int, actions: int, scores: bool = False
    ) -> None:
        sizes = [math.prod(shape), *[width] * nlayers, actions]
        super().__init__(nn.Linear(sizes[0], sizes[1]))
        for size_in, size_out in itertools.pairwise(sizes[1:]):
            self.append(nn.ReLU()).append(nn.Linear(size_in, size_out))
        self.inputs, self._scores = sizes[0], scores

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        flat = states.view(-1, self.inputs)
        logits: torch.Tensor = super().forward(
            flat if flat.is_floating_point() else flat.to(self.get_parameter("0.weight").dtype)
        )
        if self._scores:
            return logits + torch.randn_like(logits)
        # The Gumbel trick: unlike Categorical, it can be captured in a CUDA graph. Uniform noise
        # costs a CPU less than half of what exponential_ does, on a large batch.
        noise = torch.rand_like(logits, dtype=torch.float32).log_().neg_().log_()
        return noise.sub_(logits).argmin(1)


def _convolution(size_in: int, size_out: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(size_in, size_out, kernel, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(size_out),
    )


class Tower(nn.Module):
    """An AlphaZero-style residual tower. Returns move probabilities, or scores, and a value."""

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int,
        nlayers: int,
        actions: int,
        channels_last: bool = False,
        scores: bool = False,
    ) -> None:
        super().__init__()
        self._channels_last, self._scores = channels_last, scores
        if channels_last:
            shape = (shape[2], shape[0], shape[1])
        planes, squares = shape[0], shape[1] * shape[2]
        self.stem = _convolution(planes, width, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(_convolution(width, width, 3), nn.ReLU(), _convolution(width, width, 3))
            for _ in range(nlayers)
        )
        self.policy = nn.Sequential(
            _convolution(width, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2 * squares, actions)
        )
        self.value = nn.Sequential(
            *(_convolution(width, 1, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(squares, width), nn.ReLU(), nn.Linear(width, 1), nn.Tanh()),
        )

    def forward(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not states.is_floating_point():
            states = states.to(self.stem.get_parameter("0.weight").dtype)
        if self._channels_last:
            states = states.permute(0, 3, 1, 2)
        x = self.stem(states).relu()
        for block in self.blocks:
            x = (x + block(x)).relu()
        policy = self.policy(x)
        return policy if self._scores else policy.softmax(1), self.value(x).squeeze(1)


class Noop(nn.Module):
    """Answers action 0, or that many scores of 0, to show what everything but the model costs."""

    def __init__(self, scores: int | None = None) -> None:
        super().__init__()
        self._shape = [scores] if scores else []
        self._dtype = torch.float32 if scores else torch.int64

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(states), *self._shape, dtype=self._dtype, device=states.device)
