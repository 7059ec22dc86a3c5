from bench.serving.devices.profiler import align
from bench.store.tables import PROFILE_KINDS


def test_events_land_on_our_clock_by_the_tightest_anchors():
    def event(cat, name, ts, dur):
        return {"ph": "X", "cat": cat, "name": name, "ts": 1e9 + ts, "dur": dur}

    spans = [(0, 50), (99, 2), (1099, 2), (1200, 80)]
    events = [event("user_annotation", "actorbench_anchor", *span) for span in spans]
    events += [event("kernel", "gemm", 300, 40), event("cuda_runtime", "cudaLaunchKernel", 280, 9)]
    table, names = align([*events, {"ph": "M"}], [1, 5_100_000, 6_100_000, 9])
    assert [(PROFILE_KINDS[k], names[n], start, end) for k, n, start, end in table.tolist()] == [
        ("api", "cudaLaunchKernel", 5_280_000, 5_289_000),
        ("kernel", "gemm", 5_300_000, 5_340_000),
    ]
