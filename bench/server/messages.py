"""What a server's owner, its supervisor, its agent and its clients hand to each other.

The first three pickle these onto sockets that only they hold. Nothing is ever unpickled from a
client.
"""

from dataclasses import dataclass
from typing import Literal

from bench.client.connection import ConnectionInfo
from bench.plan.server import ServerPlan
from bench.server.staging import Entry
from bench.store.server_recording import RecordingSettings

AGENT = "the server's agent"  # its name in a failure's message
INSIDE_AGENT = "ACTORBENCH_AGENT"  # a variable of the agent's environment
Question = Literal["update", "stats"]


@dataclass(frozen=True)
class Launch:
    """From the owner to the supervisor."""

    plan: ServerPlan
    host: str
    port: int  # 0 takes a free one
    record: RecordingSettings | None
    scratch: str  # a folder that compiling may make


@dataclass(frozen=True)
class Ready:
    """From the agent to the owner."""

    info: ConnectionInfo
    weights: dict[str, Entry]
    extras: dict[str, Entry]  # what an update may change beside them; their offsets are unused
    layers: dict[str, str]  # the class of each part of a stable-baselines3 policy
    fixed_because: str | None  # why the weights cannot be updated
    warnings: tuple[str, ...]
