"""report.html: one file that needs nothing else."""

import logging
import warnings
from importlib import resources

from bench.analysis.report import Report
from bench.output import sweep_text, verdict_text
from bench.plan.settings import SETTINGS
from bench.plan.values import to_text


def render_html(report: Report) -> str:
    # Imported here, as they take a second. matplotlib also chatters about fonts and its cache.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    import jinja2
    import matplotlib

    from bench.output import charts, view_charts

    content, results = report.content, report.results
    names = [charts.point_name(result, content["swept"]) for result in results]
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # glyphs that only the browser's fonts have
        across = list(charts.sweep_charts(results, content["swept"]))
        inside = list(view_charts.view_charts(report.views, names))
    if content.get("repeats", 1) > 1:
        inside = [(f"{caption} (first repeat)", picture) for caption, picture in inside]
    headline, details = sweep_text.tables(content, narrow=False)
    advice = content.get("advice")
    settings = {name: content[name] for name in SETTINGS if content.get(name) is not None}
    template = resources.files("bench.output").joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        started=content.get("started", ""),
        conditions=sweep_text.conditions(content),
        advice=advice,
        advice_table=advice and verdict_text.advice_table(advice),
        advice_reasons=advice and verdict_text.advice_reasons(advice),
        findings=sweep_text.findings(content),
        headline=headline,
        pictures=across + inside,
        details=details,
        footnotes=sweep_text.footnotes(content),
        facts={
            "Settings": {name: to_text(value) for name, value in settings.items()},
            "Machine": content.get("machine", {}) | content.get("versions", {}),
        },
    )
