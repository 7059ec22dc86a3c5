"""What the coordinator hands to the members of a group, and what it gets back."""

from dataclasses import replace

from msgspec import Struct

from bench.plan.engine import EngineSpec, engine_spec
from bench.plan.settings import ModelArgs, Options, Point
from bench.store.curve import Curve
from bench.store.headers import ProcessHeader, ThinkTimes
from bench.wire.handshake import Address
from bench.wire.layout import Signature
from bench.wire.slots import Slots


class Job(Struct, frozen=True, kw_only=True):
    """One measurement of one point."""

    point: Point
    transport: str  # `rpc` resolved to its wire
    model_args: ModelArgs | None = None
    curves: dict[str, Curve] = {}
    think_times: ThinkTimes | None = None  # those of the point's `--think_from`
    profile: bool = False
    finds_steps: bool = False  # after the load, look for sizes at which the model's cost jumps
    timeout_s: float = Options.timeout_s  # of a request to a target
    run_id: str = ""  # equal for jobs that may share a compiled model

    def engine(self, index: int) -> EngineSpec:
        """The engine of the nth agent, or with `local` of the nth observer."""
        point = replace(self.point, transport=self.transport)
        curve = self.curves.get(point.device_of(index))
        return engine_spec(point, index, self.model_args, curve, self.run_id)


class Collected(Struct, frozen=True):
    """What a member recorded. A message is copied several times, so long tables come in parts."""

    header: ProcessHeader
    first_rows: dict[str, bytes]
    lengths: dict[str, int]


class Endpoint(Struct, frozen=True):
    """All that an observer needs in order to send requests to its agent."""

    address: Address
    slots: Slots
    signature: Signature
