"""The headline of `advise`: one recommendation, and then what the table says of the others."""

from bench.analysis.result import PointResult, simulated_devices
from bench.analysis.units import duration, number, percent
from bench.analysis.verdicts import advice_table as table
from bench.analysis.verdicts import pairs
from bench.analysis.verdicts.advice_reasons import break_even
from bench.analysis.verdicts.advice_table import Row, Rows
from bench.plan.changes import forward_command
from bench.plan.settings import Options

_MEASURE_MORE = "raise --repeats or --duration_s"


def is_decided(rows: Rows, is_known: bool) -> bool:
    """Whether the recommendation is clear. To do without a server, that must be judged first."""
    best = rows.recommended()
    if best is not rows.baseline and not rows.is_clear(best):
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
    spread = row.estimate.describe()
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
    for vector in sorted(rows.with_changes(table.VECTORISE), key=lambda each: -each.rate):
        times = pairs.rate_ratio(vector, server)
        if times.value > 1 and rows.by_point[vector.point].ratio * pairs.AS_FAST > 1:
            beats = "beats" if times.bounds and times.bounds[0] > 1 else "may beat"
            return (
                f"A vector environment in one process {beats} the best server for these workers, "
                f"at {number(times.value)} times its rate ({times.describe()})."
            )
    return ""


def _on_training(rows: Rows, best: PointResult) -> list[str]:
    sentences = []
    if best.learner and best.finding("learner_bound"):
        busy = percent(best.learner.busy_share)
        sentences.append(f"The learner limits the rate, and is busy for {busy} of the time.")
    for change, (changed, plain) in rows.training_pairs().items():
        if change != table.FEWER_WORKERS:
            sentences.append(pairs.on_taking_turns(changed, plain))
            continue
        times = pairs.rate_ratio(changed, plain)
        if pairs.is_no_slower(times) and changed.rate >= pairs.AS_FAST * best.rate:
            sentences.append(
                f"Fewer workers would do: {changed.settings.observers} give {number(times.value)} "
                f"times the rate of {plain.settings.observers} ({times.describe()})."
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
