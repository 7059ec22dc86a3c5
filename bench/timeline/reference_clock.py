"""A recorded process's side of the clock probes: it may be the reference, and it may probe one."""

import time
from collections import deque
from collections.abc import Callable

from bench.host.probes import ClockServer, probe, tightest

Address = tuple[str, int]
Warn = Callable[[str, str], None]  # takes the kind of trouble, and a text
PROBE_S = 2.0
_RETRY_S, _QUICK_RETRIES_S, _TIMEOUT_S = 0.1, 10, 1.0


def parse_address(what: str, value: object, warn: Warn) -> Address | None:
    if value is None:
        return None
    host, _, port = str(value).rpartition(":")
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65_536):
        warn(what, f'{what} must be a port or "host:port", not {value!r}; it is ignored')
        return None
    return host or "127.0.0.1", int(port)


def listen_at(address: Address, warn: Warn) -> ClockServer | None:
    try:
        return ClockServer(*address)
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        warn("listen", f"cannot listen on {address[0]}:{address[1]} ({reason})")
        return None


class Prober:
    def __init__(self, address: Address, warn: Warn) -> None:
        self._address, self._warn = address, warn
        self.unsaved: deque[tuple[int, ...]] = deque(maxlen=1000)
        self._rounds = 0
        self._is_finished = False

    def keep_probing(self, after_first: Callable[[], None]) -> None:
        """Probe until `finish`. At first it retries quickly, since the reference may start late."""
        quick_until_s = time.monotonic() + _QUICK_RETRIES_S
        while not self._is_finished:
            has_answered = self._probe()
            is_early = not self._rounds and time.monotonic() < quick_until_s
            if has_answered and self._rounds == 1:
                after_first()
            elif not (has_answered or is_early or self._is_finished):
                self._warn_of_no_answer()
            time.sleep(_RETRY_S if is_early else PROBE_S)

    def finish(self) -> None:
        self._is_finished = True
        if not self._probe() and not self._rounds:
            self._warn_of_no_answer()

    def _probe(self) -> bool:
        try:
            rows = probe(self._address, time.perf_counter_ns, _TIMEOUT_S)
        except (OSError, TypeError, ValueError):
            return False
        self.unsaved.append((self._rounds, *tightest(rows)))
        self._rounds += 1
        return True

    def _warn_of_no_answer(self) -> None:
        host, port = self._address
        self._warn("clock", f"no clock answers at {host}:{port}; recording goes on")
