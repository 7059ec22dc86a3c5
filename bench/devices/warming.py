"""Run each batch size once before serving: a first call may plan, compile or load kernels."""

from collections.abc import Callable, Iterable

from bench.devices.protocol import Device, run_batch
from bench.errors import is_out_of_memory
from bench.host.clock import Clock


def warm(
    device: Device, sizes: Iterable[int], limit_ns: int, clock: Clock, on_each: Callable[[], None]
) -> list[int]:
    """Takes the sizes in order until time or memory runs out. Returns the padded sizes that ran."""
    until_ns, warmed = clock() + limit_ns, set[int]()
    for size in sizes:
        if device.padded(size) in warmed:
            continue
        try:
            run_batch(device, size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            break  # a batch this large may never occur, and if it does, that ends the run
        warmed.add(device.padded(size))
        on_each()
        if clock() >= until_ns:
            break
    return sorted(warmed)
