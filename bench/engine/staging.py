"""The caller's half of an update: check new weights, and copy them to a file for the agent."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from bench.errors import BadInput, in_one_line
from bench.wire.casting import cast, to_array

_MOST_NAMED = 3
# The example's answer would not show that, if the model ends in an argmax.
_HOLDS_NAN = "holds NaN; has the training diverged? The old weights go on serving"


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies in the file."""

    shape: tuple[int, ...]
    dtype: str
    offset: int  # tied weights have the same
    runs_as_float16: bool = False
    may_be_nan: bool = False  # since it was at the start


@dataclass(frozen=True)
class WeightFacts:
    """What an update of one model must be like."""

    fixed_because: str | None = None  # why there can be none
    takes_any_nesting: bool = False  # the model has its own `load_state_dict`
    entries: dict[str, Entry] = field(default_factory=dict)
    extras: dict[str, Entry] = field(default_factory=dict)  # what may change beside the weights
    layers: dict[str, str] = field(default_factory=dict)  # a stable-baselines3 policy's classes


def pickled_nesting(weights: Any) -> bytes:
    """The same nesting, with a NumPy array for each array of any library."""

    def as_numpy(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: as_numpy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(as_numpy, value))
        if not (hasattr(value, "__array__") or isinstance(value, float)):
            return value
        array = to_array(value, "the weights") if hasattr(value, "detach") else np.asarray(value)
        if (array != array).any():
            raise BadInput(f"an array of the weights {_HOLDS_NAN}")
        return value if type(value) is float else array

    try:
        return bytes(cloudpickle.dumps(as_numpy(weights)))
    except (TypeError, pickle.PicklingError) as error:
        raise BadInput(f"the weights cannot be copied: {in_one_line(error)}") from None


def stage(state_dict: Mapping[str, Any], entries: Mapping[str, Entry], fd: int) -> None:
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
    if array.dtype.kind == "f" and array.size and not entry.may_be_nan and np.isnan(array.min()):
        raise BadInput(f"{name} {_HOLDS_NAN}")
    return array
