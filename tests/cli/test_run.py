"""The main job, under both launchers."""

import contextlib
import json
import pty
import re
import shutil
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest

from bench.analysis.metrics.rate import shares_inside
from bench.analysis.metrics.stages import find_transit, stages
from bench.cli import flags
from bench.plan.settings import SETTINGS
from tests.browser import perfetto
from tests.launching import LOCAL, QUICK, ROOT, USERS, launch, launch_run, site, torchrun

METRICS = [
    f"{who} {what}" for who in ("agent", "observer") for what in ("latency (seconds)", "throughput")
]
NO_TORCH = "import sys\nsys.modules['torch'] = None"


@pytest.fixture(scope="module", params=["local", "torchrun"])
def sweep(request, tmp_path_factory):
    """Each worker asserts that its replies are its own."""
    return launch_run(
        *("--world_size", "4,5", "--batch", "True,False", "--clock_skew_s", 5, *QUICK),
        *("--model", f"{USERS}:echo", "--worker", f"{USERS}:check_echo"),
        launcher=LOCAL if request.param == "local" else torchrun(5),
        cwd=tmp_path_factory.mktemp(request.param),
    )


def test_the_counts_are_exact(sweep):
    rows = [(r["world_size"], r["batch"], r["requests"]) for r in sweep.results()]
    assert rows == [(4, True, 40), (4, False, 40), (5, True, 60), (5, False, 60)]
    assert [result["mean_batch"] for result in sweep.results()][1::2] == [1, 1]
    spare = 1 if "torchrun" in sweep.cwd.name else 0
    assert [result["resolved"]["spare_ranks"] for result in sweep.results()] == [spare] * 2 + [
        0
    ] * 2


def test_stages_add_up_and_the_figures_are_numpy_s(sweep):
    for index, result in enumerate(sweep.results()):
        group = sweep.group(index)
        requests, measured = group.requests, group.requests.episode >= 0
        latency = requests.received - requests.due
        assert np.array_equal(sum(v for _, v in stages(group, find_transit(group))), latency)
        for name, value in result["observer latency (seconds)"].items():
            rank = 100 if name == "max" else int(name[1:])
            assert value == pytest.approx(np.percentile(latency[measured], rank) / 1e9)
        start, end = requests.sent[measured].min(), requests.received[measured].max()
        replies = shares_inside(group).sum()  # whose exact values are among the known answers
        assert result["requests_per_s"] == pytest.approx(replies / (end - start) * 1e9)


def test_every_offset_is_recovered_within_its_bound(sweep):
    for result in sweep.results():
        clock = result["clock"]
        assert 0 < clock["worst_bound_s"] < 0.005 and clock["out_of_order_beyond_bound"] == 0
        for rank, (name, offset) in enumerate(clock["offsets_s"].items()):
            assert abs(offset - 5 * rank) <= clock["bounds_s"][name] + 1e-6


def test_the_terminal_shows_results_on_stdout_and_only_progress_on_stderr(sweep):
    # A torch that deprecates its RPC adds one warning.
    progress = re.sub("warning: torch says: .*\n", "", sweep.err, count=1).splitlines()
    lines = [line for line in progress if "rank 0 forks all of them" not in line]
    assert [line.split()[:2] for line in lines] == [["point", f"{n}/4"] for n in (1, 2, 3, 4)]
    assert sweep.out.count("Throughput, and latency") == 1 and sweep.out.count("Percentiles") == 1
    assert max(map(len, sweep.out.splitlines())) <= 100
    assert json.loads((sweep.cwd / "benchmark_report.json").read_text()) == sweep.report()


@pytest.mark.parametrize("sweep", ["local"], indirect=True)
def test_report_rebuilds_every_output_without_torch(sweep, tmp_path):
    shutil.copytree(sweep.cwd / "run/raw", "run/raw")
    shutil.copy(sweep.cwd / "run/run.json", "run")
    again = launch("report", "run", env=site(tmp_path, NO_TORCH))
    assert again.report() == sweep.report() and Path("run/report.html").exists()
    assert Path("run/trace.json").read_bytes() == (sweep.cwd / "run/trace.json").read_bytes()


def test_a_command_for_pytorch_s_benchmark_with_a_profile_and_its_trace():
    done = launch(
        *("--world_size=3,4", "--master_addr=localhost", "--batch=yes", "--state_size=4-5"),
        *("--nlayers=2", "--out-features=3", "--output_file_path=own.json", "--run_dir=run"),
        *(*QUICK, "--profile", "--in_flight", 2, "--trace_requests", 15),
    )
    content = json.loads(Path("own.json").read_text())
    assert (content["x_axis_name"], content["state_size"], content["nlayers"]) == (
        "world_size",
        "4-5",
        2,
    )
    assert (content["master_port"], content["batch"], content["out_features"]) == (29501, True, 3)
    for result, size in zip(content["benchmark_results"], (3, 4), strict=True):
        assert result["world_size"] == size and result["requests"] == 20 * (size - 2)
        assert all({"p50", "p75", "p90", "p95"} <= result[metric].keys() for metric in METRICS)
        assert "aten::addmm" in [row["name"] for row in result["profile"]["cpu_operators"]]
        assert result["profile"]["kernel_share"] is None
    assert "CPU operators" in done.out
    arrows, stray, requests, counters = perfetto(
        "run/trace.json",
        """select distinct a.name glob 'batch*' as from_batch, b.name glob 'batch*' as to_batch,
           iif(a.name glob 'batch*', b.name, a.name) as other from flow
           join slice a on a.id = slice_out join slice b on b.id = slice_in order by 1""",
        """select count(*) as n, sum(not exists (select 1 from slice b where b.name glob 'batch*'
           and b.ts <= o.ts and o.ts + o.dur <= b.ts + b.dur)) as outside
           from slice o where name = 'aten::addmm'""",
        "select count(*) as n from slice where name = 'request'",
        "select distinct trim(name) as name from process_counter_track order by 1",
    )
    assert [list(row.values()) for row in arrows] == [
        [0, 1, "send request"],
        [1, 0, "receive reply"],
    ]
    assert stray[0]["n"] > 0 == stray[0]["outside"] and requests == [{"n": 60}]
    assert {"CPU (cores)", "queue depth"} <= {row["name"] for row in counters}


@pytest.mark.parametrize(
    "step", ["experiment.session.Session.report", "output.publish.write_files"]
)
def test_ctrl_c_after_the_measuring_names_the_folder(step, measuring_command, virtual, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(f"bench.{step}", interrupt)
        err = measuring_command(*QUICK, "--run_dir", "my run", code=130).err
    assert err.endswith("error: interrupted; `report 'my run'` shows what was measured\n")
    assert "requests/s" in measuring_command("report", "my run").out


def test_a_terminal_gets_a_bar(measure, virtual):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with open(theirs, "w") as terminal, contextlib.redirect_stderr(terminal):
        measure("--observers", 1, *QUICK)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while data := screen.read(4096):
            shown += data
    assert b"%|" in shown and b"point 1/1" in shown


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["advise", "--help"]])
def test_help_needs_no_torch(words, tmp_path):
    out = launch(*words, env=site(tmp_path, NO_TORCH)).out
    assert out.startswith("actorbench 0") or ("(default: 10)" in out and "examples:" in out)


def test_run_and_load_work_twice_in_one_interpreter_and_from_a_thread():
    code = """
import bench, concurrent.futures, sys
quick = dict(episodes=1, steps=5, warmup_s=0, observers=1)
first = bench.run(**quick, batch=[True, False])
pool = concurrent.futures.ThreadPoolExecutor()
second = pool.submit(bench.run, **quick, transport="shm").result()
assert [len(each["benchmark_results"]) for each in (first, second)] == [2, 1]
assert bench.load(first["run_dir"]) == first and bench.load(second["run_dir"]) == second
assert "torch" not in sys.modules
try:
    bench.run(world_size=2)
except bench.BadInput:
    print("refused")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "refused\n", done.stderr


def help_of(name):
    return flags.build(flags.COMMANDS[name]).format_help()


def test_help_starts_with_what_most_people_need_and_shows_only_what_is_used():
    shown = re.findall(r"^  (--\w+)", help_of("run"), re.M)
    assert {"--model", "--observers", "--transport", "--repeats"} <= set(shown[:12])
    assert sorted(shown) == sorted(
        [*(f"--{name}" for name in SETTINGS), "--json", "--resume", "--verbose", "--version"]
    )
    assert "--max_wait_ms" not in help_of("forward") and "--rate" not in help_of("advise")
    # A scenario or an older script may still give them.
    assert flags.parse(["forward", "--max_wait_ms", "1"])[1].settings == {"max_wait_ms": "1"}


def test_the_output_is_short_and_ends_on_the_headline_and_the_findings(command):
    shutil.copytree(ROOT / "tests/samples/format1/run", "run")
    short, out = command("report", "run").out, command("report", "run", "--verbose").out
    assert short.startswith(("Percentiles", "Repeats")) and "Stages of a request" not in short
    assert "Stages of a request" in Path("run/report.html").read_text()
    titles = ["Percentiles", "Stages of a request", "JSON:", "Throughput, and latency", "Findings"]
    assert sorted(titles, key=out.index) == titles
    assert "The agent's time" not in out[out.index("Throughput, and latency") :]
    assert "backlog" not in out  # which is zero in a closed loop
