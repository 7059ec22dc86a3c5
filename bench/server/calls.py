"""What the control calls of a server carry."""

from typing import Literal

from msgspec import Struct

from bench.engine.staging import WeightFacts
from bench.engine.stats import Figures

# With several agents, all test new weights before any serves them.
Updating = Literal["test and serve", "test only", "tested elsewhere"]


class ModelFacts(Struct, frozen=True, kw_only=True):
    number: int  # unlike its name, this is never used again
    description: bytes  # a pickled `Description`, for its clients
    capacity: int  # the most clients
    weights: WeightFacts
    workers_normalise: bool  # for a stable-baselines3 model
    warnings: tuple[str, ...]


class AgentFigures(Struct, frozen=True):
    whole: Figures
    models: dict[str, Figures]
    new_clients: int  # too new to show in the figures
