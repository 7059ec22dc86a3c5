from bench.devices.profiler import align
from bench.store import tables
from bench.store.profiler_trace import read_profiler_trace
from tests.profiler_traces import event, write_trace


def test_events_land_on_our_clock_by_the_tightest_anchors():
    spans = [(0, 50), (99, 2), (1099, 2), (1200, 80)]
    events = [event("user_annotation", "actorbench_anchor", *span) for span in spans]
    events += [event("kernel", "gemm", 300, 40), event("cuda_runtime", "cudaLaunchKernel", 280, 9)]
    table, names = align(read_profiler_trace(write_trace(events)), [1, 5_100_000, 6_100_000, 9])
    assert [(kind, names[name], start, end) for kind, name, start, end, *_ in table.tolist()] == [
        (tables.API, "cudaLaunchKernel", 5_280_000, 5_289_000),
        (tables.KERNEL, "gemm", 5_300_000, 5_340_000),
    ]
