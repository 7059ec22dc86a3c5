"""Open our outputs in a real browser."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.launching import ROOT, need

# Starting Perfetto takes 10 s, so `make test` does that for a run's trace only.
ALSO_IN_PERFETTO = pytest.mark.parametrize(
    "in_perfetto", [False, pytest.param(True, marks=pytest.mark.soak)]
)


def perfetto(trace, *queries):
    """Fails on any import error. Returns each query's rows."""
    need(shutil.which("chromium"), "chromium")
    words = [sys.executable, ROOT / "tools/perfetto_check.py", trace]
    done = subprocess.run(
        [*words, *(f"--sql={q}" for q in queries)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout).get("sql")
