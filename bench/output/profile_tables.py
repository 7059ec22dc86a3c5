"""The tables of what torch.profiler saw."""

from msgspec import structs

from bench.analysis.kernel_names import short_names
from bench.analysis.metrics.profile import STEP
from bench.analysis.profile_result import HostActivity, Profile, ProfiledPart, ProfileRow
from bench.analysis.units import MISSING, duration, percent
from bench.output.table import Table

_MOST_STEPS, _MOST_ANNOTATIONS = 20, 15  # report.json has more


def profile_tables(profile: Profile, where: str) -> list[Table]:
    def table(what: str, rows: list[ProfileRow], remark: str = "") -> Table:
        headers = ["name", "share", "total", "calls", "average", "min", "max"]
        names = short_names([row.name for row in rows])
        cells = [[name, *_figures(row)] for name, row in zip(names, rows)]
        return Table(f"{what} under the profiler{where}{remark}", headers, cells)

    running = f"; a kernel ran for {percent(profile.kernel_share)} of the time"
    return [
        table("Kernels and copies", profile.kernels, running if profile.kernel_calls else ""),
        table("CUDA API calls", profile.cuda_api),
        table("CPU operators (own time)", profile.cpu_operators),
        _idle_time(profile, where),
        _steps(profile.steps, where),
    ]


def _figures(row: ProfileRow) -> list[str]:
    each = [duration(row.mean_s), duration(row.min_s), duration(row.max_s)]
    return [percent(row.share), duration(row.total_s), f"{row.calls:,}", *each]


def _idle_time(profile: Profile, where: str) -> Table:
    title = f"The GPU's time{where}: a kernel ran, or else the host was"
    if not profile.idle_while:
        return Table(title, [], [])
    columns = {"whole": (profile.window_s, profile.kernel_share, profile.idle_while)}
    for part in (profile.start_up, profile.steady) if profile.start_up else ():
        if part and part.idle_while:
            columns[part.name] = part.total_s, part.kernel_share, part.idle_while
    cells = [
        [duration(total_s), percent(kernel_share), *map(percent, structs.astuple(idle_while))]
        for total_s, kernel_share, idle_while in columns.values()
    ]
    labels = ["(length)", "kernel", *HostActivity.__struct_fields__]
    return Table(title, ["", *columns], [list(row) for row in zip(labels, *cells)])


def _steps(parts: tuple[ProfiledPart, ...], where: str) -> Table:
    steps = [part for part in parts if part.name.startswith(STEP)]
    others = [part for part in parts if not part.name.startswith(STEP)]
    shown = steps[:_MOST_STEPS] + others[:_MOST_ANNOTATIONS]
    title = f"Steps and annotations{where}"
    if len(shown) < len(parts):
        title += f" ({len(parts) - len(shown):,} more are in report.json)"
    headers = ["name", "count", "total", "kernel", "largest idle share"]
    rows = [
        [name, f"{part.count:,}", duration(part.total_s), percent(part.kernel_share), _cause(part)]
        for name, part in zip(short_names([part.name for part in shown]), shown)
    ]
    if not any(part.idle_while for part in shown):
        return Table(title, headers[:3], [row[:3] for row in rows])
    return Table(title, headers, rows)


def _cause(part: ProfiledPart) -> str:
    if not part.idle_while:
        return MISSING
    name, share = max(structs.asdict(part.idle_while).items(), key=lambda item: item[1])
    return f"{name} {percent(share)}" if share > 1e-9 else MISSING
