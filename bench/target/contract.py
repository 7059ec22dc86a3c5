"""What a target takes and gives, once it has been looked at."""

from msgspec import Struct

from bench.store.headers import TargetHeader
from bench.wire.layout import Signature
from bench.wire.names import Name


class Input(Struct, frozen=True):
    """How one field of a state travels."""

    name: Name
    dtype: str
    shape: tuple[int, ...]  # of a whole request, in which -1 is the number of states


class Contract(Struct, frozen=True):
    signature: Signature
    inputs: tuple[Input, ...]  # one for each field of the state
    outputs: tuple[Name, ...]  # one for each field of the reply
    header: TargetHeader
