"""The owner's half of an update: check new weights, and copy them to where the agent reads them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.errors import BadInput, in_one_line

_MOST_NAMED = 3


@dataclass(frozen=True)
class Entry:
    """One tensor's place in the file of memory that the two share."""

    shape: tuple[int, ...]
    dtype: str
    offset: int


def stage(state_dict: Mapping[str, Any], entries: Mapping[str, Entry], fd: int) -> None:
    """The agent reads the file only when it is told to, so a failure halfway does no harm."""
    _check_keys(state_dict, entries)
    for name, entry in entries.items():
        data, at = _as_array(name, state_dict[name], entry).view(np.uint8), entry.offset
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


def _as_array(name: str, value: Any, entry: Entry) -> np.ndarray:
    """Flat, and of the entry's dtype."""
    try:
        if hasattr(value, "detach"):  # a tensor; matched so, to need no torch
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        array = np.asarray(value).astype(entry.dtype, "C", "same_kind", copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadInput(
            f"the state_dict's {name!r} cannot be read as {entry.dtype}: {in_one_line(error)}"
        ) from None
    if array.shape != entry.shape:
        raise BadInput(
            f"the state_dict's {name!r} has shape {array.shape}, but the served model's has "
            f"{entry.shape}"
        )
    return array.reshape(-1)
