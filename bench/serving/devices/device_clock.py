"""Place a GPU's events on the host's clock. No torch and no I/O.

A GPU says only how far apart its events were. One that is recorded on an idle stream may fire at
once, or on a GPU that other processes use, milliseconds later, so no single event can tie the two
clocks together. But an event fires after we ask for it and before we see it. Those bounds carry
over from batch to batch, and widen only by the clocks' drift.
"""

from bench.store.clock_fit import WORST_DRIFT


class DeviceClock:
    def __init__(self) -> None:
        self._bounds: tuple[int, int] | None = None  # of the last event that was placed

    def place(self, since_last_ns: int, earliest_ns: int, latest_ns: int, was_awaited: bool) -> int:
        """When an event fired, which came that long after the last one, by the GPU's clock.

        `was_awaited` says that the host was blocked until the event, and so saw it at once.
        """
        earliest_ns = min(earliest_ns, latest_ns)
        if self._bounds:
            drift_ns = round(since_last_ns * WORST_DRIFT) + 1
            low = max(earliest_ns, self._bounds[0] + since_last_ns - drift_ns)
            high = min(latest_ns, self._bounds[1] + since_last_ns + drift_ns)
            if low <= high:  # or else the GPU's coarse ticks have added up, and we start afresh
                earliest_ns, latest_ns = low, high
        self._bounds = earliest_ns, latest_ns
        return latest_ns if was_awaited else earliest_ns
