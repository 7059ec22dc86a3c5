"""What a server's client says after the handshake's hello, and how it learns of a model."""

import hashlib
import hmac
import struct

import msgspec

from bench.client.description import Description, unpickled
from bench.errors import RunFailed

DEFAULT_MODEL = "default"
LENGTH = struct.Struct("<H")
SEAL_BYTES = hashlib.sha256().digest_size


class Greeting(msgspec.Struct, frozen=True, kw_only=True):
    """If the model's description has another seal, the client gets that and no slot."""

    model: str
    seal: bytes
    host: str
    clock_host: str
    pid: int
    thread: int

    def encode(self) -> bytes:
        data = msgspec.msgpack.encode(self)
        return LENGTH.pack(len(data)) + data


def seal(pickled: bytes, key: bytes) -> bytes:
    """The key never travels to the server, so nobody else on its port could make a seal."""
    return hmac.digest(key, pickled, "sha256") + pickled


def unseal(sealed: bytes, key: bytes, is_trusted: bool = True) -> Description:
    pickled = sealed[SEAL_BYTES:]
    if not hmac.compare_digest(seal(pickled, key)[:SEAL_BYTES], sealed[:SEAL_BYTES]):
        raise RunFailed("a model's description was cut short, or is not from this client's server")
    return unpickled(pickled, is_trusted)
