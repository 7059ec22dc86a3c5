"""What nvidia-smi shows of one GPU: utilisation, memory and power."""

import contextlib
from collections.abc import Callable

UNKNOWN = -1


def open_meter(uuid: str) -> Callable[[], tuple[int, int, int]]:
    """A function that reads percent, bytes and milliwatts. Raises LookupError without NVML.

    It takes the UUID that torch gives, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
    """
    try:
        import pynvml

        pynvml.nvmlInit()
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{bare}")
        except pynvml.NVMLError:  # torch does not say whether it is a slice of a GPU
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{bare}")
    except Exception as error:
        raise LookupError(
            f"NVML is not available ({error}), so there are no GPU counters"
        ) from None

    def read() -> tuple[int, int, int]:
        utilisation = memory = power = UNKNOWN
        with contextlib.suppress(pynvml.NVMLError):
            utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        with contextlib.suppress(pynvml.NVMLError):
            # Unlike version 1, this leaves out what the driver reserves, as nvidia-smi does.
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
        with contextlib.suppress(pynvml.NVMLError):
            power = pynvml.nvmlDeviceGetPowerUsage(handle)
        return utilisation, memory, power

    return read
