"""One model and 8 workers on our servers and on other people's, and a robot's model on two.

    python tools/other_servers.py [--rounds 5] [--seconds 3]

Each peer is installed into a venv of its own under .venv-peers/, and listens only on loopback.
Run it on a quiet machine, and compare figures only within one run.
"""

import argparse
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from speed import TOOLS, output_of, results
from tabulate import tabulate

from bench.analysis.units import duration, number

PEERS = TOOLS / "peers.py"
MODEL = f"{PEERS}:make_policy"
_PACKAGES = {
    "triton": ["nvidia-pytriton==0.7.0", "numpy<2"],
    "kserve": ["kserve==0.21.0"],
    # Left to itself, pip finds no set of OpenTelemetry's packages that fit together.
    "mlserver": [
        "mlserver==1.7.1",
        "opentelemetry-instrumentation-fastapi==0.66b1",
        "opentelemetry-instrumentation-grpc==0.66b1",
    ],
    "openpi": ["openpi-client==0.1.2", "typing_extensions"],
    "torchrl": ["torch==2.13.0", "torchrl==0.15.0", "numpy"],
}
_STARTING_S = 120
Figures = dict[str, float]  # requests_per_s, p50 and p95


def python_of(peer: str) -> str:
    """The interpreter of that peer's venv, which is made if it is missing."""
    venv = TOOLS.parent / ".venv-peers" / peer
    if not (venv / ".ready").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", *_PACKAGES[peer]], check=True)
        (venv / ".ready").touch()
    return str(venv / "bin/python")


def _three_free_ports() -> int:
    for port in itertools.count(18000, 3):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for offset in range(3):
                held.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            break
    return port


@contextlib.contextmanager
def started(command: Callable[[int], list[str]], ready_path: str) -> Iterator[int]:
    """Run the server that `command` starts on a port, and give that port once it is ready."""
    port, direct = _three_free_ports(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    env = os.environ | {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}  # Triton's libpython
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command(port), stdout=log, stderr=log, env=env, process_group=0)
        try:
            until_s = time.monotonic() + _STARTING_S
            while True:
                with contextlib.suppress(OSError):
                    direct.open(f"http://127.0.0.1:{port}{ready_path}", timeout=5).close()
                    break
                if server.poll() is not None or time.monotonic() > until_s:
                    log.seek(0)
                    sys.exit(f"{' '.join(command(port))} did not start:\n{log.read()}")
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def serving(peer: str) -> contextlib.AbstractContextManager[int]:
    job, path = ("inturn", "/healthz") if peer == "openpi" else (peer, "/v2/models/policy/ready")
    python = python_of(peer)
    return started(lambda port: [python, str(PEERS), job, "--port", str(port)], path)


def serving_ours(model: str) -> contextlib.AbstractContextManager[int]:
    """`actorbench serve`, with its default settings."""
    words = [sys.executable, "-m", "bench", "serve", "--name", "policy", "--model", model]
    return started(lambda port: [*words, "--address", f"127.0.0.1:{port}"], "/healthz")


def url_of(port: int) -> str:
    return f"http://127.0.0.1:{port}/v2/models/policy"


def our_load(seconds: float, flags: str) -> Figures:
    (result,) = results(seconds, f"--model {MODEL} {flags}")
    return {"requests_per_s": result["requests_per_s"], **result["observer latency (seconds)"]}


def their_load(seconds: float, peer: str, *words: object) -> Figures:
    command = [python_of(peer), PEERS, *words, "--seconds", seconds]
    return dict(output_of(list(map(str, command))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    ours, theirs = partial(our_load, args.seconds), partial(their_load, args.seconds)
    with contextlib.ExitStack() as stack:
        triton, kserve, mlserver, in_turn = (
            stack.enter_context(serving(peer))
            for peer in ("triton", "kserve", "mlserver", "openpi")
        )
        serve, robot = (
            stack.enter_context(serving_ours(m)) for m in (MODEL, f"{PEERS}:make_robot")
        )
        tritons = partial(theirs, "triton", "tritonclient", "--port")
        openpis = partial(theirs, "openpi", "openpiclient", "--port")
        cases: dict[tuple[str, str], Callable[[], Figures]] = {
            **{
                (f"actorbench, `{name}`", "ours"): partial(ours, f"--transport {name}")
                for name in ("shm", "tcp", "rpc")
            },
            ("torchrl 0.15", "torchrl's"): partial(theirs, "torchrl", "torchrl"),
            ("`actorbench serve`", "`--target`"): partial(ours, f"--target {url_of(serve)}"),
            ("Triton 2.51", "`--target`"): partial(ours, f"--target {url_of(triton)}"),
            ("KServe 0.21", "`--target`"): partial(ours, f"--target {url_of(kserve)}"),
            ("MLServer 1.7", "`--target`"): partial(ours, f"--target {url_of(mlserver)}"),
            ("`actorbench serve`", "Triton's"): partial(tritons, serve),
            ("Triton 2.51", "Triton's"): partial(tritons, triton),
            ("robot model: `actorbench serve`", "openpi's"): partial(openpis, robot),
            ("robot model: one at a time", "openpi's"): partial(openpis, in_turn),
        }
        rounds = [{name: case() for name, case in cases.items()} for _ in range(args.rounds)]
    rows = []
    for name in cases:
        rates = [each[name]["requests_per_s"] for each in rounds]
        spread = f"{number(median(rates))} ({number(min(rates))}-{number(max(rates))})"
        latency = (duration(median(each[name][p] for each in rounds)) for p in ("p50", "p95"))
        rows.append([*name, spread, *latency])
    print(tabulate(rows, ["server", "client", "requests/s (range)", "p50", "p95"], "github"))


if __name__ == "__main__":
    main()
