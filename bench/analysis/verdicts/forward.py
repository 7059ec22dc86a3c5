"""Is batching worth anything for this model? From the timings that `forward` saved."""

from msgspec import Struct, structs

from bench.analysis.units import duration, number
from bench.plan.settings import Point
from bench.store.archive import Archive
from bench.store.curve import Curve
from bench.store.headers import TimingsHeader

LEVEL = 1.25  # the gain has levelled off where a state costs at most this many times the least


class Row(Struct, frozen=True, kw_only=True):
    batch_size: int
    calls: int
    us_per_call: float
    us_per_state: float
    speedup: float
    served_us: float
    served_us_per_state: float
    host_us: float | None  # the part of `served_us` that cannot overlap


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


def judge_timings(timings: Archive[TimingsHeader], point: Point) -> ForwardVerdict:
    header, table = timings.header, timings.tables["timings"]
    first_us = float(table["back_to_back"][0] / 1e3 / table["batch_size"][0])
    columns = ("batch_size", "calls", "back_to_back", "served", "launching")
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
        )
        for size, calls, call_ns, served_ns, launching_ns in zip(
            *(table[name].tolist() for name in columns)
        )
    ]
    how = point.precision + (", CUDA graphs" if point.cuda_graphs else "")
    if point.compile != "none":
        how += f", compiled with {point.compile}"
    model = point.model.rpartition("/")[2]
    name = f"{header.device_description}, {model} on {header.state}, {how}"
    return ForwardVerdict(
        **structs.asdict(judge(curve_of(name, rows), point)),
        name=name,
        rows=rows,
        out_of_memory_at=header.out_of_memory,
        too_slow_at=header.too_slow,
    )


def curve_of(name: str, rows: list[Row]) -> Curve:
    sizes, costs = [row.batch_size for row in rows], [row.served_us for row in rows]
    return Curve(name, sizes, costs, [row.host_us for row in rows if row.host_us] or None)


def judge(curve: Curve, point: Point) -> Judgement:
    each = {size: cost / size for size, cost in zip(curve.sizes, curve.forward_us)}
    level = next(size for size, cost in each.items() if cost <= LEVEL * min(each.values()))
    first, supply = curve.sizes[0], point.supply()
    gain = (
        f"a served state costs {duration(each[level] / 1e6)}, "
        f"{number(each[first] / each[level])} times less than at batch {first:,}"
    )
    if len(each) == 1:
        verdict = f"Only batch {first:,} was timed, which cannot show whether batching gains."
    elif level == first:
        verdict = (
            f"Batching gains little or nothing here: at batch {first:,}, a state already costs at "
            f"most {LEVEL} times the least."
        )
    elif level == curve.sizes[-1]:
        verdict = f"The gain still grows at the largest size, {level:,}, where {gain}."
    else:
        verdict = f"The gain levels off at batch {level:,}, where {gain}."
    observers = len(point.observers_of(0))
    verdict += f" {observers} observer(s) can have {supply:,} state(s) in flight, which "
    if supply >= level:
        verdict += f"reaches batch {level:,}."
    else:
        cost = curve.cost_us(supply) / supply
        needed = -(-level // (observers * point.states_per_request))
        verdict += (
            f"does not reach it: at that size a state costs about {duration(cost / 1e6)}. To reach "
            f"it, each needs {needed:,} requests in flight (--in_flight), or larger requests."
        )
    return Judgement(
        levels_off_at=level,
        still_growing=len(each) > 1 and level == curve.sizes[-1],
        supply=supply,
        supply_reaches_it=supply >= level,
        text=verdict,
    )
