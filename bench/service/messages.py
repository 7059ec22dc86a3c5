"""What a server's owner, its supervisor, its agent and its clients hand to each other.

The first three pickle these onto sockets that only they hold. Nothing is ever unpickled from a
client.
"""

from dataclasses import dataclass
from typing import Any, Literal

from bench.plan.serving import ServerPlan
from bench.service.staging import Entry
from bench.serving.layout import Signature
from bench.serving.slots import Slots
from bench.workload.environments.adapter import EnvAdapter

AGENT = "the server's agent"  # its name in a failure's message
INSIDE_AGENT = "ACTORBENCH_AGENT"  # a variable of the agent's environment
Question = Literal["update", "stats"]


@dataclass(frozen=True)
class RecordingSettings:
    """Where and how a server and its clients record."""

    folder: str
    prefix: str  # of its requests' keys, so that several servers can share the folder
    most_states: int  # in a request
    clock_port: int | None = None  # where a client on another host can probe the agent's clock


@dataclass(frozen=True)
class Launch:
    """From the owner to the supervisor."""

    plan: ServerPlan
    host: str
    port: int  # 0 takes a free one
    record: RecordingSettings | None
    scratch: str  # a folder that compiling may make


@dataclass(frozen=True, repr=False)
class Invitation:
    """All that a client needs. Whoever has the token may use the model."""

    transport: str
    addresses: tuple[Any, ...]  # to try in order
    token: bytes
    home: str  # equal for processes that can reach the server without a network
    slots: Slots
    signature: Signature
    adapter: EnvAdapter | None
    timeout_s: float
    record: RecordingSettings | None


@dataclass(frozen=True)
class Ready:
    """From the agent to the owner."""

    invitation: Invitation
    weights: dict[str, Entry]
    extras: dict[str, Entry]  # what an update may change beside them; their offsets are unused
    layers: dict[str, str]  # the class of each part of a stable-baselines3 policy
    fixed_because: str | None  # why the weights cannot be updated
    warnings: tuple[str, ...]
