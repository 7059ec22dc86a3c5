"""actorbench: measure batched inference for RL and self-play."""

from importlib import import_module
from typing import Any

from bench.errors import BadInput, BenchError, RunFailed, Stop
from bench.version import VERSION as __version__

__all__ = ["BadInput", "BenchError", "RunFailed", "Stop", "__version__", "load", "run"]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that `from bench import timeline` stays light.
    if name in ("run", "load"):
        return getattr(import_module("bench.experiment.api"), name)
    raise AttributeError(f"module 'bench' has no attribute {name!r}")
