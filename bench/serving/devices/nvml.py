"""What nvidia-smi shows of one GPU: utilisation, memory and power."""

import contextlib
from collections.abc import Callable

import torch

UNKNOWN = -1


def open_meter(device: str) -> Callable[[], tuple[int, int, int]]:
    """A function that reads percent, bytes and milliwatts. Raises LookupError without NVML."""
    try:
        import pynvml

        pynvml.nvmlInit()
        # NVML's numbering ignores CUDA_VISIBLE_DEVICES, so only the UUID is safe.
        uuid = str(torch.cuda.get_device_properties(device).uuid)
        handle = pynvml.nvmlDeviceGetHandleByUUID("GPU-" + uuid.removeprefix("GPU-"))
    except Exception as error:
        raise LookupError(
            f"NVML is not available ({error}), so there are no GPU counters"
        ) from None

    def read() -> tuple[int, int, int]:
        utilisation = memory = power = UNKNOWN
        with contextlib.suppress(pynvml.NVMLError):
            utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        with contextlib.suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        with contextlib.suppress(pynvml.NVMLError):
            power = pynvml.nvmlDeviceGetPowerUsage(handle)
        return utilisation, memory, power

    return read
