"""Test whether a call of the model reads what the call before has left in it.

A weak memory seldom changes an argmax or a sample. So the arrays that a call has left behind are
overwritten with large numbers, which changes the next reply of any model that reads them.
"""

import contextlib
from typing import Any

import numpy as np
import torch

from bench.devices.reachable import reachable
from bench.models.probing import Probe, Replies, differing_rows

_TRIES, _REPEATS, _LARGE = 3, 8, 100
_MOST_VALUES = 2_000_000  # that are copied


def reads_what_it_left(probe: Probe, size: int, tolerance: float) -> bool:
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
                return not any(differ(reply_after_overwriting(seed), due) for seed, due in again)
    return False


def _arrays_of(model: object) -> list[tuple[Any, np.ndarray]]:
    """Each array of floats that is no weight, and a copy of its values."""
    found, room = list[tuple[Any, np.ndarray]](), _MOST_VALUES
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
