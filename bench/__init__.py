"""actorbench: measure batched inference for RL and self-play."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bench.errors import BadInput, BenchError, ModelError, RunFailed, Stop, Timeout
from bench.version import VERSION as __version__

if TYPE_CHECKING:
    from bench.client.connect import connect
    from bench.server.server import Server

__all__ = [
    "BadInput",
    "BenchError",
    "ModelError",
    "RunFailed",
    "Server",
    "Stop",
    "Timeout",
    "__version__",
    "connect",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that `from bench import timeline` stays light.
    if name in ("run", "load"):
        return getattr(import_module("bench.experiment.api"), name)
    if name == "connect":
        return import_module("bench.client.connect").connect
    if name == "Server":
        return import_module("bench.server.server").Server
    raise AttributeError(f"module 'bench' has no attribute {name!r}")
