"""The ways a command ends early, each with its exit code."""

import contextlib
from collections.abc import Iterator

_LONGEST_CAUSE = 300


class BenchError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1
    is_lasting = False  # whether the same settings and files would fail again


class RunFailed(BenchError):
    """A process died, hung or raised, or a result could not be written."""


class OutOfMemory(RunFailed):
    """A process could not allocate what its model or a batch needed."""

    is_lasting = True


class WrongAnswers(RunFailed):
    """With graphs, overlap or compiling, the model answers otherwise than in plain calls."""

    is_lasting = True


class NoAnswers(RunFailed):
    """A target failed every measured request of a point."""


class ModelError(RunFailed):
    """The served model raised for this request. The message holds its traceback."""


class Timeout(RunFailed, TimeoutError):
    """A call had no reply within its `timeout_s`. The client stays usable."""


class PeerLost(RunFailed):
    """Another process stopped answering: a consequence, whose cause lies elsewhere."""


class BadInput(BenchError):
    """A setting, file or machine that cannot work."""

    exit_code = 2
    is_lasting = True


class Damaged(BadInput):
    """A file of ours that cannot be decoded, or whose parts contradict each other."""

    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"{path} is damaged: {cause}")
        self._parts = (str(path), str(cause))

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Damaged, self._parts


# What a user's model may raise. A script that parses its arguments as it is imported may exit.
MODELS_FAILURES = (Exception, SystemExit)
# What may end a group only because of its settings, so that a command can go on with others.
FAILURES_OF_A_SETTING = (BadInput, OutOfMemory, WrongAnswers, NoAnswers)


class Declined(Exception):
    """A server cannot do what a control call asked, and goes on as it was."""

    def __init__(self, reason: BaseException) -> None:
        self.reason = reason


class Interrupted(BenchError):
    """Ctrl-C or SIGTERM."""

    exit_code = 130


class Stop(BaseException):
    """Raised by a worker's `infer` when the run is over.

    Like `KeyboardInterrupt`, it passes through `except Exception`.
    """


class ServerClosed(RunFailed, Stop):
    """A `bench.Server` is no more. To a worker that ends on `Stop`, its run is over."""


def in_one_line(error: BaseException) -> str:
    """Another library's error, as part of a message of ours."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_CAUSE:
        text = text[:_LONGEST_CAUSE] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


# What torch's CPU allocator, the CUDA runtime and driver, cuBLAS and cuDNN say when they run out.
_NO_MEMORY = (
    "can't allocate memory",
    "error: out of memory",
    "STATUS_ALLOC_FAILED",
    "ALLOCATION_FAILED",
)


def is_out_of_memory(error: BaseException) -> bool:
    # Matched by name, to need no torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _NO_MEMORY)


@contextlib.contextmanager
def blaming_memory_on(doing: str, remedy: str) -> Iterator[None]:
    """For work whose memory no batch size changes. Otherwise, the remedy is a smaller batch."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"out of memory while {doing} ({in_one_line(error)}); {remedy}") from None
