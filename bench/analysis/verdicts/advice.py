"""Should I build a server? The verdict, from the results that `advise` measured."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, structs

from bench.analysis.result import PointResult
from bench.analysis.verdicts import advice_reasons, advice_text
from bench.analysis.verdicts.advice_table import Row, Rows
from bench.plan.changes import flags_of
from bench.plan.server import server_lines
from bench.plan.sweep import Plan

Verdict = Literal["server", "local", "tie", "unknown"]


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
    best: int  # the number of the point that is recommended
    best_flags: str
    server: int  # the point of the best server for the workers as they are
    server_lines: str = ""  # the code that starts the recommended server, or else that one
    is_decided: bool = True  # False if noise hides whether the recommendation is right
    recommends_server: bool = False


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
        fields["text"] += f" {_from_where([*others[::-1], largest])}"
    if disturbed := sum(bool(result.finding("machine_busy")) for result in results):
        fields["text"] += (
            f" Other programs used the cores during {disturbed} of the {len(results)} rows, which "
            "can turn the verdict, so measure again on a quiet machine."
        )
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
    best, server = rows.recommended(), rows.best_of(rows.servers)
    is_known = not any(result.has_wrong_curve for result in rows.results)
    ceiling, findings = advice_reasons.ceiling(rows), [f for r in rows.results for f in r.findings]
    not_measured = advice_reasons.not_measured(rows, len(question.tables) > 1, question.train_ms)
    served = best if best.settings.served else server
    return TableAdvice(
        observers=rows.baseline.settings.observers,
        verdict=_verdict(rows.by_point[server.point]) if is_known else "unknown",
        text=advice_text.headline(rows, plan.options, is_known, question.train_ms),
        caution=next((each.text for each in findings if each.code == "short_run"), None),
        rows=list(rows.by_point.values()),
        why=advice_reasons.why(rows),
        assumed=advice_reasons.assumed(rows, ceiling, list(question.unchecked_curves)),
        ceiling_states_per_s=ceiling,
        ceiling_ratio=ceiling and ceiling / rows.by_point[rows.baseline.point].states_per_s,
        not_measured=not_measured + [plan.label(i) for i in table if i + 1 not in rows.by_point],
        best=best.point,
        best_flags=flags_of(best.settings, plan.options),
        server=server.point,
        server_lines=server_lines(served.settings, plan.options, served.resolved.is_one_host),
        is_decided=advice_text.is_decided(rows, is_known),
        recommends_server=best.settings.served,
    )


def _verdict(server: Row) -> Verdict:
    low, high = server.interval or (0, math.inf)
    if low > 1:
        return "server"
    return "local" if high < 1 else "tie"


def _from_where(tables: list[TableAdvice]) -> str:
    """`tables` has the fewest observers first."""
    counts = defaultdict(list)
    for each in tables:
        server = next(row for row in each.rows if row.point == each.server)
        counts[server.outcome].append(str(each.observers))
    said = [f"{outcome} with {' or '.join(own)}" for outcome, own in counts.items()]
    return f"By the number of workers, a server {', and '.join(said)}."
