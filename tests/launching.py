"""Start the product as users do, and see what it leaves behind."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from bench.analysis.read.saved_run import open_run
from bench.store.folder import RunFolder
from bench.store.headers import SweepHeader

ROOT = Path(__file__).resolve().parents[1]
USERS = ROOT / "tests" / "users_code.py"
LOCAL = [sys.executable, str(ROOT / "launch.py")]
QUICK = ["--episodes", 2, "--steps", 10, "--warmup_s", 0.05]
NO_RPC = "import torch.distributed.rpc as rpc\ndel rpc.TensorPipeAgent"
SERVED = ["rpc_shm", "rpc_tcp", "tcp", "shm"]


def torchrun(ranks, *own):
    own = own or ("--master-port", free_port())
    module = [sys.executable, "-m", "torch.distributed.run"]
    return [*module, "--nproc-per-node", ranks, *own, ROOT / "launch.py"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def need(is_there, what):
    """A developer's machine may lack it; CI may not."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return found


def sim(folder, ms, name=None):
    path = Path(folder) / f"{name or ms}ms.yaml"
    path.write_text(f"name: flat {ms} ms\nforward_us: {{1: {ms * 1000}, 1024: {ms * 1000}}}\n")
    return f"sim:{path}"


def site(folder, code):
    """An environment in which every Python process runs `code` first."""
    place = Path(folder).resolve() / f"site-{uuid.uuid4().hex[:6]}"
    place.mkdir()
    (place / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(place)}


class Launch:
    def __init__(self, *words, launcher=LOCAL, cwd=".", env=None, **popen):
        self.cwd, self.mark = Path(cwd).resolve(), uuid.uuid4().hex
        self._files = [self.cwd / f"{self.mark}.{name}" for name in ("out", "err")]
        base = os.environ | {"TEST_LAUNCH": self.mark, "OMP_NUM_THREADS": "1"}
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = subprocess.Popen(
                [str(word) for word in [*launcher, *words]],
                **{"stdout": out, "stderr": err, **popen},
                cwd=cwd,
                env=base | (env or {}),
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def out(self):
        return self._files[0].read_text(errors="replace")

    @property
    def err(self):
        return self._files[1].read_text(errors="replace")

    @property
    def errors(self):
        return errors_in(self.err)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_LAUNCH") == self.mark:
                    found.append(process)
        return found

    def named(self, name):
        def find():
            assert self.process.poll() is None, self.err
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    if process.name() == name:
                        return process

        return until(find)

    def finish(self, code=0, seconds=150):
        with self:
            assert self.process.wait(seconds) == code, self.err
            until(lambda: not self.processes(), 5)
        return self

    def report(self, folder="run"):
        return written(self.cwd / folder)

    def results(self, folder="run"):
        return self.report(folder)["benchmark_results"]

    def group(self, index=0, folder="run"):
        return open_run(RunFolder(self.cwd / folder), SweepHeader).read_events(index, 0)


def launch(*words, code=0, **how):
    return Launch(*words, **how).finish(code)


def launch_run(*words, **how):
    return launch(*words, "--run_dir", "run", **how)


def codes(result):
    return [finding["code"] for finding in result["findings"]]


def written(folder):
    return json.loads(Path(folder, "report.json").read_text())


def errors_in(stderr):
    return [line for line in stderr.splitlines() if line.startswith("error: ")]
