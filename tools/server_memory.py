"""Whether a bench.Server's memory stays flat while clients come and go.

    python tools/server_memory.py [--clients 1000] [--requests 10000] [--transport shm]

Each client is a process that sends that many requests, and every other one then ends by SIGKILL.
The weights are updated after each group of clients.
"""

import argparse
import multiprocessing
import os
import signal
import sys
from typing import Any

import numpy as np
import psutil
import torch
from tabulate import tabulate

import bench

AT_ONCE, ROWS, MOST_GROWTH_MB = 10, 10, 2


def work(infer: Any, requests: int, is_killed: bool) -> None:
    state = np.zeros(4, np.float32)
    for _ in range(requests):
        infer(state)
    if is_killed:
        os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--transport", default="shm")
    parser.add_argument("--record")
    args, fork = parser.parse_args(), multiprocessing.get_context("fork")
    net, groups, rows = torch.nn.Linear(4, 2), args.clients // AT_ONCE, []
    settings = {"observers": AT_ONCE, "transport": args.transport, "record": args.record}
    with bench.Server(net, example=np.zeros(4, np.float32), **settings) as server:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for group in range(1, groups + 1):
            workers = [
                fork.Process(target=work, args=(server.client(), args.requests, index % 2))
                for index in range(AT_ONCE)
            ]
            for worker in workers:
                worker.start()
            for index, worker in enumerate(workers):
                worker.join()
                if worker.exitcode != (-signal.SIGKILL if index % 2 else 0):
                    sys.exit("a client failed")
            server.update(net.state_dict())
            if group % max(groups // ROWS, 1) == 0:
                sizes = [each.memory_info().rss / 1e6 for each in processes]
                files = sum(each.num_fds() for each in processes)
                rows.append([group * AT_ONCE, group * AT_ONCE * args.requests, *sizes, files])
    headers = ["clients", "requests", "owner MB", "supervisor MB", "agent MB", "open files"]
    print(tabulate(rows, headers, floatfmt=".1f", intfmt=","))
    growth = max(sum(row[2:5]) for row in rows) - sum(rows[0][2:5])
    verdict = "met" if growth <= MOST_GROWTH_MB else "MISSED"
    print(f"{verdict} {growth:.1f} (target <= {MOST_GROWTH_MB}): MB of growth since the first row")


if __name__ == "__main__":
    main()
