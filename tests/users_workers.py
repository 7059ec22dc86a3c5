"""Workers that use threads, and workers that have exit handlers."""

import atexit
import gzip
import multiprocessing
import os
import queue
import subprocess
import tempfile
import threading
import time
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np

from bench import timeline

STATE = np.zeros((10, 20, 10), np.float32)
KEPT = []


def searches(infer, *, rank, seed):
    """The main thread waits on a queue that its threads fill, and never calls `infer`."""
    results = queue.SimpleQueue()

    def search(tag):
        while True:
            tag += 10
            reply = infer({"tag": tag, "pixels": np.zeros(3, np.uint8), "flag": True})
            assert reply["tag"] == tag + 1, "another thread's answer"
            results.put(reply)

    for tag in range(0, 10, 2):
        threading.Thread(target=search, args=(tag,)).start()
    while True:
        results.get()


def faulty_thread(infer, *, rank, seed):
    threading.Thread(target=lambda: {}["the thread's own bug"]).start()
    while True:
        infer(STATE)


def leaves_things_open(infer, *, rank, seed):
    """Writes down what it makes, and leaves the clean-up to Python."""
    memory, folder = shared_memory.SharedMemory(create=True, size=8), tempfile.TemporaryDirectory()
    lock = multiprocessing.get_context("spawn").Lock()
    simulator = subprocess.Popen(["sleep", "60"], start_new_session=True)
    files = [open("plain.txt", "w"), gzip.open("packed.gz", "wt")]  # noqa: SIM115
    for file in files:
        file.write("unflushed")
    threading.Thread(target=threading.Event().wait).start()  # it never ends
    KEPT.extend([memory, folder, lock, *files])
    atexit.register(lambda: Path("ended").write_text(str(simulator.kill() or simulator.wait())))
    made = [f"/dev/shm/{memory.name}", folder.name, f"/dev/shm/sem.{lock._semlock.name[1:]}"]
    assert all(map(os.path.exists, made))
    Path("made").write_text("\n".join(made))
    timeline.start("worker", "recording")
    while True:
        with timeline.span("ask"):
            infer(STATE)


def never_done(infer, *, rank, seed):
    atexit.register(time.sleep, 1000)
    while True:
        infer(STATE)


def works_while_it_waits(infer, *, rank, seed):
    pending = infer.submit(infer.example)
    time.sleep(0.05)
    pending.result()
