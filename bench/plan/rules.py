"""Checks that concern several settings at once."""

import math
from collections.abc import Mapping

import numpy as np

from bench.errors import BadInput
from bench.plan import limits
from bench.plan.settings import ROBOTS, WEB, LearnerSettings, Options, Point, names_of
from bench.plan.target import Target
from bench.plan.values import split_devices
from bench.store.headers import ThinkTimes


def check(point: Point, options: Options) -> None:
    _check_processes(point)
    _check_workload(point)
    _check_sizes(point)
    if point.target or point.transport == WEB:
        _check_target(point, options)
    elif point.example and not point.has_own_model:
        raise BadInput(
            f"--example is for a target or your own model; {point.model} takes --state_size"
        )
    if point.control_hz:
        _check_robots(point)
    if point.train_batch:
        _check_learner(point, point.train_batch, options)
    blocked_ms = 0 if point.is_emulated else point.think_ms * point.states_per_request
    slowest_ms = max(blocked_ms, point.fixed_wait_ms * point.served)
    if slowest_ms >= options.timeout_s * 1000:
        raise BadInput(
            f"a request would think or wait for {slowest_ms:g} ms, which counts as a hang; "
            f"raise --timeout_s above {options.timeout_s:g}"
        )


def lacks_toolkit(host: str) -> BadInput:
    return BadInput(
        f"--compile aot on a GPU needs the CUDA toolkit, which torch cannot find on {host}; "
        "install it and set CUDA_HOME, or use --compile inductor"
    )


def check_example(size: int) -> None:
    """Check the size of an example state, before anything copies it."""
    if size > limits.REQUEST_BYTES:
        raise BadInput(
            f"the example has {size:,} bytes, past the limit of {limits.REQUEST_BYTES >> 20} MiB "
            "a request; it should be one state, without a batch"
        )


def check_bytes(size: int, most_states: int, slots: int, what: str = "state") -> None:
    """Check the size of one state or reply, with `slots` requests of `most_states` in flight."""
    request = size * most_states
    if request > limits.REQUEST_BYTES:
        raise BadInput(
            f"{most_states:,} {what}(s) of {size:,} bytes pass the limit of "
            f"{limits.REQUEST_BYTES >> 20} MiB a request; lower --state_size or "
            "--states_per_request"
        )
    total = request * slots
    if total > limits.SLOT_BYTES:
        raise BadInput(
            f"the {what}s in flight would take {total / 2**30:,.1f} GiB, past the limit of "
            f"{limits.SLOT_BYTES >> 30} GiB; lower --in_flight or --states_per_request"
        )


def _check_processes(point: Point) -> None:
    if point.world_size > limits.PROCESSES:
        raise BadInput(f"{point.world_size} processes pass the limit of {limits.PROCESSES}")
    if point.observers < (point.agents if point.served else 1):
        raise BadInput(
            f"world_size {point.world_size} leaves {max(point.observers, 0)} observer(s) for "
            f"{point.agents} agents; each agent needs at least one, so raise --observers"
        )
    if not point.served:
        return
    games = len(point.observers_of(point.agents - 1)) * point.in_flight
    if point.model_copies > games:
        raise BadInput(
            f"--model_copies {point.model_copies} would leave some copies idle, since an agent has "
            f"only {games} game(s); raise --observers or --in_flight"
        )
    devices = split_devices(point.device)
    if len(devices) not in (1, point.agents):
        raise BadInput(f"--device names {len(devices)} devices, but --agents is {point.agents}")
    if point.cuda_graphs and not all(name.startswith(("cuda", "auto")) for name in devices):
        raise BadInput(f"--cuda_graphs True needs a CUDA device, not {point.device}")
    if point.batch and point.max_batch and point.max_batch < point.states_per_request:
        raise BadInput(
            f"--max_batch {point.max_batch} is below --states_per_request "
            f"{point.states_per_request}, and a request is never split"
        )


def _check_workload(point: Point) -> None:
    clashes: dict[str, object]
    if point.worker:
        if point.think_from or point.is_emulated:
            raise BadInput(
                "--worker runs your own loop, which cannot be emulated as it is. Measure a few "
                "such workers, and then give that run's folder to --think_from, without --worker"
            )
        clashes = {"--rate": point.rate, "--env": point.env, "--in_flight": point.in_flight > 1}
        _refuse(clashes, "--worker runs your own blocking loop")
    if point.think_from:
        clashes = {"--think_ms": point.think_ms, "--env": point.env}
        _refuse(clashes, "--think_from gives all the work between two requests")
    if point.is_emulated:
        clashes = {"--rate": point.rate, "--transport local": point.is_local}
        _refuse(clashes, "--think parallel emulates workers that each wait for a server's reply")
    if point.model == "tower" and len(point.shape) != 3 and not point.env:
        raise BadInput(f"--model tower needs a --state_size like 17-19-19, not {point.state_size}")


def _check_target(point: Point, options: Options) -> None:
    if not point.target:
        raise BadInput(f"--transport {WEB} is that of a target; name one with --target URL")
    clashes = {
        "--train_batch": point.train_batch,
        "--model_copies": point.model_copies > 1,
        "--profile": options.profile,
    }
    _refuse(clashes, "--target measures a server from outside")
    if point.states_per_request > 1 and Target.of(point.target).is_openpi:
        raise BadInput("an openpi request holds one state, so --states_per_request must be 1")


def _check_robots(point: Point) -> None:
    clashes = {
        "--rate": point.rate,
        "--worker": point.worker,
        "--env": point.env,
        "--think_ms": point.think_ms,
        "--think_from": point.think_from,
        "--think parallel": point.is_emulated,
        "--train_batch": point.train_batch,
    }
    _refuse(clashes, "with --control_hz, each robot's own timer says when it asks")
    if point.is_local and point.device.startswith("sim:"):
        raise BadInput(
            "--transport local runs the model itself, so give the robots a real --device"
        )
    if point.refill >= point.chunk:
        raise BadInput(
            f"--refill {point.refill} must be below --chunk {point.chunk}, since a robot asks "
            "again when that many actions of its chunk are left"
        )


def _check_learner(point: Point, batch: int, options: Options) -> None:
    _refuse({"--rate": point.rate}, "--train_batch makes observers wait for a learner")
    if point.train_ms is None:
        if point.learner_device.startswith("sim:"):
            raise BadInput(
                "a simulated device cannot train; give a step's cost for each state with "
                "--train_ms, or a real device with --train_device"
            )
        return
    _refuse({"--train_device": point.train_device}, "--train_ms makes a step only wait")
    if (step_s := point.train_ms * batch / 1e3) >= options.timeout_s:
        raise BadInput(
            f"--train_ms is for each state, so a step of {batch:,} would take {step_s:g} s, which "
            f"counts as a hang; lower it, or raise --timeout_s above {options.timeout_s:g}"
        )


def _refuse(clashes: Mapping[str, object], reason: str) -> None:
    for flag, is_given in clashes.items():
        if is_given:
            raise BadInput(f"{reason}, so it cannot take {flag}")


def check_think_times(point: Point, times: ThinkTimes, options: Options) -> None:
    longest_s = max(times.think_us) / 1e6
    if longest_s >= options.timeout_s and not point.is_emulated:
        raise BadInput(
            f"--think_from {point.think_from} has a pause of {longest_s:g} s, which counts as a "
            "hang; raise --timeout_s above that"
        )


def check_sweep(points: tuple[Point, ...], options: Options) -> None:
    """Refuse a setting that no point of the sweep would use."""
    if not any(point.has_own_model for point in points):
        remedy = "is for your own model; name it with --model FILE.py:NAME"
        if options.model_args:
            raise BadInput(f"--model_args {remedy}")
        if any(point.model_method for point in points):
            raise BadInput(f"--model_method {remedy}")
    if not any(point.train_batch for point in points):
        for name in names_of(LearnerSettings):
            if any(getattr(point, name) != getattr(Point, name) for point in points):
                raise BadInput(f"--{name} is for a learner; add one, such as --train_batch 256")
    if not any(point.control_hz for point in points):
        for name in names_of(ROBOTS):
            if any(getattr(point, name) != getattr(Point, name) for point in points):
                raise BadInput(f"--{name} is for robots; give their rate, such as --control_hz 30")
    graphed = [point for point in points if point.cuda_graphs]
    if graphed and all(point.device_of(0) == "cpu" for point in graphed):
        raise BadInput("--cuda_graphs True with --transport local needs --device cuda")


def _check_sizes(point: Point) -> None:
    slots = point.observers * point.in_flight
    if slots > limits.SLOTS:
        raise BadInput(f"{slots:,} requests in flight pass the limit of {limits.SLOTS:,}")
    state_bytes = math.prod(point.shape) * np.dtype(point.state_dtype).itemsize
    check_bytes(state_bytes, point.states_per_request, slots)
    requests = point.observers * point.episodes * point.steps
    if point.duration_s is None and requests > limits.REQUESTS:
        raise BadInput(
            f"{requests:,} requests in one point pass the limit of {limits.REQUESTS:,}; "
            "lower --episodes or --steps, and use --repeats"
        )
