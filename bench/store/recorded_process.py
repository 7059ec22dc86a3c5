"""What a recording says of the process that writes it."""

import contextlib
import multiprocessing
import os
import secrets
import socket
import time

import psutil

from bench.host.clock import clock_host
from bench.store.chunks import RecordedProcess


def describe_this_process(name: str, listens: bool, keep_last: int | None) -> RecordedProcess:
    parent = None
    if process := multiprocessing.parent_process():
        with contextlib.suppress(psutil.Error):
            parent = f"{process.pid}/{psutil.Process(process.pid).create_time()}"
    return RecordedProcess(
        id=secrets.token_hex(4),
        name=name,
        host=socket.gethostname(),
        clock_host=clock_host(),
        pid=os.getpid(),
        listens=listens,
        keep_last=keep_last,
        started_ns=time.perf_counter_ns(),
        started_wall_ns=time.time_ns(),
        parent=parent,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
