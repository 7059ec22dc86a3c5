"""A live stable-baselines3 model in the owner's process: served at first, or as an update."""

import io
from collections.abc import Collection
from functools import partial
from typing import Any

import cloudpickle

from bench.errors import BadInput
from bench.models.source import SavedModel


def is_sb3_model(model: object) -> bool:
    return hasattr(model, "get_vec_normalize_env") and not isinstance(model, type)


def factory_of(model: Any) -> Any:
    """A function that gives the agent the model and its statistics, as they are now."""
    from bench.models.files.sb3_policy import overrides_of

    if overrides := overrides_of(model):  # its file would not show that
        raise BadInput(overrides[0])
    archive, wrapper = io.BytesIO(), model.get_vec_normalize_env()
    model.save(archive)
    statistics = cloudpickle.dumps(wrapper) if wrapper else None
    return partial(_saved, archive.getvalue(), statistics, model.get_env() is not None)


def extras_of(model: Any, served: Collection[str], workers_normalise: bool) -> dict[str, Any]:
    """The model's statistics and exploration rate, as far as the server has those `served`."""
    from bench.models.files.sb3_policy import EXPLORATION_RATE, extra_name
    from bench.models.files.sb3_statistics import statistics_of

    wrapper = None if workers_normalise else model.get_vec_normalize_env()
    extras: dict[str, Any] = {
        extra_name(key, name): values
        for key, statistics in statistics_of(wrapper, model.observation_space).items()
        for name, values in statistics.items()
    }
    if unserved := [name for name in extras if name not in served]:
        raise BadInput(
            f"the model normalises its observations, but the server does not apply {unserved[0]}. "
            'Start it with model_args={"vecnormalize": FILE}; or if your workers normalise, pass '
            "model.policy.state_dict() to update"
        )
    if EXPLORATION_RATE in served:
        extras[EXPLORATION_RATE] = model.exploration_rate
    return extras


def check_layers(model: Any, served: dict[str, str]) -> None:
    from bench.models.files.sb3_policy import layers_of

    for name, kind in layers_of(model.policy).items():
        if served.get(name, kind) != kind:
            raise BadInput(
                f"the model's {name} is a {kind}, but the served one's is a {served[name]}; an "
                "update changes only weights, so start another server"
            )


def check_nothing_is_left_behind(extras: Collection[str], served: Collection[str]) -> None:
    if not served:  # then a learner without torch need not import it
        return
    from bench.models.files.sb3_policy import EXPLORATION_RATE

    if missing := [name for name in served if name not in {*extras, EXPLORATION_RATE}]:
        raise BadInput(
            f"the server applies {missing[0]}, which this update would leave as it was. Pass the "
            "stable-baselines3 model itself, with its VecNormalize as its env"
        )


def _saved(
    archive: bytes, statistics: bytes | None, has_env: bool, /, **model_args: Any
) -> SavedModel:
    return SavedModel(archive, statistics, has_env, model_args)
