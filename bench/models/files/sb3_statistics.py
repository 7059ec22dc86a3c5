"""VecNormalize's statistics, which a stable-baselines3 model needs but does not save."""

import contextlib
import itertools
import json
import os
import pickle
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from bench.errors import BadInput, in_one_line
from bench.models.source import Remark
from bench.plan.settings import ModelArgs

Statistics = dict[str | None, dict[str, np.ndarray]]  # by the observation's key; None for a Box
_PATTERNS = ("*.pkl", "*.pickle", "*[nN]orm*")
_LIKELY_NAME = re.compile(r"vec.?norm.*\.(pkl|pickle)$", re.IGNORECASE)


def choose(named: object, own: Any, space: Any, model_args: ModelArgs) -> Any:
    """The VecNormalize to apply, or None. `own` is the one that a live model came with."""
    if named is False:
        return None
    if named is True and own is not None:
        return own
    saved = _read_file(named)
    if own is not None and _as_lists(own, space) != _as_lists(saved, space):
        raise BadInput(
            f"the model's own VecNormalize has other statistics than {named}, which --model_args "
            f"or the config names. To apply the model's own, set --model_args "
            f"{_with(model_args, True)}; to apply that file's, pass the path of the saved model"
        )
    return saved


def _as_lists(wrapper: Any, space: Any) -> object:
    found = statistics_of(wrapper, space)
    return {key: [values.tolist() for values in each.values()] for key, each in found.items()}


def _with(model_args: ModelArgs, value: object) -> str:
    return shlex.quote(json.dumps(model_args | {"vecnormalize": value}, ensure_ascii=False))


def _read_file(name: object) -> Any:
    """The VecNormalize that `model_args` names."""
    from stable_baselines3.common.vec_env import VecNormalize

    if not isinstance(name, str):
        raise BadInput(
            f"vecnormalize in --model_args is {name!r}; give the file that VecNormalize.save "
            "wrote, or false if the observations need no normalising here"
        )
    try:
        with open(os.path.expanduser(name), "rb") as file:
            found = pickle.load(file)
    except Exception as error:
        raise BadInput(
            f"cannot read VecNormalize's statistics {name}: {in_one_line(error)}"
        ) from None
    if not isinstance(found, VecNormalize):
        raise BadInput(
            f"{name} holds a {type(found).__name__}; give the file that VecNormalize.save wrote"
        )
    return found


def statistics_of(wrapper: Any, space: Any) -> Statistics:
    """A VecNormalize's statistics, shaped for that observation space. Empty without one."""
    if wrapper is None or not wrapper.norm_obs:
        return {}
    by_key, found = {None: wrapper.obs_rms}, Statistics()
    if isinstance(wrapper.obs_rms, dict):
        by_key = {key: wrapper.obs_rms[key] for key in wrapper.norm_obs_keys}
    shapes = {key: part.shape for key, part in getattr(space, "spaces", {None: space}).items()}
    for key, each in by_key.items():
        mean, std, expected = each.mean, np.sqrt(each.var + wrapper.epsilon), shapes.get(key)
        if mean.shape != expected and mean.ndim == 3 and mean.transpose(2, 0, 1).shape == expected:
            mean, std = mean.transpose(2, 0, 1), std.transpose(2, 0, 1)
        if mean.shape != expected:
            raise BadInput(
                f"VecNormalize's statistics{f' of {key!r}' if key else ''} have shape "
                f"{mean.shape}, but the policy observes {space}. Give this policy's statistics; "
                "or if another wrapper, such as VecFrameStack, came after VecNormalize, apply "
                "both in the worker and set vecnormalize to false"
            )
        found[key] = {"mean": mean, "std": std, "clip": np.array(wrapper.clip_obs, np.float64)}
    return found


def remark_if_missing(path: Path | None, algorithm: Any, model_args: ModelArgs) -> Remark | None:
    """What to say of a model whose statistics were neither given nor declined."""
    from gymnasium import spaces
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

    if not isinstance(algorithm.observation_space, spaces.Box | spaces.Dict):
        return None  # VecNormalize cannot normalise those
    name, files = path.name if path else "The model", _likely_files(path.parent) if path else []
    # Off-policy algorithms set this attribute with VecNormalize and without.
    cannot_show = isinstance(algorithm, OffPolicyAlgorithm)
    is_shown = algorithm._last_original_obs is not None and not cannot_show
    if is_shown:
        cause = f"{name} was trained under VecNormalize, whose statistics it does not hold"
    elif files:
        cause = f"{name} may have been trained under VecNormalize, as {files[0]} lies near it"
    elif cannot_show:
        cause = f"{name} is off-policy, and cannot show whether it was trained under VecNormalize"
    else:
        return None
    given = _with(model_args, files[0] if len(files) == 1 else "FILE")
    if len(files) > 1:
        given += f", where FILE may be {' or '.join(files[:3])}"
    return Remark(
        "refusal" if is_shown or files else "warning",
        f"{cause}. Without those statistics such a policy gives wrong actions. To apply them, set "
        f"--model_args {given}. If it needs none, or your workers normalise, set "
        f"--model_args {_with(model_args, False)}.",
    )


def _likely_files(folder: Path) -> list[str]:
    """Find VecNormalize files in or just below a folder by class name, without unpickling."""
    found = set()
    for below, pattern in itertools.product(("", "*/"), _PATTERNS):
        for path in folder.glob(below + pattern):
            with contextlib.suppress(OSError):
                if path.is_file() and (_LIKELY_NAME.search(path.name) or _names_the_class(path)):
                    found.add(min(os.path.relpath(path), str(path), key=len))
    return sorted(found, key=lambda name: (name.count(os.sep), name))


def _names_the_class(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(100)
    return start.startswith(b"\x80") and b"VecNormalize" in start
