"""Describe what went wrong in one process, and choose among the failures of many."""

import os
import signal
import time

from bench.errors import (
    BadInput,
    BenchError,
    Interrupted,
    NoAnswers,
    OutOfMemory,
    PeerLost,
    RunFailed,
    WrongAnswers,
    is_out_of_memory,
)
from bench.host.tracebacks import users_traceback
from bench.processes.messages import Blame, Failure, FailureKind

_GRACE_S = 1.5  # for a cause to surface after its consequence
_KINDS: dict[FailureKind, type[RunFailed]] = {
    "out of memory": OutOfMemory,
    "wrong answers": WrongAnswers,
    "no answers": NoAnswers,
}


def to_error(failure: Failure, when: str) -> BenchError:
    """`when` completes the failure's text, as in "during point 2"."""
    kinds = {kind.exit_code: kind for kind in (RunFailed, BadInput, Interrupted)}
    text = f"{failure.text} {when}".strip()
    if failure.detail:
        separator = "\n" if "\n" in failure.detail else " "
        text = f"{text}:{separator}{failure.detail}"
    error = (_KINDS[failure.kind] if failure.kind else kinds[failure.exit_code])(text)
    error.is_lasting |= failure.is_lasting
    return error


def from_exception(name: str, error: BaseException) -> Failure:
    for kind, known in _KINDS.items():
        if isinstance(error, known):
            return Failure(Blame.CAUSE, f"{name} failed", str(error), kind=kind)
    if isinstance(error, BenchError):
        blame = Blame.CONSEQUENCE if isinstance(error, PeerLost) else Blame.CAUSE
        return Failure(blame, f"{name} failed", str(error), error.exit_code)
    detail = users_traceback(error)
    is_lasting = not isinstance(error, OSError)  # a disk or a connection may recover
    if is_out_of_memory(error):
        remedy = "\nLower --max_batch, --in_flight or --states_per_request, or try --precision."
        return Failure(
            Blame.CAUSE, f"{name} ran out of memory", detail + remedy, kind="out of memory"
        )
    return Failure(
        Blame.CAUSE, f"{name} raised {type(error).__name__}", detail, is_lasting=is_lasting
    )


def from_status(name: str, status: int) -> Failure:
    code = os.waitstatus_to_exitcode(status)
    cause = f"signal {-code}" if code < 0 else f"exit code {code}"
    hint = "if nobody killed it, the host ran out of memory" if code == -signal.SIGKILL else ""
    return Failure(Blame.CAUSE, f"{name} died ({cause})", hint)


class Failures:
    """One fault makes many processes fail. This picks the failure to report, and says when."""

    def __init__(self, under_torchrun: bool) -> None:
        # Under torchrun a signal may be a consequence: it signals all ranks when one fails.
        self._surely_a_cause = Blame.HANG if under_torchrun else Blame.INTERRUPT
        self._heard: list[Failure] = []
        self._first_s = 0.0

    def __bool__(self) -> bool:
        return bool(self._heard)

    def add(self, failure: Failure) -> None:
        if not self._heard:
            self._first_s = time.monotonic()
        self._heard.append(failure)

    def clear(self) -> None:
        self._heard.clear()

    def to_report(self) -> Failure | None:
        """The one that is most to blame, unless its cause may still be on its way."""
        if not self._heard:
            return None
        worst = min(self._heard, key=lambda failure: failure.blame)
        has_waited = time.monotonic() - self._first_s > _GRACE_S
        return worst if worst.blame <= self._surely_a_cause or has_waited else None
