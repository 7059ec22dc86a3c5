import gzip
import json
import sys
from pathlib import Path

import pytest

import bench
from bench import timeline
from bench.analysis.kernel_names import WIDTH, short_names
from bench.store import profiler_trace
from tests.browser import ALSO_IN_PERFETTO, perfetto
from tests.launching import ROOT, Launch, codes, written
from tests.profiler_traces import event, forwards, write_trace


def result_of(events):
    (result,) = bench.load(write_trace(events))["benchmark_results"]
    return result


def every_activity(prefix):
    """100 us, of which kernels on two streams cover 30."""
    return [
        event("user_annotation", "ProfilerStep#1", 0, 50),
        event("user_annotation", "ProfilerStep#2", 50, 50),
        event("gpu_user_annotation", "ProfilerStep#1", 20, 30),
        event("cpu_op", "aten::linear", 0, 20),
        event("cpu_op", "aten::addmm", 2, 16),
        event("cpu_op", "backward", 5, 10, tid=8),
        event("cuda_runtime", f"{prefix}Malloc", 3, 4),
        event("cuda_driver", f"{prefix}LaunchKernel", 8, 6),
        event("kernel", "gemm", 20, 20),
        event("kernel", "relu", 30, 20, tid=9),
        event("cuda_runtime", f"{prefix}DeviceSynchronize", 20, 38),
        event("cuda_runtime", f"{prefix}MemcpyAsync", 60, 12),
        event("gpu_memcpy", "Memcpy DtoH", 61, 9),
        event("cuda_runtime", f"{prefix}EventRecord", 80, 2),
    ]


@pytest.mark.parametrize("prefix", ["cuda", "cu", "hip"])
def test_streams_count_once_and_the_idle_time_is_split_by_what_the_host_did(prefix):
    result = result_of(every_activity(prefix))
    profile = result["profile"]
    assert [profile[key] for key in ("window_s", "kernel_share", "kernel_s", "launch_s")] == (
        pytest.approx([100e-6, 0.3, 40e-6, 6e-6])
    )
    assert profile["idle_while"] == pytest.approx(
        {
            **{"launching": 0.06, "allocating": 0.04, "synchronising": 0.08, "copying": 0.12},
            **{"other_api": 0.02, "operator": 0.1, "nothing_recorded": 0.28},
        }
    )
    own_us = {row["name"]: round(row["total_s"] * 1e6) for row in profile["cpu_operators"]}
    assert own_us == {"aten::addmm": 16, "backward": 10, "aten::linear": 4}
    assert [row["name"] for row in profile["kernels"]] == ["gemm", "relu", "Memcpy DtoH"]
    steps = [(step["name"], step["count"], step["kernel_share"]) for step in profile["steps"]]
    assert steps == [("ProfilerStep#1", 1, pytest.approx(0.6)), ("ProfilerStep#2", 1, 0)]
    assert codes(result) == ["gpu_idle"]


def test_two_gpus_are_averaged():
    events = [event("kernel", "a", 0, 100), event("kernel", "b", 0, 50, pid=1)]
    assert result_of(events)["profile"]["kernel_share"] == 0.75


def slow_launch(start):
    return [event("cuda_runtime", "cudaLaunchKernel", start, 3_000_000)]


FINDINGS = {
    "short launches of short kernels": (forwards(5, 5), ["launch_bound"]),
    "long kernels": (forwards(5, 200), ["gpu_busy"]),
    "a slow first launch": (slow_launch(0) + forwards(5, 200, 3_000_000), ["gpu_busy", "start_up"]),
    "a slow late launch": (
        forwards(5, 200) + slow_launch(10_200) + forwards(1, 200, 3_010_200),
        ["gpu_busy", "start_up"],
    ),
    "a pause before each forward": (forwards(6, 200, think_us=50_000), ["gpu_idle"]),
    "short pauses after a synchronise": (forwards(9, 25, think_us=190), ["gpu_idle"]),
    "both": (forwards(9, 5, think_us=600), ["gpu_idle", "launch_bound"]),
    "no kernels": ([e for e in forwards(5, 5) if e["cat"] != "kernel"], ["gpu_not_traced"]),
    "no GPU": ([event("cpu_op", "aten::mm", 0, 5)], ["no_gpu_work"]),
    "no time": ([event("kernel", "gemm", 0, 0)], ["no_gpu_work"]),
}


@pytest.mark.parametrize("case", FINDINGS)
def test_findings(case):
    events, expected = FINDINGS[case]
    assert codes(result_of(events)) == expected


@pytest.mark.parametrize("is_copy_seen", [True, False])
def test_a_wait_for_a_device_that_shows_no_work_is_doubted(is_copy_seen):
    events = []
    for start in range(0, 50_000, 10_000):
        events += [*forwards(1, 25, start), event("cuda_runtime", "cudaMemcpy", start + 400, 9000)]
        if is_copy_seen:
            events.append(event("gpu_memcpy", "Memcpy HtoD", start + 410, 8980))
    (finding,) = result_of(events)["findings"]
    assert "host is copying" in finding["text"]
    assert ("may lack kernels" in finding["text"]) != is_copy_seen


def test_shortened_names_stay_distinct():
    template = "void at::native::vectorized_elementwise_kernel<4, at::native::{}<float>>(int, {})"
    kinds = [("AddFunctor", "a"), ("MulFunctor", "a"), ("MulFunctor", "b"), ("a", "MulFunctor")]
    names = [template.format(*kind) for kind in kinds] + ["x" * 99, "x" * 100, "gemm", "at::gemm"]
    shown = short_names(names)
    assert len(set(shown)) == len(names) and max(map(len, shown)) <= WIDTH
    assert shown[0].startswith("vectorized_elementwise") and "AddFunctor" in shown[0]


def test_the_command_writes_its_outputs_and_never_over_a_profile(command):
    original = write_trace(every_activity("cuda"), "trace.json").read_bytes()
    Path("trace.json.gz").write_bytes(gzip.compress(original))
    Path("wide.json").write_text(original.decode(), "utf-16")
    done = command("report", "trace.json")
    assert "2 kernel(s) on a GPU." in done.out and "ProfilerStep#2" in done.out and not done.err
    expected = written("reports/profile-trace")["benchmark_results"][0]["profile"]
    for other in ("trace.json.gz", "wide.json"):
        assert bench.load(other)["benchmark_results"][0]["profile"] == expected
    assert len(bench.load("trace.json", "wide.json")["benchmark_results"]) == 2
    timeline.start("p", folder=".")
    timeline.stop()
    assert "report/trace.json" in command("report", ".").out
    assert Path("trace.json").read_bytes() == original
    assert "not of the same run" in command("report", ".", "trace.json", code=2).err
    ours = "reports/profile-trace/trace.json"
    assert "no torch.profiler trace" in command("report", ours, code=2).err


WHOLE = json.dumps({"traceEvents": forwards(2, 5)}).encode()
BAD = {
    "cut": (WHOLE[:-30], "is cut off"),
    "cut gzip": (gzip.compress(WHOLE)[:-30], "is cut off"),
    "spoilt gzip": (gzip.compress(WHOLE)[:-8] + bytes(8), "cannot read"),
    "empty": (b"", "is cut off"),
    "foreign": (b'{"name": "x"}', "no `traceEvents`"),
    "list": (b"[1, 2]", "no torch.profiler trace"),
    "text": (b"hello", "no torch.profiler trace"),
    "deep": (b"[" * 20_000 + b"]" * 20_000, "no torch.profiler trace"),
    "wrong time": (WHOLE.replace(b'"dur": 20', b'"dur": 1e99'), "no torch.profiler trace"),
    "no time": (WHOLE.replace(b'"dur": 20', b'"dur": null'), "event 1 lacks"),
    "too large": (gzip.compress(WHOLE + b" " * 100_000), "profile fewer steps"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_gets_one_line(case, command, monkeypatch):
    monkeypatch.setattr(profiler_trace, "MOST_BYTES", 50_000)
    Path("bad.json").write_bytes(BAD[case][0])
    (line,) = command("report", "bad.json", code=2).err.splitlines()
    assert "bad.json" in line and BAD[case][1] in line and not Path("reports").exists()


PROFILED = """
import time, torch
from bench import timeline
real = time.perf_counter_ns
time.perf_counter_ns = timeline.recorder.perf_counter_ns = lambda: real() + 7200 * 10**9
matrix = torch.ones(64, 64)
with torch.profiler.profile() as profiler:
    matrix + matrix
    timeline.start("learner", folder="tl")
    for _ in range(5):
        with timeline.span("product"):
            time.sleep(0.002)
            matrix @ matrix
            time.sleep(0.002)
        time.sleep(0.005)
profiler.export_chrome_trace("profile.json.gz")
"""


@ALSO_IN_PERFETTO
def test_a_real_profile_lies_inside_the_spans_of_its_recording(in_perfetto, command):
    Launch("-c", PROFILED, launcher=[sys.executable], env={"PYTHONPATH": str(ROOT)}).finish()
    done = command("report", "profile.json.gz", "tl")
    assert "aten::mm" in done.out and "product" in done.out
    assert written("tl")["profiler_traces"][0]["process"] == "learner"
    events = json.loads(Path("tl/trace.json").read_text())["traceEvents"]
    spans, products = ([e for e in events if e["name"] == n] for n in ("product", "aten::mm"))
    assert len(products) == 5 and min(e.get("ts", 0) for e in events) == 0
    for span, product in zip(spans, products, strict=True):
        assert span["pid"] == product["pid"]
        assert span["ts"] < product["ts"] < span["ts"] + span["dur"] - product["dur"]
    if in_perfetto:
        query = "select count(*) as n from slice where name = 'aten::mm'"
        assert perfetto("tl/trace.json", query) == [[{"n": 5}]]


@pytest.mark.parametrize("backend", ["xpu", "privateuse1", "mtia"])
def test_another_back_end_s_calls_count_as_cuda_s_do(backend):
    names = {"cudaLaunchKernel": "urEnqueueKernelLaunch", "cudaStreamSynchronize": "urQueueFinish"}
    events, theirs = forwards(5, kernel_us=2), []
    for each in events:
        if each["cat"] == "cuda_runtime":
            each = each | {"cat": f"{backend}_runtime", "name": names[each["name"]]}
        theirs.append(each)
        if "Launch" in each["name"]:
            inner = {"name": "zeCommandListAppendLaunchKernel", "ts": each["ts"] + 1, "dur": 1}
            theirs.append(each | inner | {"cat": f"{backend}_driver"})
    due, found = (
        bench.load(write_trace(each))["benchmark_results"][0]["profile"]
        for each in (events, theirs)
    )
    assert found["launch_calls"] == 50
    assert all(found[key] == due[key] for key in ("launch_s", "idle_while", "launching"))
