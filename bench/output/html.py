"""report.html: one file that needs nothing else."""

import logging
import re
import warnings
from importlib import resources

from msgspec import structs

from bench.analysis.findings.catalogue import WARNINGS
from bench.analysis.report import AdviceReport, ResultsReport, SweepReport, TuneReport
from bench.output import sweep_text, tune_text, verdict_text
from bench.output.report_json import shared_settings
from bench.plan.values import to_text

# Its groups are text between backticks, and a flag with any value that follows it.
_CODE = re.compile(r"`([^`]+)`|(--\w+(?: (?:\d[\d.,]*\d|\d|True|False|shm|tcp|sim:FILE)\b)?)")


def render_html(report: ResultsReport) -> str:
    # Imported here, as they take a second. matplotlib also chatters about fonts and its cache.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    import jinja2
    import matplotlib

    from bench.output import charts, view_charts

    results, swept = sweep_text.main_results(report), report.swept
    shown = {result.point for result in results}
    views = [view for result, view in zip(report.results, report.views) if result.point in shown]
    tuned = report.tuned if isinstance(report, TuneReport) else None
    names = [charts.point_name(result, swept) for result in results]
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that only the browser's fonts have
        across = list(charts.sweep_charts(results, swept))
        inside = list(view_charts.view_charts(views, names))
        search = list(charts.tune_charts(tuned)) if tuned else []
        if tuned and tuned.rows[0].control:
            lines = [name for name in swept if name != "duration_s"]
            search = [charts.starved_against_robots(report.results, lines)]
    if report.repeats > 1:
        inside = [(f"{caption} (first repeat)", picture) for caption, picture in inside]
    headline, details = sweep_text.tables(report, narrow=False)
    advice = report.advice if isinstance(report, AdviceReport) else None
    template = resources.files("bench.output").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        warnings=sweep_text.warnings(report),
        warning_codes=WARNINGS,
        best=sweep_text.best_line(report),
        split_code=_CODE.split,
        conditions=sweep_text.conditions(report),
        advice=advice,
        verdict_text=verdict_text,
        report=report,
        tuned=tuned,
        tune_text=tune_text,
        search_pictures=search,
        findings=sweep_text.findings(report),
        headline=headline,
        pictures=across + inside,
        details=details,
        footnotes=sweep_text.footnotes(report),
        facts=_facts(report) if isinstance(report, SweepReport) else {},
    )


def _facts(report: SweepReport) -> dict[str, dict[str, str]]:
    header, settings = report.run.header, shared_settings(report)
    return {
        "Settings": {name: to_text(value) for name, value in settings.items() if value is not None},
        "Machine": structs.asdict(header.machine) | structs.asdict(header.versions),
    }
