"""Checks that served answers are those of plain torch."""

import copy
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import bench
from bench.check.child import WithExample, convolutions, is_gpu, mlp, opened
from bench.check.runner import Skipped, require
from bench.devices.checking import served_answers
from bench.devices.protocol import Device
from bench.models.compiling import has_cuda_toolkit

_SIZES = (1, 3, 8, 40, 33, 5)
# The error that a precision may have, as a share of how far apart two states' answers are. tf32 is
# last, since it changes a setting of the whole process.
_ALLOWED = {"fp32": 0.03, "fp16": 0.05, "bf16": 0.25, "tf32": 0.05}
_SAMPLED_BATCHES, _MOST_DEVIATIONS, _UPDATES = 300, 6, 20


def answers(device: str) -> str:
    precisions = [name for name in _ALLOWED if is_gpu(device) or name != "tf32"]
    graphs = (False, True) if is_gpu(device) else (False,)
    ways = list(itertools.product(precisions, graphs, (False, True)))
    worst = max(
        _share_of_allowed_error(model, device, precision=precision, cuda_graphs=g, overlap=overlap)
        for precision, g, overlap in ways
        for model in (mlp(), convolutions())
    )
    return f"2 models, served in {len(ways)} ways; errors reach {worst:.0%} of what is allowed"


def inductor(device: str) -> str:
    return _compiled("inductor", device)


def aot(device: str) -> str:
    if is_gpu(device) and not has_cuda_toolkit():
        raise Skipped("--compile aot needs the CUDA toolkit, which torch cannot find")
    return _compiled("aot", device)


def sampling(device: str) -> str:
    """A frozen draw, or one that all rows share, gives the wrong shares."""
    scores = np.array([0, 1, 2, -1], np.float32)
    chances = torch.tensor(scores).softmax(0).numpy()
    served = opened((_Sampler(), scores), device, 8, cuda_graphs=is_gpu(device), overlap=True)
    replies = _replies(served, [np.tile(scores, (7, 1))] * _SAMPLED_BATCHES)
    actions = replies.reshape(_SAMPLED_BATCHES, 7)
    found = {
        f"row {row}": np.bincount(actions[:, row].astype(int), minlength=4) for row in range(7)
    }
    found["the agreement of two rows"] = np.sum(actions[:, 0] == actions[:, 1])
    for (what, counts), expected in zip(found.items(), [*[chances] * 7, np.sum(chances**2)]):
        std = np.sqrt(_SAMPLED_BATCHES * expected * (1 - expected))
        deviations = np.abs(counts - _SAMPLED_BATCHES * expected) / std
        require(
            deviations.max() < _MOST_DEVIATIONS,
            f"{what} came to {counts / _SAMPLED_BATCHES}, where torch's chances give {expected}",
        )
    how = "replays of a graph" if is_gpu(device) else "batches"
    return f"in {_SAMPLED_BATCHES} {how}, each row has torch's distribution"


def updates(device: str) -> str:
    """A client keeps asking, while the weights change."""
    versions = [torch.nn.Linear(64, 8) for _ in range(_UPDATES + 1)]
    state = np.ones(64, np.float32)
    expected = [net(torch.from_numpy(state)).detach().numpy() for net in versions]
    own = copy.deepcopy(versions[0]).to(device)
    settings: dict[str, Any] = {"device": device, "cuda_graphs": is_gpu(device), "overlap": True}

    def ask(infer: Any) -> int:
        reply = infer(state)
        is_right = np.allclose(reply, expected[infer.version], atol=1e-3)
        require(is_right, f"a reply of version {infer.version} is not that version's answer")
        return int(infer.version)

    def keep_asking(infer: Any) -> int:
        return next(count for count in itertools.count(1) if ask(infer) == _UPDATES)

    with ThreadPoolExecutor(1) as threads, bench.Server(own, example=state, **settings) as server:
        infer, beside = server.client(), threads.submit(keep_asking, server.client())
        for version, net in enumerate(versions[1:], 1):
            own.load_state_dict(net.state_dict())
            server.update(own)
            require(ask(infer) == version, f"update {version} did not reach the next reply")
        replies = beside.result() + _UPDATES
    return f"under {_UPDATES} updates, each of {replies:,} replies is its version's answer"


class _Sampler(torch.nn.Module):
    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.distributions.Categorical(logits=scores).sample().float()


def _compiled(how: str, device: str) -> str:
    if not shutil.which(os.environ.get("CXX", "g++")):
        raise Skipped(f"--compile {how} needs a C++ compiler")
    model = convolutions()
    share = _share_of_allowed_error(
        model, device, compile=how, cuda_graphs=is_gpu(device), overlap=True
    )
    return f"errors reach {share:.0%} of what is allowed"


def _share_of_allowed_error(model: WithExample, device: str, **settings: Any) -> float:
    module, example = model
    rng = np.random.default_rng(0)
    batches = [rng.standard_normal((size, *example.shape), np.float32) for size in _SIZES]
    expected = module(torch.from_numpy(np.concatenate(batches))).detach().numpy()
    found = _replies(opened(model, device, max(_SIZES), **settings), batches)
    # A row that has another state's answer gives about 1.
    distance = np.median(np.linalg.norm(expected - np.roll(expected, 1, 0), axis=1))
    error = np.linalg.norm(found - expected, axis=1).max() / distance
    allowed = _ALLOWED[settings.get("precision", "fp32")]
    flags = " ".join(f"--{name} {value}" for name, value in settings.items())
    require(
        error <= allowed,
        f"with {flags}, an answer is off by {error:.0%} of the distance between two",
    )
    return float(error / allowed)


@torch.inference_mode()
def _replies(device: Device, batches: list[np.ndarray]) -> np.ndarray:
    """One row for each state, from a model with one output."""
    state, reply = device.signature.state, device.signature.reply
    records = np.concatenate(served_answers(device, [state.encode(list(b)) for b in batches]))
    return reply.columns(records)[0].reshape(len(records), -1)
