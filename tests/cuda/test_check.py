"""`actorbench check`, in all that needs neither a compiler for a GPU nor its profiler."""

import json

import pytest

from bench.check import timing
from bench.check.child import outcome_of
from bench.devices import nvml
from bench.host.device_clock import DeviceClock

NAMES = ("answers", "sampling", "updates", "stamps", "recorder", "nvml")


@pytest.mark.timeout(900)
def test_it_passes_on_the_second_gpu(command):
    content = json.loads(command("check", "--device", "cuda:1", *NAMES, "aot", "--json").out)
    assert content["device"].startswith("cuda:1 (mock GPU)")
    statuses = {each["name"]: each["status"] for each in content["checks"]}
    assert statuses == dict.fromkeys(NAMES, "ok") | {"aot": "skipped"}


@pytest.mark.parametrize("name", ["stamps", "recorder"])
@pytest.mark.parametrize("error_ns", [-(10**9), 10**7])
def test_a_gpu_clock_that_is_off_is_noticed(name, error_ns, monkeypatch):
    observe = DeviceClock.observe

    def observe_wrongly(clock, *args, **kwargs):
        observe(clock, *args, **kwargs)
        clock._likely_ns += error_ns

    monkeypatch.setattr(DeviceClock, "observe", observe_wrongly)
    outcome = outcome_of(name, "cuda:0")
    assert outcome.status == "failed" and "are off by" in outcome.text


def test_the_counters_of_another_gpu_are_noticed(monkeypatch):
    monkeypatch.setattr("bench.check.timing.open_meter", lambda uuid: lambda: (0, 5, nvml.UNKNOWN))
    assert outcome_of("nvml", "cuda:0").status == "failed"


@pytest.mark.timeout(900)
def test_every_figure_is_measured(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.6)
    monkeypatch.setattr(
        timing, "TOWER", {"state_size": "2-3-3", "nlayers": 1, "width": 4, "observers": 2}
    )
    outcome = outcome_of("figures", "cuda:0")
    assert outcome.status == "ok" and len(outcome.text.splitlines()) == 4, outcome.text
    assert "with graphs" in outcome.text and "the profiler saw no kernel" in outcome.text
