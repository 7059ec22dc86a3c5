"""Small traces in the form that torch.profiler writes. Times are microseconds."""

import json
from pathlib import Path

ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
SINCE_1970_US = 1_700_000_000_000_000


def event(cat, name, start, length, tid=7, pid=None):
    pid = (0 if cat in ON_GPU else 4321) if pid is None else pid
    times = {"ts": SINCE_1970_US + start, "dur": length}
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times, "args": {"n": 1}}


def write_trace(events, name="profile.json"):
    others = [{"ph": "M", "name": "process_name", "pid": "Spans"}, {"ph": "f", "cat": "ac2g"}]
    devices = [{"id": 0, "name": "a GPU"}, {"id": 5, "name": "an unused GPU"}]
    Path(name).write_text(json.dumps({"deviceProperties": devices, "traceEvents": others + events}))
    return Path(name)


def forwards(count, kernel_us, start=0, think_us=0):
    """Each has ten operators, 30 us apart or as far as their kernels need, then waits for them."""
    events, step_us = [], max(30, kernel_us + 1)
    for _ in range(count):
        for _ in range(10):
            events.append(event("cpu_op", "aten::addmm", start, 20))
            events.append(event("cuda_runtime", "cudaLaunchKernel", start + 10, 3))
            events.append(event("kernel", "gemm", start + 14, kernel_us))
            start += step_us
        events.append(event("cuda_runtime", "cudaStreamSynchronize", start - 8, 28))
        start += 20 + think_us
    return events
