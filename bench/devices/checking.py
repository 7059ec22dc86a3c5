"""Check a device's answers against plain calls of the model, before anything relies on them.

Graphs, overlap and compiling can each give wrong answers without an error.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from bench.devices.generators import Generators
from bench.devices.protocol import BufferPair, Device, Model, Ticket
from bench.devices.rows import RecordTensor
from bench.errors import WrongAnswers
from bench.wire.layout import Layout
from bench.wire.nesting import named

# How far two right answers may differ. On a GPU, even fp32 runs convolutions as tf32.
TOLERANCES = {"fp32": 1e-2, "tf32": 2e-2, "fp16": 3e-2, "bf16": 1e-1}
_LARGEST_BATCH = 33  # of a size that graphs pad
_FEWEST_ROWS = 32
# If an eighth of the plain calls vary, then a device that never does is no matter of chance.
_PLAIN_CALLS, _VARYING_SHARE, _SERVED_CALLS = 64, 1 / 8, 400
_SMALLEST_SCALE = 0.1  # an output near zero is a difference of larger numbers, and has their errors


class Frozen(WrongAnswers):
    """The device always gives one answer, where plain calls vary."""


def check_answers(
    device: Device,
    eager: Model,
    where: torch.device,
    capacity: int,
    tolerance: float,
    what: str,
    on_each: Callable[[], None],
) -> None:
    """Raises `WrongAnswers` for a wrong answer. A model that samples is not checked.

    `tolerance` is the relative error that the precision allows, and `what` names what is checked.
    """
    rng, signature, generators = np.random.default_rng(0), eager.signature, Generators(eager.call)
    found: list[np.ndarray] = []
    expected: list[np.ndarray] = []

    def plain(states: bytes) -> np.ndarray:
        on_each()
        return eager_answer(eager, states, where)

    def served(*batches: bytes) -> list[np.ndarray]:
        on_each()
        return served_answers(device, batches)

    def check_it_still_varies(states: bytes) -> None:
        """For a model that varies by something other than a known generator, such as the clock."""
        first = served(states)[0].tobytes()

        def is_constant(calls: int) -> bool:
            return all(served(states)[0].tobytes() == first for _ in range(calls))

        if not is_constant(_PLAIN_CALLS):
            return
        pairs = itertools.pairwise(plain(states) for _ in range(_PLAIN_CALLS))
        share = np.mean([bool(disagreement(*pair, signature.reply, tolerance)) for pair in pairs])
        if share >= _VARYING_SHARE and is_constant(_SERVED_CALLS):
            raise Frozen(
                f"with {what}, the model always gives one state the same answer, though plain "
                "calls vary; what it draws on the CPU, or keeps in Python, has been frozen"
            )

    while sum(map(len, found)) < _FEWEST_ROWS:
        for size in dict.fromkeys(min(size, capacity) for size in (_LARGEST_BATCH, 3, 1)):
            batches = [signature.draw(size, rng) for _ in device.buffers]
            for states in batches:
                before = generators.positions()
                expected.append(plain(states))
                if generators.positions() != before:
                    return
                if plain(states).tobytes() != expected[-1].tobytes():
                    check_it_still_varies(states)
                    return
            found += served(*batches)
    if problem := disagreement(
        np.concatenate(found), np.concatenate(expected), signature.reply, tolerance
    ):
        raise WrongAnswers(
            f"with {what}, the model's answers differ from those of plain calls: {problem}"
        )


def disagreement(
    found: np.ndarray, expected: np.ndarray, layout: Layout, tolerance: float
) -> str | None:
    """Compares two arrays of replies, and says where they differ by more than rounding explains."""
    for field, ours, theirs in zip(layout.fields, layout.columns(found), layout.columns(expected)):
        name = named("the output", field.path)
        if theirs.dtype.kind == "f":
            finite = np.abs(theirs[np.isfinite(theirs)])
            scale = max(float(np.median(finite)) if finite.size else 0, _SMALLEST_SCALE)
            is_wrong = ~np.isclose(ours, theirs, tolerance, tolerance * scale, equal_nan=True)
            allowed = 0.0
        else:  # rounding may tip a close choice, such as an argmax
            is_wrong, allowed = ours != theirs, max(0.1, tolerance * 4)
        if is_wrong.mean() > allowed:
            return (
                f"{is_wrong.mean():.0%} of {name} is off, as in {ours[is_wrong][0]:.6g} "
                f"where {theirs[is_wrong][0]:.6g} was expected"
            )
    return None


def served_answers(device: Device, batches: Sequence[bytes]) -> list[np.ndarray]:
    """The replies to each batch, as records. All buffers are kept busy, as in the serving loop."""
    signature, answers = device.signature, []
    running = deque[tuple[BufferPair, int, Ticket]]()

    def finish_oldest() -> None:
        pair, size, ticket = running.popleft()
        device.wait(ticket)
        answers.append(np.frombuffer(pair.replies, signature.reply.dtype)[:size].copy())

    for (buffer, pair), states in zip(itertools.cycle(enumerate(device.buffers)), batches):
        size = len(states) // signature.state.nbytes
        pair.states[: len(states)] = states
        running.append((pair, size, device.submit(buffer, size)))
        if len(running) == len(device.buffers):
            finish_oldest()
    while running:
        finish_oldest()
    return answers


def eager_answer(eager: Model, states: bytes, where: torch.device) -> np.ndarray:
    """The replies of one plain call, as records."""
    signature, raw = eager.signature, torch.frombuffer(bytearray(states), dtype=torch.uint8)
    size = len(raw) // signature.state.nbytes
    replies = RecordTensor.allocate(signature.reply, size, where)
    replies.write(size, eager.call(RecordTensor(signature.state, raw.to(where)).read(size)))
    return np.frombuffer(replies.raw.cpu().numpy().tobytes(), signature.reply.dtype)
