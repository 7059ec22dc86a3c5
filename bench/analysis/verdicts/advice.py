"""Should I build a server? The verdict, from the results that `advise` measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, structs

from bench.analysis.result import PointResult, simulated_devices
from bench.analysis.units import duration, number
from bench.analysis.verdicts import advice_table
from bench.analysis.verdicts.advice_table import Row, Rows
from bench.plan.changes import flags_of, forward_command
from bench.plan.server import server_lines
from bench.plan.sweep import Plan

Verdict = Literal["server", "local", "tie", "unknown"]
_OPENINGS = {"server": "Build a server", "local": "Do not build a server", "tie": "It is a tie"}


@dataclass(frozen=True)
class Question:
    plan: Plan
    tables: Sequence[Sequence[int]]  # the indexes of each one's points, the most observers first
    train_ms: float = 0
    unchecked_curves: Sequence[str] = ()


class TableAdvice(Struct, frozen=True, kw_only=True):
    """The advice for one number of observers."""

    observers: int
    verdict: Verdict  # for the workers as they are, with and without a server
    text: str
    caution: str | None
    rows: list[Row]
    why: str
    assumed: str
    ceiling_states_per_s: float | None
    ceiling_ratio: float | None
    not_measured: list[str]
    best: int  # a point's number
    best_flags: str
    server: int  # the point of the best server for the workers as they are
    server_lines: str = ""  # the code that starts it


class Advice(TableAdvice, frozen=True, kw_only=True):
    by_observers: list[TableAdvice]  # the smaller numbers, rising
    pays_from: int | None  # the fewest observers from which on the verdict is always `server`


def advise(question: Question, results: list[PointResult]) -> Advice | None:
    """None until the first table has its baseline and one server."""
    largest, *smaller = (_advise_on(question, table, results) for table in question.tables)
    if largest is None:
        return None
    others = [each for each in smaller if each]
    pays_from = None
    for each in [largest, *others]:
        if each.verdict != "server":
            break
        pays_from = each.observers
    fields = structs.asdict(largest)
    if others and largest.verdict != "unknown":
        fields["text"] += _from_where(pays_from, [largest, *others])
    return Advice(**fields, by_observers=others[::-1], pays_from=pays_from)


def rows_of(question: Question, table: Sequence[int], results: list[PointResult]) -> Rows | None:
    own = [result for result in results if result.point - 1 in table]
    return Rows(own, question.train_ms) if own and own[0].point - 1 == table[0] else None


def still_to_measure(question: Question, results: list[PointResult]) -> list[int]:
    """The indexes of the points that need one more repeat. Empty once the advice is settled."""
    repeats = {result.point - 1: result.repeats for result in results}
    wanted = [index for table in question.tables for index in table if index not in repeats]
    for table in question.tables:
        if rows := rows_of(question, table, results):
            wanted += [point - 1 for point in rows.worth_repeating()]
    return sorted(
        index for index in wanted if repeats.get(index, 0) < question.plan.options.repeats
    )


def _advise_on(
    question: Question, table: Sequence[int], results: list[PointResult]
) -> TableAdvice | None:
    rows, plan = rows_of(question, table, results), question.plan
    if not (rows and rows.servers):
        return None
    server = rows.by_point[rows.best_of(rows.servers).point]
    trusted = [result for result in rows.results if not result.has_wrong_curve]
    best, is_known = rows.best_of(trusted), len(trusted) == len(rows.results)
    verdict = _verdict(server) if is_known else "unknown"
    text = _on_a_server(verdict, server, rows) if is_known else _without_a_verdict(rows, plan)
    ceiling, findings = advice_table.ceiling(rows), [f for r in rows.results for f in r.findings]
    not_measured = advice_table.not_measured(rows, len(question.tables) > 1, question.train_ms)
    return TableAdvice(
        observers=rows.baseline.settings.observers,
        verdict=verdict,
        text=f"{_on_the_best(rows, best, is_known, question.train_ms)} {text}",
        caution=next((each.text for each in findings if each.code == "short_run"), None),
        rows=list(rows.by_point.values()),
        why=advice_table.why(rows),
        assumed=advice_table.assumed(rows, ceiling, list(question.unchecked_curves)),
        ceiling_states_per_s=ceiling,
        ceiling_ratio=ceiling and ceiling / rows.by_point[rows.baseline.point].states_per_s,
        not_measured=not_measured + [plan.label(i) for i in table if i + 1 not in rows.by_point],
        best=best.point,
        best_flags=flags_of(best.settings, plan.options),
        server=server.point,
        server_lines=server_lines(rows.best_of(rows.servers).settings, plan.options),
    )


def _verdict(server: Row) -> Verdict:
    low, high = server.interval or (0, math.inf)
    if low > 1:
        return "server"
    return "local" if high < 1 else "tie"


def _on_the_best(rows: Rows, best: PointResult, is_known: bool, train_ms: float) -> str:
    row = rows.by_point[best.point]
    opening = "Fastest" if is_known else "Fastest without a server"
    if best is rows.baseline:
        return f"{opening} is `{row.setup}`, which changes nothing."
    text = f"{opening} is `{row.setup}`, at {number(row.ratio)} times the baseline"
    if is_known and not best.settings.served:
        text += ", with no server"
    if best not in rows.servers:
        text += ", if the workers can be rewritten"
    if row.loop_ratio:
        text += (
            f"; with {train_ms:g} ms of training a state, the whole loop gains "
            f"{number(row.loop_ratio)} times"
        )
    return text + "."


def _on_a_server(verdict: Verdict, server: Row, rows: Rows) -> str:
    simulated = simulated_devices(rows.results)
    where = f" on the simulated {' and '.join(simulated)}" if simulated else ""
    low, high = server.interval or (0, math.inf)
    spread = f"{number(low)} to {number(high)}" if high < 100 * low else "no useful interval"
    opening = _OPENINGS[verdict]
    if verdict == "tie" and high > 2 * low:
        opening = "Too noisy to call, so raise --repeats or --duration_s"
    loop = f", and the whole loop at {number(server.loop_ratio)}" if server.loop_ratio else ""
    return (
        f"{opening}: for the workers as they are, the best server{where} runs at "
        f"{number(server.ratio)} times the rate of a model in each worker ({spread}){loop}."
    )


def _without_a_verdict(rows: Rows, plan: Plan) -> str:
    seconds, batch = advice_table.break_even(rows)
    needed = (
        f"A server pays if its device runs a batch of {number(batch)} in under {duration(seconds)}"
    )
    if seconds <= 0:
        needed = "Here a server would lose even if its device took no time"
    command = forward_command(rows.baseline.settings, plan.options)
    return (
        "No verdict on a server: the simulated device's curve is another model's, so the servers' "
        f"rows do not hold for this one. {needed}. To measure the right curve, run `{command}` on "
        "that device."
    )


def _from_where(pays_from: int | None, tables: list[TableAdvice]) -> str:
    if pays_from is None:
        winning = [str(each.observers) for each in reversed(tables) if each.verdict == "server"]
        if winning:
            return f" A server pays only with {' or '.join(winning)} workers."
        return " A server pays with none of these numbers of workers."
    fewer = [each.observers for each in tables if each.observers < pays_from]
    if fewer:
        return f" A server pays from {pays_from} workers on, but not clearly with {fewer[0]}."
    return f" A server pays already with {pays_from} workers, the fewest that were measured."
