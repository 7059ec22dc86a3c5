"""Turn a user's value into an array of a given dtype, unless that would change it."""

from typing import Any

import numpy as np

from bench.errors import BadInput, in_one_line
from bench.host.tracebacks import reraise_if_users

_LARGEST_FLOAT16 = np.finfo(np.float16).max


def to_array(value: Any, name: str) -> np.ndarray:
    """From an array of any library, a number, or lists of those. `name` is for the message."""
    if type(value) is np.ndarray:
        return value
    try:
        array = np.asarray(_readable(value))
    except (TypeError, ValueError, RuntimeError) as error:
        reraise_if_users(error)
        raise BadInput(f"{name} cannot be read as an array: {in_one_line(error)}") from None
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def cast(array: np.ndarray, dtype: Any, name: str, runs_as_float16: bool = False) -> np.ndarray:
    """Raises `BadInput` if any value would change, other than a float by rounding.

    With `runs_as_float16`, the values must also survive that later cast.
    """
    if runs_as_float16:
        array = cast(array, dtype, name)
        if array.size and not np.abs(array).max() <= _LARGEST_FLOAT16:  # casting is much slower
            cast(array, np.float16, name)
    if array.dtype == dtype:
        return array
    wanted = np.dtype(dtype)
    if array.dtype.kind not in ("fiubc" if wanted.kind == "c" else "fiub"):
        raise BadInput(f"{name} is {array.dtype}, with values that {wanted} cannot hold")
    with np.errstate(all="ignore"):
        result = array.astype(wanted)
        if array.dtype.kind in "fc" and wanted.kind in "fc":
            is_changed = np.isinf(result)
            if is_changed.any():
                is_changed &= np.isfinite(array)
        else:  # comparing may itself round a large integer, so also cast it back
            is_changed = (result != array) | (result.astype(array.dtype) != array)
    if is_changed.any():
        raise BadInput(f"{name} has the value {array[is_changed][0]}, which {wanted} cannot hold")
    return result


def _readable(value: Any) -> Any:
    """What NumPy would refuse to read, or would read without its mask."""
    if hasattr(value, "detach"):  # a torch tensor; matched so, to need no torch
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [_readable(item) for item in value]
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise ValueError("its mask would be lost; fill it, or send the mask as another input")
    return value
