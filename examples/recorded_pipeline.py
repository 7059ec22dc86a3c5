"""A training loop whose model is split over two processes, recorded.

python examples/recorded_pipeline.py tl && actorbench report tl --skip 3
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection

import torch
from torch import nn

from bench import timeline

ITERATIONS, ROWS, WIDTH = 30, 64, 512


def half_of_model(name: str, folder: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(1)
    timeline.start(name, folder=folder)
    half = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    return half, torch.optim.SGD(half.parameters(), lr=0.01)


def first_stage(peer: Connection, folder: str) -> None:
    half, optimiser = half_of_model("stage0", folder)
    for iteration in range(ITERATIONS):
        timeline.mark("start", iteration=iteration)
        optimiser.zero_grad()
        with timeline.span("forward"):
            activations = half(torch.randn(ROWS, WIDTH))
        with timeline.span("send"):
            peer.send(activations.detach().numpy())
        with timeline.span("receive", idle=True):
            gradient = torch.from_numpy(peer.recv())
        with timeline.span("backward"):
            activations.backward(gradient)
            optimiser.step()


def second_stage(peer: Connection, folder: str) -> None:
    half, optimiser = half_of_model("stage1", folder)
    for iteration in range(ITERATIONS):
        with timeline.span("receive", idle=True, iteration=iteration):
            activations = torch.from_numpy(peer.recv()).requires_grad_()
        optimiser.zero_grad()
        with timeline.span("forward"):
            loss = half(activations).square().mean()
        with timeline.span("backward"):
            loss.backward()
            optimiser.step()
        assert activations.grad is not None
        with timeline.span("send"):
            peer.send(activations.grad.numpy())


def main(folder: str) -> None:
    ours, theirs = multiprocessing.Pipe()
    other = multiprocessing.get_context("spawn").Process(target=second_stage, args=(theirs, folder))
    other.start()
    theirs.close()
    first_stage(ours, folder)
    other.join()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "timeline")
