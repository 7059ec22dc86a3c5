"""Whether a bench.Server stays right, alive and flat in memory and disk while all goes wrong.

    python tools/server_soak.py [--requests 10000000] [--transport shm] [--overlap] [--agents 1]

Workers send bad states, time out, are interrupted by a signal and are killed. Meanwhile the weights
are updated, also with bad ones, and models come and go. Every reply is checked.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from tabulate import tabulate

import bench

FORK = multiprocessing.get_context("fork")
WORKERS, ROWS, RECORD_MB, MOST_GROWTH_MB, HANG_S = 8, 10, 16, 10, 30
ANSWERED, FAILED, TIMED_OUT, INTERRUPTED = range(4)


class Echo(torch.nn.Module):
    """Answers x with x, its own number and its weight, which every update sets to its version."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number, self.ballast = number, torch.nn.Linear(256, 256)  # so that a leak would show
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.min() < 0 or self.weight < 0:
            raise ValueError("negative")
        return torch.stack([x, torch.full_like(x, self.number), self.weight.expand(len(x))], 1)


def work(infer: Any, seed: int, newest: Any, counts: np.ndarray) -> None:
    rng, is_armed = random.Random(seed), False

    def interrupt(*_: object) -> None:
        if is_armed:
            raise InterruptedError

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.0371)
    for step in itertools.count(1):
        x, chance = float(seed * 10**8 + step), rng.random()
        number = newest.value if step // 500 % 2 else 0
        is_bad, timeout_s = chance < 0.001, 1e-4 if chance > 0.998 else None
        outcome = ANSWERED
        try:
            try:
                is_armed = True
                client = infer.using(f"net {number}") if number else infer
                if 0.5 < chance < 0.51:
                    reply = client.submit(x).result()
                else:
                    reply = client(-x if is_bad else x, timeout_s=timeout_s)
            finally:
                is_armed = False
            assert not is_bad and reply.tolist() == [x, number, client.version]
        except bench.ModelError:
            assert is_bad
            outcome = FAILED
        except bench.Timeout:
            assert timeout_s
            outcome = TIMED_OUT
        except InterruptedError:
            outcome = INTERRUPTED
        except bench.BadInput as error:  # its model has gone meanwhile
            assert "has no model" in str(error) and 0 < number < newest.value
            continue
        counts[outcome] += 1


class Soak:
    def __init__(self, server: bench.Server) -> None:
        self.server, self.newest = server, FORK.RawValue("q", 0)
        self.counts = np.frombuffer(FORK.RawArray("q", WORKERS * 4), np.int64).reshape(-1, 4)
        self.updates = self.kills = 0
        self._workers = [self._start(index) for index in range(WORKERS)]
        self._progress = [(0, time.monotonic())] * WORKERS

    def step(self, number: int) -> None:
        """A tenth of a second or so."""
        time.sleep(0.1)
        self._check_workers()
        weights = Echo(0).state_dict()
        if number % 7 == 0:
            with contextlib.suppress(bench.BadInput):
                self.server.update(weights | {"weight": -1})
                sys.exit("bad weights were accepted")
        self.updates += 1
        assert self.server.update(weights | {"weight": self.updates}) == self.updates
        if number % 10 == 0:
            older = self.newest.value
            self.server.add(f"net {older + 1}", Echo(older + 1))
            self.newest.value += 1
            if older:
                self.server.remove(f"net {older}")
        if number % 10 == 5:
            index, self.kills = self.kills % WORKERS, self.kills + 1
            self._workers[index].kill()
            self._workers[index].join()
            self._workers[index] = self._start(index)

    def end(self) -> None:
        for worker in self._workers:
            worker.kill()

    def _start(self, index: int) -> Any:
        seed = self.kills * WORKERS + index
        args = (self.server.client(), seed, self.newest, self.counts[index])
        worker = FORK.Process(target=work, args=args, daemon=True)
        worker.start()
        return worker

    def _check_workers(self) -> None:
        for index, worker in enumerate(self._workers):
            if not worker.is_alive():
                sys.exit("a worker failed")
            answered, since_s = self._progress[index]
            if self.counts[index, ANSWERED] > answered:
                self._progress[index] = self.counts[index, ANSWERED], time.monotonic()
            elif time.monotonic() - since_s > HANG_S:
                sys.exit("a worker hangs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000_000)
    parser.add_argument("--transport", default="shm")
    parser.add_argument("--agents", type=int, default=1)
    parser.add_argument("--overlap", action="store_true")
    settings, rows = vars(parser.parse_args()), list[list[float]]()
    requests = settings.pop("requests")
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        bench.Server(
            Echo(0), example=1.0, record=folder, record_mb=RECORD_MB, **settings
        ) as server,
    ):
        own = [psutil.Process(), *psutil.Process().children(recursive=True)]
        soak, numbers = Soak(server), itertools.count()
        for row in range(1, ROWS + 1):
            while soak.counts[:, ANSWERED].sum() < requests * row // ROWS:
                soak.step(next(numbers))
            owner, supervisor, *agents = (each.memory_info().rss / 1e6 for each in own)
            disk = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            events = [*soak.counts.sum(0), soak.kills, soak.updates, soak.newest.value]
            files = sum(each.num_fds() for each in own)
            rows.append([*events, owner, supervisor, sum(agents), disk, files])
        soak.end()
        server.close()
        print(*bench.load(folder)["benchmark_results"][0]["notes"], sep="\n")
    headers = ["answered", "failed", "timed out", "interrupted", "kills", "updates", "models"]
    headers += ["owner MB", "supervisor MB", "agents MB", "disk MB", "open files"]
    print(tabulate(rows, headers, floatfmt=".1f", intfmt=","))
    growth = max(sum(row[7:10]) for row in rows) - sum(rows[0][7:10])
    for title, value, most in (
        ("MB of memory gained since the first row", growth, MOST_GROWTH_MB),
        ("MB on disk", max(row[10] for row in rows), RECORD_MB),
    ):
        print(f"{'met   ' if value <= most else 'MISSED'} {value:.1f} (target <= {most}): {title}")


if __name__ == "__main__":
    main()
