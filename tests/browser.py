"""Open our outputs in a real browser."""

import json
import shutil
import subprocess
import sys

from tests.launching import ROOT, need


def perfetto(trace, *queries):
    """Fails on any import error. Returns each query's rows."""
    need(shutil.which("chromium"), "chromium")
    words = [sys.executable, ROOT / "tools/perfetto_check.py", trace]
    done = subprocess.run(
        [*words, *(f"--sql={q}" for q in queries)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout).get("sql")
