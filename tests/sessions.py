"""Measure from the test's own process, which saves a launch and its import of torch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bench.cli import flags
from bench.experiment import advise, run
from bench.output.publish import render_text, write_files
from bench.output.report_json import to_content
from bench.processes.supervisor.supervisor import Supervisor


@contextlib.contextmanager
def open_supervisor():
    """Entered from another thread, so that Ctrl-C still reaches pytest."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(1) as pool:
            supervisor = pool.submit(stack.enter_context, Supervisor()).result()
        yield supervisor


class Measured:
    def __init__(self, supervisor, words):
        command, args = flags.parse([str(word) for word in words])
        experiment = {"run": run, "advise": advise}[command.name]
        session = experiment.begin(supervisor, {"run_dir": "run"} | args.settings)
        experiment.script(session)
        self._run, self._report = session.run, session.report()
        self.out = render_text(self._report)

    def write_files(self):
        write_files(self._report, self._run.folder.path)

    def report(self):
        return to_content(self._report)

    def results(self):
        return self.report()["benchmark_results"]

    def group(self, index=0):
        return self._run.read_events(index, 0)

    def typical_states_per_s(self, index=0):
        """At the pace of the median batch, which a stall of the machine does not change."""
        batches = self.group(index).batches
        return np.median(batches.states) / np.median(np.diff(batches.forward_end)) * 1e9
