"""A `.zip` of stable-baselines3 or sb3-contrib, read by the library's own `load`."""

import importlib
import io
import json
import pickle
import sys
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench.errors import BadInput
from bench.models.files import sb3_statistics
from bench.models.files.sb3_policy import Predictor, overrides_of
from bench.models.source import Remark, SavedModel, Source
from bench.plan.settings import ModelArgs
from bench.wire.layout import Layout
from bench.wire.nesting import KeyPath

ARGUMENTS = ("deterministic", "vecnormalize")
# What only training needs. Another Python may fail to unpickle it, a buffer may take gigabytes, and
# HER's needs an environment.
_NOT_LOADED: dict[str, Any] = {
    **dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "exploration_schedule"), 0.0),
    **dict.fromkeys(("replay_buffer_class", "rollout_buffer_class", "replay_buffer")),
    **dict.fromkeys(("clip_range_vf", "action_noise", "env", "seed")),
    **dict.fromkeys(("buffer_size", "n_steps", "n_envs"), 1),
    **{"replay_buffer_kwargs": {}, "rollout_buffer_kwargs": {}},
    **{"optimize_memory_usage": False, "verbose": 0},
}


def read(path: Path, method: str | None, model_args: ModelArgs) -> Source:
    return _source(_load(path, path.name), None, path, False, method, model_args)


def read_saved(saved: SavedModel, method: str | None) -> Source:
    if unknown := sorted(saved.model_args.keys() - set(ARGUMENTS)):
        raise BadInput(
            f"--model_args has {unknown[0]}, but the model takes {' or '.join(ARGUMENTS)}"
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        algorithm = _load(io.BytesIO(saved.archive), "the model")
    wrapper = pickle.loads(saved.statistics) if saved.statistics else None
    return _source(algorithm, wrapper, None, saved.has_env, method, saved.model_args)


def _load(file: Path | io.BytesIO, name: str) -> Any:
    base = _algorithm_of(file, name)

    class OnlyThePolicy(base):  # type: ignore[valid-type, misc]
        def set_parameters(self, saved: Any, *args: Any, **kwargs: Any) -> None:
            super().set_parameters({"policy": saved["policy"]}, *args, **kwargs)

        def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
            return ["policy"], []

    # Giving parameters to an optimizer would import torch's compiler, which takes seconds.
    with mock.patch.object(torch.optim.Optimizer, "add_param_group", lambda *args: None):
        return OnlyThePolicy.load(file, device="cpu", custom_objects=_NOT_LOADED)


def _algorithm_of(file: Path | io.BytesIO, name: str) -> Any:
    """Choose an algorithm by the file's policy: those with the same kind predict alike."""
    from stable_baselines3.common.save_util import json_to_data

    with zipfile.ZipFile(file) as archive:
        saved = json.loads(archive.read("data")) if "data" in archive.namelist() else {}
        if "policy_class" not in saved or "policy.pth" not in archive.namelist():
            raise BadInput(f"{name} holds no policy; pass the file that model.save() wrote")
    if isinstance(file, io.BytesIO):
        file.seek(0)
    wanted = {key: saved[key] for key in ("policy_class", "policy_kwargs") if key in saved}
    remedy = "load it in a function of a file that has its classes, as --model FILE.py:NAME"
    try:
        found = json_to_data(json.dumps(wanted))
    except ModuleNotFoundError as error:
        if error.name == "sb3_contrib":
            remedy = "pip install sb3-contrib"
        raise BadInput(f"{name} needs the module {error.name}; {remedy}") from None
    if lost := wanted.keys() - found.keys():  # `load` would go on with a default network
        raise BadInput(f"{name} has a {min(lost)} that cannot be unpickled here; {remedy}")
    libraries = [importlib.import_module("stable_baselines3"), sys.modules.get("sb3_contrib")]
    by_policy = {
        policy: algorithm
        for library in filter(None, libraries)
        for algorithm in vars(library).values()
        for policy in getattr(algorithm, "policy_aliases", {}).values()
    }
    for kind in found["policy_class"].__mro__:
        if kind in by_policy:
            return by_policy[kind]
    raise BadInput(f"{name} has a policy of no known algorithm; {remedy}")


def _source(
    algorithm: Any,
    wrapper: Any,
    path: Path | None,
    has_env: bool,
    method: str | None,
    model_args: ModelArgs,
) -> Source:
    """`wrapper` is the VecNormalize that a live model came with."""
    deterministic, remark = model_args.get("deterministic", True), None
    if deterministic not in (True, False):
        raise BadInput(f"deterministic in --model_args is {deterministic!r}; give true or false")
    if (named := model_args.get("vecnormalize")) is not None:
        wrapper = sb3_statistics.choose(named, wrapper, algorithm.observation_space, model_args)
    elif not has_env:
        remark = sb3_statistics.remark_if_missing(path, algorithm, model_args)
    remarks = [remark] if remark else []
    remarks += [Remark("refusal", text) for text in overrides_of(algorithm.policy, wrapper)]
    statistics = sb3_statistics.statistics_of(wrapper, algorithm.observation_space)
    _check_method(algorithm.policy, method)
    model = Predictor(algorithm, statistics, deterministic, method)

    raw = getattr(wrapper, "__dict__", {}).get("old_obs") if statistics else None
    example, images = _observation(
        algorithm.observation_space, raw, set(statistics), named is False
    )
    batch_second: set[KeyPath] = set()
    if model.is_maskable or model.is_recurrent:
        example, images = {"observation": example}, {("observation", *each) for each in images}
    if model.is_maskable:
        example["action_masks"] = np.ones(algorithm.policy.action_net.out_features, bool)
    if model.is_recurrent:
        layers, _, units = algorithm.policy.lstm_hidden_state_shape
        zeros = np.zeros((layers, units), np.float32)
        example |= {"state": (zeros, zeros), "episode_start": np.array(True)}
        batch_second = {("state", 0), ("state", 1)}
    state = Layout.of(example)
    fields = tuple(replace(field, is_image=field.path in images) for field in state.fields)
    return Source(
        model,
        example,
        frozenset(batch_second),
        remarks=tuple(remarks),
        wrapped=algorithm.policy,
        state=replace(state, fields=fields),
    )


def _check_method(policy: Any, method: str | None) -> None:
    if method == "predict" or (method and hasattr(policy, "lstm_actor")):
        raise BadInput("this policy answers as `predict` does without --model_method; leave it out")
    if method and not callable(getattr(policy, method, None)):
        raise BadInput(f"--model_method {method}: {type(policy).__name__} has no such method")


def _observation(
    space: Any, raw: Any, normalised: set[str | None], may_be_normalised: bool
) -> tuple[Any, set[KeyPath]]:
    """An example, and the paths of its images. `raw` is VecNormalize's last batch, if it has one.

    For an image that it normalises, only that batch shows the dtype that the environment gives.
    """
    from gymnasium import spaces
    from stable_baselines3.common.preprocessing import is_image_space

    is_dict = isinstance(space, spaces.Dict)
    example, images = {}, set[KeyPath]()
    for key, part in space.spaces.items() if is_dict else [(None, space)]:
        last = raw.get(key) if isinstance(raw, dict) else raw
        dtype = last.dtype if key in normalised and last is not None else part.dtype
        if may_be_normalised and isinstance(part, spaces.Box) and not is_image_space(part):
            dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)  # a worker sends fractions
        example[key] = np.zeros(part.shape, dtype)
        if is_image_space(part) or (
            dtype == np.uint8 and len(part.shape) == 3 and last is not None
        ):
            images.add((key,) if is_dict else ())
    return example if is_dict else example[None], images
