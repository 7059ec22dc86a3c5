"""Call a model on made-up states with repeatable random numbers, and look for hidden state."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.devices.checking import eager_answer
from bench.devices.generators import reachable
from bench.models.load import LoadedModel
from bench.wire.layout import decode_texts

Replies = list[np.ndarray]  # for each output, one flat row of it for each state
_TRIES, _REPEATS, _LARGE = 3, 8, 100
_MOST_COPIED_VALUES = 2_000_000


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
        answer = eager_answer(self._model, states.tobytes(), self._where)
        self._on_each()
        columns = self.signature.reply.columns(answer)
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
        for field, column in zip(layout.fields, layout.columns(rows)):
            if field.is_text:
                if is_extreme:
                    column[:] = [field.fit(self._other_text(text)) for text in decode_texts(column)]
            elif column.dtype.kind == "f" and is_extreme:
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

    def _other_text(self, text: str) -> str:
        """Some of its words, in another order."""
        words = text[:200].split() or ["a", "word"]
        chosen = self.rng.choice(words, self.rng.integers(1, 2 * len(words) + 2))
        return " ".join(chosen)[:500]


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


def has_hidden_state(probe: Probe, size: int, tolerance: float) -> bool:
    """Whether a call of the model reads what the call before has left in it.

    A weak memory seldom changes an argmax or a sample. So the arrays that a call has left behind
    are overwritten with large numbers, which changes the next reply of any model that reads them.
    """
    first, second, third = (probe.states(size, is_extreme=False) for _ in range(3))

    def reply_after_overwriting(seed: int) -> Replies | None:
        """Returns None if the model keeps nothing that depends on its states."""
        probe.ask_seeded(first)
        before = _arrays_of(probe.function)
        probe.ask_seeded(second)
        if not (left := _changed(before, _arrays_of(probe.function))):
            return None
        rng = np.random.default_rng(seed)
        try:
            for array, values, is_changed in left:
                _write(array, np.where(is_changed, _LARGE * rng.normal(size=values.shape), values))
            return probe.ask_seeded(third)
        finally:
            for array, values, _ in left:
                _write(array, values)

    def differ(one: Replies | None, other: Replies | None) -> bool:
        return bool(one and other and differing_rows(one, other, tolerance).any())

    with contextlib.suppress(Exception):  # it may refuse such numbers, or have read-only arrays
        for seeds in np.arange(2 * _TRIES).reshape(-1, 2):
            if not (one := reply_after_overwriting(seeds[0])):
                return False
            if differ(one, other := reply_after_overwriting(seeds[1])):
                # A model whose random numbers cannot be seeded would differ anyway.
                again = [(seeds[0], one), (seeds[1], other)] * _REPEATS
                return not any(differ(reply_after_overwriting(seed), old) for seed, old in again)
    return False


def _arrays_of(model: object) -> list[tuple[Any, np.ndarray]]:
    """Each array of floats that is no weight, and a copy of its values."""
    found, room = list[tuple[Any, np.ndarray]](), _MOST_COPIED_VALUES
    for array in reachable(model, (torch.Tensor, np.ndarray)):
        if type(array) is torch.Tensor and array.is_floating_point() and array.numel() <= room:
            found.append((array, array.to("cpu", torch.float64, copy=True).numpy(force=True)))
        elif type(array) is np.ndarray and array.dtype.kind == "f" and array.size <= room:
            found.append((array, array.astype(np.float64)))
        else:
            continue
        room -= found[-1][1].size
    return found


def _changed(
    before: list[tuple[Any, np.ndarray]], now: list[tuple[Any, np.ndarray]]
) -> list[tuple[Any, np.ndarray, Any]]:
    """The arrays with new values, and where in them those are. Padding and noise stay the same."""
    old_values = {id(array): values for array, values in before}
    contents, changed = {values.tobytes() for _, values in before}, []
    for array, values in now:
        if values.tobytes() not in contents:
            old = old_values.get(id(array))
            is_in_place = old is not None and old.shape == values.shape
            changed.append((array, values, old != values if is_in_place else True))
    return changed


def _write(array: Any, values: np.ndarray) -> None:
    array[...] = torch.as_tensor(values) if isinstance(array, torch.Tensor) else values
