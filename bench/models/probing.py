"""Call a model on made-up states, with random numbers that can be repeated."""

from collections.abc import Callable

import numpy as np
import torch

from bench.devices.checking import eager_answer
from bench.models.load import LoadedModel

Replies = list[np.ndarray]  # for each output, one flat row of it for each state


class Probe:
    def __init__(
        self, model: LoadedModel, where: torch.device, on_each: Callable[[], None]
    ) -> None:
        self._model, self._generators, self._where = model, model.generators, where
        self._on_each, self.signature = on_each, model.signature
        self.function = model.function
        self.rng = np.random.default_rng(0)
        self._streams: set[int] = set()  # how far the generators had come after each seeded call
        self.samples = False  # whether any seeded call drew a number

    @property
    def draws_alike(self) -> bool:
        """Whether all calls drew equally many numbers, so that each row got the same ones."""
        return len(self._streams) <= 1

    def ask(self, states: np.ndarray) -> Replies:
        reply = self.signature.reply
        answer = eager_answer(self._model, states.tobytes(), self._where)
        self._on_each()
        columns = reply.columns(np.frombuffer(answer, reply.dtype))
        return [column.reshape(len(states), -1) for column in columns]

    def ask_seeded(self, states: np.ndarray, is_full: bool = True) -> Replies:
        """Call the model with fixed random numbers. Only full batches count for `draws_alike`."""
        self._generators.seed(0)
        before = self._generators.positions()
        replies, after = self.ask(states), self._generators.positions()
        self.samples |= after != before
        if is_full:
            self._streams.add(hash(tuple(after)))
        return replies

    def states(self, size: int, is_extreme: bool) -> np.ndarray:
        """Records of a batch whose values, as a whole, differ from those of other batches.

        Extreme ones show more, but a model may refuse them, and on a GPU an index that is out of
        range would spoil the process. The others stay with the example's integers, or 0 and 1.
        """
        layout, rng = self.signature.state, self.rng
        rows = np.frombuffer(bytearray(self.signature.draw(size, rng)), layout.dtype)
        for column in layout.columns(rows):
            if column.dtype.kind == "f" and is_extreme:
                column[:] = rng.normal(rng.normal(), size=column.shape) * 10 ** rng.uniform(-1, 1)
            elif column.dtype.kind == "f":
                column[:] *= rng.uniform(0.1, 0.9)
            elif is_extreme or not column.any():
                is_image = is_extreme and column.dtype == np.uint8 and column.ndim > 2
                highest = rng.integers(1, 256) if is_image else max(int(column.max()), 1)
                is_set = rng.random(column.shape) < rng.uniform(0.3, 1)
                column[:] = is_set * rng.integers(highest, size=column.shape, dtype=np.uint64)
                column[:] += is_set
            else:
                column[:] = rng.permuted(column.reshape(size, -1), axis=1).reshape(column.shape)
        return rows


def rounding_of(values: np.ndarray, tolerance: float) -> np.ndarray:
    """For each value of an output, how far rounding may move it."""
    if values.dtype.kind not in "fc":
        return np.zeros(values.shape)
    sizes = np.nan_to_num(np.abs(values).astype(np.float64), posinf=0)
    # A value near zero may be a difference of larger ones, and have their errors.
    return tolerance * (sizes + (np.median(sizes[sizes > 0]) if sizes.any() else 0))


def differing_rows(one: Replies, other: Replies, tolerance: float) -> np.ndarray:
    """For each state, whether its two replies differ by more than rounding."""
    differ = np.zeros(len(one[0]), bool)
    for ours, theirs in zip(one, other):
        if ours.tobytes() != theirs.tobytes():
            is_close = np.isclose(ours, theirs, 0, rounding_of(ours, tolerance), equal_nan=True)
            differ |= ~(is_close if ours.dtype.kind in "fc" else ours == theirs).all(1)
    return differ
