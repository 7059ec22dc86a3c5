"""The speed benchmark: actorbench beside its baselines, in alternating runs.

    python tools/speed.py [PART ...] [--rounds 5] [--seconds 3]

Run it on a quiet machine, and compare figures only within one run.
"""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from recorder_cost import measure_recorder
from tabulate import tabulate

from bench.analysis.units import number
from bench.host.machine import describe
from bench.store.codec import JsonObject
from bench.store.folder import RunFolder

TOOLS = Path(__file__).resolve().parent
Cases = dict[str, Callable[[], float]]
Samples = dict[str, list[float]]
# A case, what it is divided by (if anything), and the target.
Target = tuple[str, str | None, str]


def launch(folder: str, *flags: object) -> list[str]:
    words = [*flags, "--run_dir", folder, "--output_file_path", os.devnull, "--json"]
    return [sys.executable, "-m", "bench", *map(str, words)]


def output_of(command: list[str]) -> Any:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout[done.stdout.index("{") :])


def results(seconds: float, flags: str) -> list[JsonObject]:
    with tempfile.TemporaryDirectory() as folder:
        content = output_of(launch(folder, "--duration_s", seconds, *flags.split()))
    return list(content["benchmark_results"])


def ours(seconds: float, flags: str) -> float:
    return float(results(seconds, flags)[0]["states_per_s"])


def baseline(seconds: float, script: str, *words: str) -> float:
    command = [sys.executable, str(TOOLS / script), *words, "--seconds", str(seconds)]
    return float(output_of(command)["requests_per_s"])


def alternate(cases: Cases, rounds: int) -> Samples:
    samples: Samples = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            samples[name].append(case())
    return samples


def transports(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Requests/s at the default point."""
    cases: Cases = {}
    targets: list[Target] = []
    for name, target in (("rpc", ">= 0.95"), ("tcp", ">= 0.85"), ("shm", ">= 0.85")):
        cases[name] = partial(ours, seconds, f"--transport {name}")
        cases[f"bare {name}"] = partial(baseline, seconds, "bare_loop.py", name)
        targets.append((name, f"bare {name}", target))
    if importlib.util.find_spec("torchrl"):
        cases["torchrl"] = partial(baseline, seconds, "torchrl_server.py")
        targets += [
            (n, "torchrl", t) for n, t in (("rpc", "> 1"), ("tcp", ">= 6.5"), ("shm", ">= 9"))
        ]
    return alternate(cases, rounds), targets


def server(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Requests/s of one blocking worker loop: as --worker, on bench.Server, and on its rivals."""
    cases: Cases = {}
    targets: list[Target] = []
    for name in ("shm", "tcp"):
        flags = f"--transport {name} --worker {TOOLS / 'own_server.py'}:play"
        cases[f"run {name}"] = partial(ours, seconds, flags)
        cases[f"Server {name}"] = partial(baseline, seconds, "own_server.py", name)
        targets.append((f"Server {name}", f"run {name}", ">= 0.9"))
    cases["connect"] = partial(baseline, seconds, "own_server.py", "serve")
    targets.append(("connect", "Server shm", ">= 0.95"))
    cases["queues"] = partial(baseline, seconds, "own_server.py", "queues")
    targets.append(("Server shm", "queues", "> 1"))
    if importlib.util.find_spec("torchrl"):
        cases["torchrl"] = partial(baseline, seconds, "torchrl_server.py")
        targets.append(("Server shm", "torchrl", ">= 8"))
    return alternate(cases, rounds), targets


def uses(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Requests/s of bench.Server in training programs, or for `stacked` microseconds a call."""
    samples: Samples = {}
    has_jax = bool(importlib.util.find_spec("jax"))
    for use in ("idle", "league", "stacked", "faults", *["jax"] * has_jax):
        flags = ["--rounds", str(5 * rounds), "--seconds", str(seconds / 12)]
        samples |= output_of([sys.executable, str(TOOLS / "server_uses.py"), use, *flags])
    targets: list[Target] = [("mean batch of 8 workers on a 5 ms model", None, ">= 7")]
    for wait in ("auto", 10):
        targets.append((f"beside an idle client, wait {wait}", f"alone, wait {wait}", ">= 0.9"))
    for models in ("two small models", "two 5 ms models"):
        fixed = [name for name in samples if name.startswith(models) and "auto" not in name]
        best = max(fixed, key=lambda name: median(samples[name]))
        targets.append((f"{models}, wait auto", best, ">= 0.8"))
    for transport in ("shm", "tcp"):
        targets.append((f"stacked, {transport}", f"as one state, {transport}", "<= 1.3"))
        for case in ("1 bad in 1,000", "beside an always bad client"):
            targets.append((f"{case}, {transport}", f"no bad state, {transport}", ">= 0.8"))
    return samples, targets + [("JAX", "JAX, padded by hand", ">= 0.8")] * has_jax


def bursts(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Requests/s of 4 observers with 64 games each, small states and no model."""
    load = "--observers 4 --in_flight 64 --state_size 64 --model noop --max_wait_ms 0"
    cases: Cases = {n: partial(ours, seconds, f"--transport {n} {load}") for n in ("shm", "tcp")}
    cases["bare bursts"] = partial(baseline, seconds, "burst_loop.py")
    targets: list[Target] = [("shm", "bare bursts", ">= 0.3"), ("tcp", "bare bursts", ">= 0.15")]
    return alternate(cases, rounds), targets


def device(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """How well a simulated device is kept busy, and a queue whose exact answer is known."""

    def simulated(costs: str, flags: str) -> JsonObject:
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as curve:
            print(f"name: a straight line\nforward_us: {costs}", file=curve, flush=True)
            return results(seconds, f"--transport shm --device sim:{curve.name} {flags}")[0]

    def busy_share(overlap: bool) -> float:
        load = "--state_size 4-84-84 --observers 2 --in_flight 16 --max_batch 16"
        result = simulated("{1: 100, 16: 1600}", f"{load} --overlap {overlap}")
        return float(result["agent_time"]["forward"])

    def against_theory(flags: str) -> float:
        # Inoue, arXiv 1912.06322: a batch of b costs 0.1438 b + 1.8874 ms. At this rate, the
        # exact solution of that paper's chain spends 9.818 ms in the queue and the model.
        load = f"--rate 4868 --max_wait_ms 0 --seed {next(seeds)} {flags}"
        stages = simulated("{1: 2031.2, 1024: 149138.6}", load)["stages_s"]
        return float(stages["queue"]["mean"] + stages["forward"]["mean"]) / 9.818e-3

    seeds = itertools.count()
    cases: Cases = {
        "busy, in turn": partial(busy_share, False),
        "busy, overlapped": partial(busy_share, True),
        "queue / theory": partial(against_theory, ""),
        "queue / theory, small states": partial(against_theory, "--state_size 8"),
        "queue / theory, overlapped": partial(against_theory, "--overlap True"),
    }
    targets: list[Target] = [
        ("busy, overlapped", None, ">= 0.93"),
        ("queue / theory", None, "<= 1.1"),
    ]
    return alternate(cases, rounds), targets


def compiled(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Requests/s over shm with each --compile. One sweep each, so that it compiles only once."""
    models = {"tower": "--model tower --state_size 2-6-7 --width 32 --nlayers 4", "mlp": ""}
    samples: Samples = {}
    targets: list[Target] = []
    for (name, flags), target in zip(models.items(), (">= 1.8", ">= 1.3")):
        sweep = f"--transport shm --compile none,inductor,aot --repeats {rounds} {flags}"
        for result in results(seconds, sweep):
            samples[f"{name} {result['compile']}"] = result["per_repeat"]["requests_per_s"][
                "values"
            ]
        better = max(("inductor", "aot"), key=lambda how: median(samples[f"{name} {how}"]))
        targets.append((f"{name} {better}", f"{name} none", target))
    return samples, targets


def shapes(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """States/s with large states, many observers and many states a request."""
    pairs = [
        ("--transport shm --state_size 4-84-84", "--transport tcp --state_size 4-84-84", ">= 1.3"),
        ("--transport tcp --observers 64", "--transport tcp --observers 8", ">= 1"),
        (
            "--transport tcp --state_size 64 --states_per_request 128",
            "--transport tcp --state_size 64",
            ">= 40",
        ),
    ]
    cases: Cases = {flags: partial(ours, seconds, flags) for pair in pairs for flags in pair[:2]}
    memory = "largest PSS of 64 observers' group, MB"
    cases[memory] = partial(largest_pss_mb, seconds)
    return alternate(cases, rounds), [*pairs, (memory, None, "<= 60")]


def largest_pss_mb(seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--transport", "tcp", "--observers", 64, "--duration_s", seconds)
        launcher = psutil.Popen(
            launch(folder, *flags), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        largest = 0
        while launcher.poll() is None:
            time.sleep(1)
            try:
                members = [p for p in launcher.children(True) if p.name() != "fork_server"]
                largest = max([largest, *(member.memory_full_info().pss for member in members)])
            except psutil.Error:
                continue
    return largest / 1e6


def start(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Seconds from the command's start."""

    def import_torch() -> float:
        began = time.time()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.time() - began

    def first_request() -> float:
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            output_of(launch(folder, "--duration_s", 0.1))
            group = RunFolder(Path(folder)).load(0, 0)
        sent = min(t["sent"].min() for name, t in group.tables.items() if name.endswith("sends"))
        return float(group.header.wall_ns + sent - group.header.phases[0][1]) / 1e9 - began

    cases = {"first request": first_request, "import torch": import_torch}
    return alternate(cases, rounds), [("first request", "import torch", "<= 2")]


def check(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Seconds to load a scenario's model and check it."""

    def check_of(config: str) -> float:
        command = [sys.executable, str(TOOLS / "check_cost.py"), config]
        return float(output_of(command)["seconds"])

    cases: Cases = {name: partial(check_of, name) for name in ("deep_cfr", "atari_lstm")}
    return alternate(cases, rounds), [(name, None, "<= 1") for name in cases]


def analysis(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Seconds and MB of `report`, with all its outputs."""
    samples: Samples = {}
    for title, steps in (("100,000", 1250), ("1,000,000", 12_500)):
        with tempfile.TemporaryDirectory() as folder:
            load = ("--transport", "tcp", "--state_size", 8, "--model", "noop", "--warmup_s", 0)
            output_of(launch(folder, *load, "--steps", steps))
            for _ in range(rounds):
                began = time.time()
                command = [sys.executable, "-m", "bench", "report", folder]
                usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
                samples.setdefault(f"{title} requests, s", []).append(time.time() - began)
                samples.setdefault(f"{title} requests, MB", []).append(usage.ru_maxrss * 1024 / 1e6)
    return samples, [
        ("1,000,000 requests, s", None, "<= 5"),
        ("1,000,000 requests, MB", None, "<= 600"),
        ("1,000,000 requests, s", "100,000 requests, s", "<= 10"),
    ]


def recorder(rounds: int, seconds: float) -> tuple[Samples, list[Target]]:
    """Nanoseconds a call."""
    limits = {"mark": 3.2, "span": 8.4, "mark before start": 1, "span before start": 2.5}
    targets: list[Target] = [(name, "plain append", f"<= {most}") for name, most in limits.items()]
    return measure_recorder(rounds), targets


def show(samples: Samples, targets: list[Target]) -> None:
    rows = [[name, *map(number, (median(v), min(v), max(v)))] for name, v in samples.items()]
    print(tabulate(rows, ["case", "median", "least", "most"], disable_numparse=True), end="\n\n")
    for name, divisor, target in targets:
        # Within each round, since a shared machine's speed changes from one round to the next.
        divisors = samples[divisor] if divisor else [1.0] * len(samples[name])
        value = median(a / b for a, b in zip(samples[name], divisors))
        sign, bound = target.split()
        is_met = value <= float(bound) if sign == "<=" else value >= float(bound)
        title = f"{name} / {divisor}" if divisor else name
        print(f"{'met   ' if is_met else 'MISSED'} {number(value)} (target {target}): {title}")
    print(flush=True)


def main() -> None:
    serving = (transports, server, uses, bursts, device, compiled, shapes)
    parts = {part.__name__: part for part in (*serving, start, check, analysis, recorder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print(describe(), end="\n\n")
    for name in args.parts or parts:
        print(f"== {name}: {parts[name].__doc__}", flush=True)
        show(*parts[name](args.rounds, args.seconds))


if __name__ == "__main__":
    main()
