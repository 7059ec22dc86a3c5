"""What the tests of the recorder share."""

import sys
import textwrap
from pathlib import Path

from bench import timeline
from bench.analysis.read.recordings import read_recordings
from tests.launching import ROOT, Launch


def recorded():
    timeline.stop()
    return read_recordings([Path("tl")])


def names(process):
    return [event.name for event in process.events]


def program(code, **how):
    source = "import os, time\nfrom bench import timeline\n" + textwrap.dedent(code)
    env = how.pop("env", {})
    env["PYTHONPATH"] = f"{env.get('PYTHONPATH', '')}:{ROOT}"
    return Launch("-c", source, launcher=[sys.executable], env=env, **how)
