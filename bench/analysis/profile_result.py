"""The numbers of a profile. Each field's name is its key in report.json."""

from msgspec import Struct


class ProfileRow(Struct, frozen=True, kw_only=True):
    name: str
    share: float
    total_s: float
    calls: int
    mean_s: float
    min_s: float
    max_s: float


class HostActivity(Struct, frozen=True):
    """Shares of the time in which no kernel ran, by what the host did meanwhile."""

    launching: float
    allocating: float
    synchronising: float
    copying: float
    other_api: float
    operator: float
    nothing_recorded: float


class ProfiledPart(Struct, frozen=True, kw_only=True):
    """A step, all annotations of one name, or the steady state. Its shares add up to 1."""

    name: str
    count: int
    total_s: float
    kernel_share: float | None
    idle_while: HostActivity | None


class Launching(Struct, frozen=True, kw_only=True):
    """The model's forwards in the steady state, from a first launch to a last kernel."""

    forward_s: float
    kernel_s: float  # the part of that in which a kernel ran
    launches: int


class Profile(Struct, frozen=True, kw_only=True):
    window_s: float
    kernel_share: float | None
    kernel_s: float | None
    launch_s: float | None
    kernels: list[ProfileRow]
    cuda_api: list[ProfileRow]
    cpu_operators: list[ProfileRow]
    kernel_calls: int = 0
    launch_calls: int = 0
    idle_while: HostActivity | None = None
    steps: tuple[ProfiledPart, ...] = ()
    start_up: ProfiledPart | None = None
    steady: ProfiledPart | None = None  # all but the start-up
    launching: Launching | None = None
    # The share of the steady state in which the host waited for a device that shows no work.
    unexplained_wait: float | None = None
