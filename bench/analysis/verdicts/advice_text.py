"""The headline of `advise`: one recommendation, and then what the table says of the others."""

from bench.analysis.result import PointResult, simulated_devices
from bench.analysis.units import duration, number
from bench.analysis.verdicts import advice_table as table
from bench.analysis.verdicts.advice_reasons import break_even
from bench.analysis.verdicts.advice_table import Row, Rows
from bench.plan.changes import forward_command
from bench.plan.settings import Options

_MEASURE_MORE = "raise --repeats or --duration_s"


def is_decided(rows: Rows, is_known: bool) -> bool:
    """Whether the recommendation is clear. To do without a server, that must be judged first."""
    best = rows.recommended()
    if best is not rows.baseline and not rows.by_point[best.point].is_decided:
        return False
    server = rows.by_point[rows.best_of(rows.servers).point]
    return rows.effort_of(best) > 0 or server.is_decided or not is_known


def headline(rows: Rows, options: Options, is_known: bool, train_ms: float) -> str:
    """Without `is_known`, the simulated device is another model's."""
    best, server = rows.recommended(), rows.best_of(rows.servers)
    sentences = [_recommendation(rows, best, is_known, train_ms)]
    if not is_known:
        sentences.append(_without_a_verdict(rows, options))
    else:
        sentences += [] if best is server else [_on_a_server(rows, server)]
        sentences.append(_on_a_vector_environment(rows, server))
    if best.learner:
        sentences += _on_training(rows, best)
    return " ".join(filter(None, sentences))


def _recommendation(rows: Rows, best: PointResult, is_known: bool, train_ms: float) -> str:
    row, point, changes = rows.by_point[best.point], best.settings, rows.changes_of(best)
    figures = f"`{row.setup}`{_where(best)} runs at {_times(row)}"
    if row.loop_ratio:
        figures += (
            f"; with {train_ms:g} ms of training a state, the whole loop gains "
            f"{number(row.loop_ratio)} times"
        )
    if not is_decided(rows, is_known):
        if best is rows.baseline:
            return "Undecided: no row is clearly faster than a model in each worker."
        return f"Undecided, so {_MEASURE_MORE}. So far, {figures}."
    if best is rows.baseline:
        others = "other set-up" if is_known else "other set-up without a server"
        return f"Keep the model in each worker: no {others} ran much faster."
    steps = {
        table.SERVER: "build a server",
        table.VECTORISE: "step all games in one process, as a vector environment",
        table.INTERLEAVE: f"let each worker interleave {point.in_flight} games",
        table.FEWER_WORKERS: f"use only {point.observers} worker(s)",
        table.TAKE_TURNS: "let workers and learner take turns",
        table.STOP_TURNS: "train while the workers play, if your algorithm allows some lag",
    }
    advice = ", and ".join(steps[change] for change in changes).capitalize()
    return f"{advice}{', with no server' if is_known and not point.served else ''}: {figures}."


def _where(result: PointResult) -> str:
    simulated = simulated_devices([result])
    return f" on the simulated {' and '.join(simulated)}" if simulated else ""


def _times(row: Row) -> str:
    spread = "no useful interval"
    if row.interval and row.interval[1] < 100 * row.interval[0]:
        spread = " to ".join(map(number, row.interval))
    rate = "trained rate" if row.trained_per_s else "rate"
    return f"{number(row.ratio)} times the {rate} of a model in each worker ({spread})"


def _on_a_server(rows: Rows, server: PointResult) -> str:
    row = rows.by_point[server.point]
    loop = f", and the whole loop at {number(row.loop_ratio)}" if row.loop_ratio else ""
    figures = f"the best one{_where(server)} runs at {_times(row)}{loop}"
    if row.is_like_baseline:
        return f"A server does not matter here: {figures}."
    if not row.is_decided:
        return (
            f"Whether a server pays for the workers as they are is undecided: {figures}. To "
            f"settle that, {_MEASURE_MORE}."
        )
    return f"For the workers as they are, a server {row.outcome}: {figures}."


def _on_a_vector_environment(rows: Rows, server: PointResult) -> str:
    for vector in rows.with_changes(table.VECTORISE):
        times = rows.by_point[vector.point].ratio / rows.by_point[server.point].ratio
        if times > 1 and rows.by_point[vector.point].ratio * table.AS_FAST > 1:
            return (
                f"A vector environment in one process beat the best server for these workers, at "
                f"{number(times)} times its rate."
            )
    return ""


def _on_training(rows: Rows, best: PointResult) -> list[str]:
    """From the rows that differ only in their training from the baseline, or the `auto` server."""
    served, sentences = [table.SERVER] if best.settings.served else [], []
    plain = [
        r for r in rows.with_changes(*served) if r.settings.max_wait_ms == "auto" or not served
    ]
    fastest = max(row.ratio for row in rows.by_point.values())
    for fewer in rows.with_changes(*served, table.FEWER_WORKERS):
        if (share := rows.by_point[fewer.point].ratio / fastest) >= table.AS_FAST:
            count = fewer.settings.observers
            sentences.append(
                f"Fewer workers would do: {count} reach {number(share)} times the highest rate."
            )
    change = table.STOP_TURNS if rows.baseline.settings.takes_turns else table.TAKE_TURNS
    for pair in zip(plain, rows.with_changes(*served, change)):
        at_once, in_turns = sorted(pair, key=lambda result: result.settings.takes_turns)
        ours, theirs = rows.by_point[in_turns.point], rows.by_point[at_once.point]
        cost = "costs little" if ours.ratio >= table.AS_FAST * theirs.ratio else "is slower"
        sentences.append(
            f"Taking turns {cost}: it gives {number(ours.ratio / theirs.ratio)} times the rate of "
            f"training while they play, and no lag in place of {theirs.lag:.1f} versions."
        )
    return sentences


def _without_a_verdict(rows: Rows, options: Options) -> str:
    seconds, batch = break_even(rows)
    limit = f"a batch of {number(batch)} in under {duration(seconds)}"
    needed = f"A server pays if its device runs {limit}. "
    if seconds <= 0:
        needed = "Here a server would lose even if its device took no time. "
    command = forward_command(rows.baseline.settings, options)
    return (
        "No verdict on a server: the simulated device's curve is another model's, so the servers' "
        f"rows do not hold for this one. {'' if rows.baseline.learner else needed}To measure the "
        f"right curve, run `{command}` on that device."
    )
