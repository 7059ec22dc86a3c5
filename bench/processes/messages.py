"""Every message between two of our processes."""

import enum
from typing import Any, Literal

from msgspec import Struct

from bench.errors import RunFailed
from bench.plan.engine import EngineSpec
from bench.plan.settings import Role
from bench.roles.job import Job
from bench.store.server_recording import RecordingSettings
from bench.wire.handshake import Address


class Host(Struct, frozen=True, kw_only=True):
    """What a fork server finds on its host."""

    name: str
    host_id: str  # equal for hosts that can share memory
    platform: str
    torch_problem: str | None  # why no member can run there
    rpc_problem: str | None  # why torch RPC cannot be used there
    torch: str
    cuda: str | None
    gpus: int
    has_cuda_toolkit: bool
    file_limit: int
    missing_files: list[str]


class MemberSpec(Struct, frozen=True, kw_only=True, tag=True):
    """All that a fork server needs to start one member. Each role has its own kind."""

    name: str
    rank: int
    timeout_s: float
    uses_gpu: bool


class GroupMemberSpec(MemberSpec, frozen=True, kw_only=True):
    members: list[str]  # the coordinator first, and without the empty ranks of `local`
    address: str  # where it listens
    transport: str  # of the requests; control calls go over torch RPC only if those do


class CoordinatorSpec(GroupMemberSpec, frozen=True, kw_only=True):
    job: Job
    folder: str
    point: int  # the index under which the measurement is saved
    repeat: int
    port: int | None  # where the group meets; None takes the default, or a free one
    spare_ranks: int


class FollowerSpec(GroupMemberSpec, frozen=True, kw_only=True):
    role: Role
    coordinator: Address
    clock_skew_s: float
    runs_users_code: bool


class TimerSpec(MemberSpec, frozen=True, kw_only=True):
    """The one process of `forward`, which joins no group."""

    job: Job
    sizes: list[int]
    folder: str


AnySpec = CoordinatorSpec | FollowerSpec | TimerSpec


class Message(Struct, frozen=True, tag=True):
    pass


class Beat(Message, frozen=True):
    """The sender is alive."""


# From the supervisor to a fork server.


class Inspect(Message, frozen=True):
    """Change to `cwd` if it is given, and answer with `Inspected`."""

    files: list[str]  # which it should look for
    cwd: str | None


class Digest(Message, frozen=True):
    """Answer with `Digested`."""

    paths: list[str]


class Start(Message, frozen=True):
    spec: AnySpec


class EndGroup(Message, frozen=True):
    """End every member, and answer with `GroupEnded`.

    If the group went well, each member gets this too, and exits by itself.
    """

    went_well: bool


class Exit(Message, frozen=True):
    exit_code: int
    message: str


# From a fork server to the supervisor.


class Hello(Message, frozen=True):
    host: str


class Inspected(Message, frozen=True):
    host: Host


class Digested(Message, frozen=True):
    digests: dict[str, str]  # by path


class GroupEnded(Message, frozen=True):
    pass


class Signalled(Message, frozen=True):
    name: str


# From a member to the supervisor, through the member's fork server.


class Listening(Message, frozen=True):
    """The coordinator is ready for the others to join."""

    address: Address


class Notice(Message, frozen=True):
    """A line for the user."""

    text: str
    topic: str | None = None  # makes it a warning that is shown once in a run


class Joining(Message, frozen=True):
    """The sender has made more connections since it last said so."""


class AllJoined(Message, frozen=True):
    """The coordinator has met every member."""


class FilesRead(Message, frozen=True):
    """The user's files that the sender read as it set up, and those that it wrote."""

    paths: list[str]
    written: list[str]


class Done(Message, frozen=True):
    """The measurement is saved."""


class Blame(enum.IntEnum):
    """One fault makes many processes fail. The lowest is the one to report."""

    CAUSE = 0
    HANG = 1
    INTERRUPT = 2
    SIGNALLED = 3  # perhaps by torchrun, because of something else
    CONSEQUENCE = 4


FailureKind = Literal["out of memory", "wrong answers", "no answers"]


class Failure(Message, frozen=True):
    blame: Blame
    text: str
    detail: str = ""
    exit_code: int = RunFailed.exit_code
    kind: FailureKind | None = None
    is_lasting: bool = False  # the same settings and files would fail again


class StartServer(Message, frozen=True, kw_only=True):
    """From the owner of a `bench.Server` to its supervisor. Any later message closes the server."""

    engine: EngineSpec  # of the first agent and model
    host: str
    port: int  # 0 takes a free one
    timeout_s: float
    control_token: bytes
    key: bytes  # of the seals on models' descriptions
    record: RecordingSettings | None
    scratch: str  # a folder that compiling may make

    @property
    def stamps_delay_s(self) -> float:
        """How long to wait for an idle client's last stamps, which `tcp` holds back."""
        return 0.25 if self.record and self.engine.server.transport == "tcp" else 0


# From a caller, such as a coordinator, to a member or a server, and back.


class Call(Message, frozen=True):
    number: int
    method: str
    args: tuple[Any, ...]


class Answer(Message, frozen=True):
    number: int
    value: Any
    failure: Failure | None = None  # if the call was declined


AnyMessage = (
    Beat
    | Inspect
    | Digest
    | Start
    | EndGroup
    | Exit
    | Hello
    | Inspected
    | Digested
    | GroupEnded
    | Signalled
    | Listening
    | Notice
    | Joining
    | AllJoined
    | FilesRead
    | Done
    | StartServer
    | Call
    | Answer
    | Failure
)
