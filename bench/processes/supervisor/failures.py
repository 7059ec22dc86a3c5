"""One fault makes many processes fail. This picks the failure to report, and says when."""

import time

from bench.processes.messages import Blame, Failure

_GRACE_S = 1.5  # for a cause to surface after its consequence


class Failures:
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
