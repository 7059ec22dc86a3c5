"""The time and memory of `report`, with all its outputs, on long recordings and a large profile."""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from bench import timeline


def serving(events: int) -> None:
    """The costliest shape: every request has a key and a batch of its own."""
    for key in range(events // 4):
        with timeline.request(key):
            timeline.received(key)
            with timeline.batch([key]):
                pass
        with timeline.span("step", iteration=key // 100):
            pass
        if not key % 20_000:
            timeline.flush()


def spans(events: int) -> None:
    for number in range(events // 2):
        with timeline.span("step", iteration=number), timeline.span("forward"):
            pass
        if not number % 40_000:
            timeline.flush()


def write_recording(program: Callable[[int], None], events: int, folder: Path) -> Path:
    timeline.start("main", folder=folder / "tl")
    program(events)
    timeline.stop()
    return folder / "tl"


def write_profile(megabytes: int, is_packed: bool, folder: Path) -> Path:
    """Operators that each launch a kernel. With no spaces and few arguments, it has many events."""
    path = folder / "profile.json"
    with path.open("w") as file:
        file.write('{"traceEvents":[{}')
        for number in range(sys.maxsize):
            start_us, args = 1.7e15 + number * 20, {"correlation": number}
            for cat, name, pid, after_us, length_us in (
                ("cpu_op", f"aten::operator{number % 50}", 99, 0, 15),
                ("cuda_runtime", "cudaLaunchKernel", 99, 5, 5),
                ("kernel", f"void at::native::kernel<{number % 200}>(float*)", 0, 12, 4),
            ):
                where = {"pid": pid, "tid": 7, "ts": start_us + after_us, "dur": length_us}
                event = {"ph": "X", "cat": cat, "name": name, **where, "args": args}
                file.write("," + json.dumps(event, separators=(",", ":")))
            if not number % 1000 and file.tell() >= megabytes * 1e6:
                break
        file.write("]}")
    if not is_packed:
        return path
    with path.open("rb") as plain, gzip.open(f"{path}.gz", "wb", 1) as packed:
        shutil.copyfileobj(plain, packed)
    return Path(f"{path}.gz")


CASES: dict[str, Callable[[Path], Path]] = {
    "serving_200k": partial(write_recording, serving, 200_000),
    "serving_2m": partial(write_recording, serving, 2_000_000),
    "spans_2m": partial(write_recording, spans, 2_000_000),
    "profile_200mb": partial(write_profile, 200, False),
    "profile_200mb_gzip": partial(write_profile, 200, True),
}


def report_on(path: Path, folder: str) -> tuple[float, float]:
    """Seconds, and the peak of memory in MB."""
    began, command = time.perf_counter(), [sys.executable, "-m", "bench", "report", str(path)]
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"report failed on {path}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            path = CASES[name](Path(folder))
            seconds, megabytes = zip(*(report_on(path, folder) for _ in range(args.rounds)))
        print(
            f"{name}: {median(seconds):.1f} s ({min(seconds):.1f}-{max(seconds):.1f}), "
            f"{max(megabytes):.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
