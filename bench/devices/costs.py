"""Time a few batch sizes alone. A run may see only one, and advice needs to know of others."""

from collections.abc import Callable, Sequence
from statistics import median

from bench.devices.protocol import Device, run_batch

_ROUNDS, _BUDGET_NS = 15, 200_000_000


def time_sizes(
    device: Device, warmed: Sequence[int], on_each: Callable[[], None]
) -> list[tuple[int, int]]:
    """The median time in the model, in nanoseconds, of a few of the sizes that have been warmed.

    The sizes take turns, so that a change in the machine's speed touches them all alike.
    """
    capacity = len(device.buffers[0].states) // device.signature.state.nbytes
    chosen = {warmed[(len(warmed) - 1) >> halvings] for halvings in (0, 1, 2, 4)} | {warmed[0]}
    sizes = sorted(chosen if len(chosen) > 1 else chosen | {1, capacity})
    times: dict[int, list[int]] = {size: [] for size in sizes}
    for _ in range(_ROUNDS):
        for size in sizes:
            start_ns, end_ns = run_batch(device, size)
            times[size].append(end_ns - start_ns)
            on_each()
        if sum(map(sum, times.values())) > _BUDGET_NS:
            break
    return [(size, round(median(times[size]))) for size in sizes]
