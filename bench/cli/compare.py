"""`compare`: judge two runs, and keep both reports beside the verdict."""

import argparse
import json
from pathlib import Path

from bench.analysis.load import COMPARED, load_results
from bench.analysis.report import Report
from bench.analysis.verdicts.compare import EXIT_CODES, compare
from bench.cli.console import json_if, named_copy, show
from bench.output.verdict_text import render_comparison
from bench.store.folder import RunFolder, reading, write_atomically


def command(args: argparse.Namespace) -> int:
    old, new = load_results(Path(args.old)), load_results(Path(args.new))
    with reading(Path(f"{args.old} or {args.new}")):
        content = compare(old, new, args.tolerance)
    copy = named_copy(args.settings)
    folder = RunFolder.create(args.settings.get("run_dir"))
    for side, results in zip(COMPARED, (old, new)):
        write_atomically(folder.path / "raw" / f"{side}.json", json.dumps(results))
    folder.write_header({"command": "compare", "tolerance": args.tolerance})
    report = Report(content | {"run_dir": str(folder.path)})
    show(report, folder.path, copy, _markdown if args.markdown else json_if(args.json))
    return EXIT_CODES[content["verdict"]]


def _markdown(report: Report) -> str:
    return render_comparison(report.content, markdown=True)
