"""What a client needs to know of its server."""

from dataclasses import dataclass
from typing import Any

from bench.environments.adapter import EnvAdapter
from bench.store.server_recording import RecordingSettings
from bench.wire.layout import Signature
from bench.wire.slots import Slots


@dataclass(frozen=True, repr=False)
class ConnectionInfo:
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
