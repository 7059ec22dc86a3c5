"""Is batching worth anything for this model? From the timings that `forward` saved."""

import itertools

from msgspec import Struct, structs

from bench.analysis.units import duration, number
from bench.plan.settings import Point
from bench.store.archive import Archive
from bench.store.curve import Curve, is_step
from bench.store.headers import TimingsHeader

UNEVEN = 1.5  # the mean over the median
LEVEL = 1.25  # the gain has levelled off where a state costs at most this many times the least
_NEARLY = 0.9  # launching that takes this share of a call is taken to be all of it


class Row(Struct, frozen=True, kw_only=True):
    batch_size: int
    calls: int
    us_per_call: float
    us_per_state: float
    speedup: float
    served_us: float
    served_us_per_state: float
    host_us: float | None  # the part of `served_us` that cannot overlap
    median_us: float | None  # of the served calls
    longest_us: float | None


class Judgement(Struct, frozen=True, kw_only=True):
    levels_off_at: int
    still_growing: bool
    supply: int
    supply_reaches_it: bool
    text: str


class ForwardVerdict(Judgement, frozen=True, kw_only=True):
    name: str
    rows: list[Row]
    out_of_memory_at: int | None
    too_slow_at: int | None
    steps: list[int]  # the sizes after which the cost jumps
    notes: list[str]
    warnings: tuple[str, ...]


def judge_timings(timings: Archive[TimingsHeader], point: Point) -> ForwardVerdict:
    header, table = timings.header, timings.tables["timings"]
    first_us = float(table["back_to_back"][0] / 1e3 / table["batch_size"][0])
    columns = ("batch_size", "calls", "back_to_back", "served", "launching", "median", "longest")
    rows = [
        Row(
            batch_size=size,
            calls=calls,
            us_per_call=call_ns / 1e3,
            us_per_state=call_ns / 1e3 / size,
            speedup=first_us / (call_ns / 1e3 / size),
            served_us=served_ns / 1e3,
            served_us_per_state=served_ns / 1e3 / size,
            host_us=launching_ns / 1e3 or None,
            median_us=median_ns / 1e3 or None,
            longest_us=longest_ns / 1e3 or None,
        )
        for size, calls, call_ns, served_ns, launching_ns, median_ns, longest_ns in zip(
            *(table[name].tolist() for name in columns)
        )
    ]
    how = point.precision + (", CUDA graphs" if point.cuda_graphs else "")
    if point.compile != "none":
        how += f", compiled with {point.compile}"
    model = point.model.rpartition("/")[2]
    name = f"{header.device_description}, {model} on {header.state}, {how}"
    steps = [pair for pair in itertools.pairwise(rows) if _is_step(*pair)]
    is_eager_on_gpu = header.device.startswith("cuda") and not point.cuda_graphs
    return ForwardVerdict(
        **structs.asdict(judge(curve_of(name, rows, header), point)),
        name=name,
        rows=rows,
        out_of_memory_at=header.out_of_memory,
        too_slow_at=header.too_slow,
        steps=[below.batch_size for below, _ in steps],
        notes=_notes(rows, steps) + (_launch_notes(rows) if is_eager_on_gpu else []),
        warnings=header.warnings,
    )


def curve_of(name: str, rows: list[Row], header: TimingsHeader) -> Curve:
    sizes, costs = [row.batch_size for row in rows], [row.served_us for row in rows]
    host_us = [row.host_us for row in rows if row.host_us] or None
    return Curve(name, sizes, costs, host_us, header.state, header.reply, header.parameters)


def _is_step(below: Row, above: Row) -> bool:
    costs = [row.median_us or row.served_us for row in (below, above)]
    return above.batch_size == below.batch_size + 1 and is_step(below.batch_size, *costs)


def _notes(rows: list[Row], steps: list[tuple[Row, Row]]) -> list[str]:
    notes = [
        f"The cost steps up from {duration(below.served_us / 1e6)} at batch {below.batch_size:,} "
        f"to {duration(above.served_us / 1e6)} at {above.batch_size:,}, so a --max_batch of "
        f"{below.batch_size:,} gives a higher rate than a slightly larger one."
        for below, above in steps
    ]
    for row in rows:
        if row.median_us and row.longest_us and row.served_us >= UNEVEN * row.median_us:
            notes.append(
                f"The calls are uneven: at batch {row.batch_size:,} most take about "
                f"{duration(row.median_us / 1e6)}, but some up to "
                f"{duration(row.longest_us / 1e6)}. The table and the curve hold the mean, which "
                "decides the rate; a simulated device will not show the tail."
            )
            break
    return notes


def _launch_notes(rows: list[Row]) -> list[str]:
    bound = list(
        itertools.takewhile(lambda row: (row.host_us or 0) >= _NEARLY * row.us_per_call, rows)
    )
    if not bound:
        return []
    return [
        f"Up to batch {bound[-1].batch_size:,}, the host takes as long to launch a call as the GPU "
        "takes to run it. --cuda_graphs True shows what the model costs without the launches."
    ]


def judge(curve: Curve, point: Point) -> Judgement:
    each = {size: cost / size for size, cost in zip(curve.sizes, curve.forward_us)}
    level = next(size for size, cost in each.items() if cost <= LEVEL * min(each.values()))
    first, supply = curve.sizes[0], point.supply()
    gain = (
        f"a state costs {duration(each[level] / 1e6)}, "
        f"{number(each[first] / each[level])} times less than at batch {first:,}"
    )
    if len(each) == 1:
        verdict = f"Only batch {first:,} was timed, which cannot show whether batching gains."
    elif level == first:
        verdict = (
            f"Batching gains little or nothing here: no larger batch makes a state over "
            f"{1 - 1 / LEVEL:.0%} cheaper than batch {first:,} does."
        )
    elif level == curve.sizes[-1]:
        verdict = f"Larger batches still pay at the largest size, {level:,}, where {gain}."
    else:
        verdict = (
            f"Batching pays up to batch {level:,}, where {gain}; larger ones save little more."
        )
    observers = len(point.observers_of(0))
    verdict += f" Your {observers} observer(s) can send {supply:,} state(s) at a time, which "
    if supply >= level:
        verdict += f"is enough for batches of {level:,}."
    else:
        cost = curve.cost_us(supply) / supply
        needed = -(-level // (observers * point.states_per_request))
        verdict += (
            f"is too few: in a batch of {supply:,}, a state costs about {duration(cost / 1e6)}. "
            f"For batches of {level:,}, each observer must play {needed:,} games at once "
            "(--in_flight), or send larger requests."
        )
    return Judgement(
        levels_off_at=level,
        still_growing=len(each) > 1 and level == curve.sizes[-1],
        supply=supply,
        supply_reaches_it=supply >= level,
        text=verdict,
    )
