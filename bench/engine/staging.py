"""The owner's half of an update: check new weights, and copy them to where the agent reads them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.wire.casting import cast, to_array

_MOST_NAMED = 3


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies in the memory file that the owner and the agent share."""

    shape: tuple[int, ...]
    dtype: str
    offset: int  # tied weights have the same
    runs_as_float16: bool = False


def stage(state_dict: Mapping[str, Any], entries: Mapping[str, Entry], fd: int) -> None:
    """The agent reads the file only when it is told to, so a failure halfway does no harm."""
    _check_keys(state_dict, entries)
    first_names: dict[int, str] = {}
    for name, entry in entries.items():
        array, at = fit(name, state_dict[name], entry), entry.offset
        if (first := first_names.setdefault(at, name)) != name:
            if not np.array_equal(array, fit(first, state_dict[first], entry), equal_nan=True):
                raise BadInput(
                    f"the state_dict's {first!r} and {name!r} differ, but they are one tensor in "
                    "the served model; tie them in the model that you train, too"
                )
            continue
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        while data.size:
            written = os.pwrite(fd, data.data, at)
            data, at = data[written:], at + written


def _check_keys(state_dict: object, entries: Mapping[str, Entry]) -> None:
    if not isinstance(state_dict, Mapping):
        raise BadInput(f"update takes net.state_dict(), not a {type(state_dict).__name__}")
    missing = [name for name in entries if name not in state_dict]
    unknown = [name for name in state_dict if name not in entries]
    problems = []
    if missing:
        problems.append(f"it lacks {_some(missing)}")
    if unknown:
        problems.append(f"the model has no {_some(unknown)}")
    if problems:
        text = f"the state_dict does not fit the served model: {', and '.join(problems)}"
        if any(str(name).startswith(("module.", "_orig_mod.")) for name in unknown):
            text += (
                "; DistributedDataParallel and torch.compile add a prefix, so ask the net inside"
            )
        raise BadInput(text)


def _some(names: list[Any]) -> str:
    shown = ", ".join(map(repr, names[:_MOST_NAMED]))
    return f"{shown} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else shown


def fit(key: str, value: Any, entry: Entry) -> np.ndarray:
    """The same values with the entry's dtype, or `BadInput`."""
    name = f"the state_dict's {key!r}"
    array = cast(to_array(value, name), entry.dtype, name, entry.runs_as_float16)
    if array.shape != entry.shape:
        raise BadInput(f"{name} has shape {array.shape}, but the served model's has {entry.shape}")
    return array
