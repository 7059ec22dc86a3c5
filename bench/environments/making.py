"""From the text of `--env` to an environment, or to one line that says why not."""

import contextlib
import importlib
import importlib.util
from typing import Any

from bench.errors import BadInput, in_one_line
from bench.plan import user_code

# A sign in an ID, and the module that registers such IDs when it is imported.
_FAMILIES = {
    "ALE/": "ale_py",
    "NoFrameskip": "ale_py",
    "MiniGrid-": "minigrid",
    "BabyAI-": "minigrid",
}


def start(name: str, seed: int) -> tuple[Any, Any]:
    """A new environment, and its first observation."""
    try:
        import gymnasium
    except ImportError:
        raise BadInput("--env needs gymnasium: pip install gymnasium") from None
    try:
        env = _make(name)
        if not isinstance(env, gymnasium.Env):
            raise BadInput(
                f"it gives a {type(env).__name__}; return one gymnasium.Env, and set --in_flight "
                "or --states_per_request for several"
            )
        observation, _ = env.reset(seed=seed)
        if not (hasattr(env, "observation_space") and hasattr(env, "action_space")):
            raise BadInput("it needs an observation_space and an action_space")
    except (BadInput, gymnasium.error.Error) as error:
        raise BadInput(f"--env {name}: {' '.join(str(error).split())}") from None
    except (Exception, SystemExit) as error:
        line = user_code.last_own_line(error)
        location = f" (at {line.filename}, line {line.lineno})" if line else ""
        raise BadInput(f"--env {name}: {in_one_line(error)}{location}") from None
    return env, observation


def _make(name: str) -> Any:
    import gymnasium

    source, _, last = name.rpartition(":")
    if source:
        found = getattr(user_code.import_source(source), last, None)
        is_registered = any(last in (spec.id, spec.name) for spec in gymnasium.registry.values())
        is_file = source.endswith(".py")
        if callable(found) and (is_file or not is_registered):
            return found()
        if is_file and not is_registered:
            raise BadInput(f"{source} has no function called {last}, and registers no such ID")
    elif last not in gymnasium.registry:
        _register_family_of(last)
    # Its checker would warn, in every process, of the dtypes that we cast anyway.
    return gymnasium.make(last, disable_env_checker=True)


def _register_family_of(name: str) -> None:
    modules = [module for sign, module in _FAMILIES.items() if sign in name]
    if modules and not importlib.util.find_spec(modules[0]):
        raise BadInput(f"it needs a package: pip install {modules[0].replace('_', '-')}")
    if modules and modules[0] != "ale_py":
        importlib.import_module(modules[0])
        return
    with contextlib.suppress(ImportError):  # Atari's older IDs, such as Pong-v4, bear no sign
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each game prints a banner
