"""Check that a reply depends only on its own state: not on its batch, nor on earlier calls.

The same states are sent again with the same random numbers, after other calls and beside other
states. Where the random numbers cannot be repeated, a statistical test takes over.
"""

import contextlib
import time
from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from bench.errors import is_out_of_memory
from bench.models.probing import Probe, Replies, differing_rows, has_hidden_state, rounding_of

_SIZE = 3  # of a batch; the dry run has shown that the model takes this, and one less
_ARRANGEMENTS = 8  # more than the ways to order or group that many rows, as one of them sees it
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUNDS_S = 2, 16, 0.3
_CALLS, _CALLS_S, _MOST_VALUES = 256, 3, 1024  # of each statistical test
_SIGNIFICANT = 7  # standard deviations, which chance gives once in 10^11 values
# Another batch size may run other kernels, whose rounding differs even inside a float32 model.
_ACROSS_SIZES = 0.1


class Dependence(Enum):
    NONE = auto()
    ON_THE_BATCH = auto()
    ON_EARLIER_CALLS = auto()
    MAYBE_ON_THE_BATCH = auto()  # a sample changes with it, but perhaps not its distribution
    UNREPEATABLE = auto()  # its replies vary, but by nothing that could be shown
    UNTESTED = auto()  # no two states could be made that differ


def find_dependence(probe: Probe, tolerance: float, may_be_extreme: bool) -> Dependence:
    """`tolerance` is the relative error that rounding explains."""
    until_s, rounds, had_extreme = time.monotonic() + _ROUNDS_S, list[np.ndarray](), False
    probe.ask_seeded(probe.states(_SIZE, is_extreme=False))  # it may draw noise for the next call
    for number in range(_MOST_ROUNDS):
        if may_be_extreme and number % 2:
            with contextlib.suppress(Exception):  # the model may refuse such states
                rounds += _one_round(probe, tolerance, is_extreme=True)
                had_extreme = True
        else:
            rounds += _one_round(probe, tolerance, is_extreme=False)
        if number + 1 >= _FEWEST_ROUNDS and time.monotonic() > until_s:
            break
    if not rounds:
        return Dependence.UNTESTED
    if has_hidden_state(probe, _SIZE, tolerance):
        return Dependence.ON_EARLIER_CALLS
    # Rounding may tip a close choice now and then, such as an argmax.
    after_others, beside_others, in_another_size = np.mean(rounds, 0) > 2 * tolerance
    if after_others and _follows_a_pattern(probe, tolerance):
        return Dependence.ON_EARLIER_CALLS
    if beside_others and not after_others and _varies_freely(probe, tolerance):
        return Dependence.ON_THE_BATCH
    # A model that sorts or routes its rows gives them other random numbers beside other states.
    if after_others or (beside_others and probe.samples):
        if found := _by_statistics(probe, tolerance, had_extreme):
            return found
        if after_others:
            return Dependence.UNREPEATABLE
        return Dependence.MAYBE_ON_THE_BATCH if probe.draws_alike else Dependence.NONE
    if beside_others or (in_another_size and not probe.samples):
        return Dependence.ON_THE_BATCH
    return Dependence.NONE


def _one_round(probe: Probe, tolerance: float, is_extreme: bool) -> list[np.ndarray]:
    """The shares of replies that change after other calls, beside other states and in another size.

    Empty if there are no other states.
    """
    own, others = (probe.states(_SIZE, is_extreme) for _ in range(2))
    if own.tobytes() == others.tobytes():
        return []
    first, theirs = probe.ask_seeded(own), probe.ask_seeded(others)
    fewer = probe.ask_seeded(own[1:], is_full=False)  # a queue may be emptied by a new size
    after = differing_rows(theirs, probe.ask_seeded(others), tolerance)
    after |= differing_rows(first, probe.ask_seeded(own), tolerance)

    row, mixed = probe.rng.integers(_SIZE), others.copy()
    mixed[row] = own[row]
    beside = probe.ask_seeded(mixed)
    is_moved = differing_rows(first, beside, tolerance)[row]
    for states, replies in [(own, first), (mixed, beside)] * 2 if is_moved else []:
        after |= differing_rows(replies, probe.ask_seeded(states), tolerance)  # or was it chance?

    is_resized = any(
        differing_rows([before[1:]], [now], _ACROSS_SIZES).all()
        for before, now in zip(first, fewer)
        if before.dtype.kind == "f"
    )
    return [np.array([after.mean(), is_moved, is_resized])]


def _varies_freely(probe: Probe, tolerance: float) -> bool:
    """Whether other states give one state more replies than rearranging the rows could."""
    own, distinct = probe.states(_SIZE, is_extreme=False)[-1], list[Replies]()
    for _ in range(2 * _ARRANGEMENTS):
        states = probe.states(_SIZE, is_extreme=False)
        states[-1] = own
        reply = [output[-1:] for output in probe.ask_seeded(states)]
        if all(differing_rows(reply, other, tolerance).any() for other in distinct):
            distinct.append(reply)
    return len(distinct) > _ARRANGEMENTS and probe.draws_alike


def _follows_a_pattern(probe: Probe, tolerance: float) -> bool:
    """Send one batch again and again. A queue's replies then cycle, and a counter's drift."""
    states = probe.states(_SIZE, is_extreme=False)
    values, least = _last_rows((probe.ask_seeded(states) for _ in range(_CALLS)), tolerance)
    residuals = _residuals(values, np.zeros(len(values)), least)
    lags = range(1, len(residuals) // 2 + 1)
    return any(_are_correlated(residuals[lag:], residuals[:-lag]) for lag in lags)


def _by_statistics(probe: Probe, tolerance: float, is_extreme: bool) -> Dependence | None:
    """Send one of two states beside one of two batches, both chosen at random, again and again.

    What the state leaves unexplained of a sound model's reply is then pure chance: it goes neither
    with the batch, nor with the call before.
    """
    choices = probe.rng.integers(2, size=(_CALLS, 2))
    try:
        values, least = _last_rows(_calls(probe, choices, is_extreme), tolerance)
    except Exception as error:
        if not is_extreme or is_out_of_memory(error):
            raise
        values, least = _last_rows(_calls(probe, choices, False), tolerance)
    mine, theirs = choices[: len(values)].T
    mine_signs, their_signs = (2 * chosen[:, None] - 1 for chosen in (mine, theirs))
    residuals = _residuals(values, 2 * mine + theirs, least)
    histories = (residuals, mine_signs, their_signs)
    if any(_are_correlated(residuals[1:], history[:-1]) for history in histories):
        return Dependence.ON_EARLIER_CALLS
    if _are_correlated(_residuals(values, mine, least), their_signs):
        return Dependence.ON_THE_BATCH
    return None


def _calls(probe: Probe, choices: np.ndarray, is_extreme: bool) -> Iterator[Replies]:
    """Each choice names the last state of a batch, and the states before it."""
    own, others = ([probe.states(_SIZE, is_extreme) for _ in range(2)] for _ in range(2))
    for mine, theirs in choices:
        states = others[theirs].copy()
        states[-1] = own[mine][-1]
        yield probe.ask(states)


def _last_rows(calls: Iterator[Replies], tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """A row of numbers for each call that there is time for, and each column's rounding error."""
    rows, until_s = [], time.monotonic() + _CALLS_S
    for replies in calls:
        rows.append([output[-1, :_MOST_VALUES] for output in replies])
        if time.monotonic() > until_s:
            break
    outputs = [np.array(output) for output in zip(*rows)]
    least = np.hstack([rounding_of(output, tolerance).mean(0) for output in outputs])
    return np.nan_to_num(np.hstack(outputs).real.astype(np.float64), posinf=0, neginf=0), least


def _residuals(values: np.ndarray, groups: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The values less their group's mean. A column that varies by `least` or less is all zero."""
    residuals = values.copy()
    for group in np.unique(groups):
        residuals[groups == group] -= values[groups == group].mean(0)
    return residuals * (residuals.std(0) > least)


def _are_correlated(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether any column's products sum to more than chance allows, whatever their distribution."""
    products = one * other
    # Either measure of chance alone would be too small for some runs of rare events.
    if_unrelated = np.linalg.norm(one, axis=0) * np.linalg.norm(other, axis=0) / len(one) ** 0.5
    chance = np.maximum(np.linalg.norm(products, axis=0), if_unrelated)
    return bool((np.abs(products.sum(0)) > _SIGNIFICANT * chance).any())
