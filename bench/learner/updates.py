"""The receiving end of a learner's weights: an agent, or with `local` an observer."""

import threading
from collections.abc import Callable
from functools import partial

from bench.engine.engine import Engine
from bench.engine.example import Example
from bench.engine.model_runner import ModelRunner
from bench.engine.staging import stage
from bench.engine.weights import ModuleWeights, weights_of
from bench.errors import PeerLost
from bench.host.clock import Clock
from bench.host.shared_file import SharedFile
from bench.store import tables
from bench.wire.learner_link import LOADED, LearnerLink

_NOT_LOADED = (
    "The model has no weights that the learner could publish, so an update's pause leaves out "
    "loading them."
)


class Updates:
    """If the learner's steps only wait, the model loads its own weights again.

    Of several copies, only the first loads them, like the newest model of a league.
    """

    def __init__(self, runner: ModelRunner, clock: Clock, trains_for_real: bool) -> None:
        weights, self._clock = weights_of(runner.model), clock
        self.facts, self._example = weights.facts, Example(runner.device, "default")
        self._weights = None
        if isinstance(weights, ModuleWeights) and not self.facts.fixed_because:
            self._weights = weights
        self.notes = [] if self._weights else [_NOT_LOADED]
        self._own = SharedFile.in_memory()
        if self._weights and runner.model.weighted is not None and not trains_for_real:
            stage(runner.model.weighted.state_dict(), self.facts.entries, self._own.fd)
        self.log = tables.Log(tables.UPDATES)

    def load_now(self, link: LearnerLink) -> int:
        """For an observer's own model. Returns the version."""
        start_ns, file = self._clock(), link.fetch() or self._own
        if self._weights:
            self._weights.load(file.fd)
        self.log.add(start_ns, self._clock(), link.version)
        return link.version

    def follow(self, link: LearnerLink, engine: Engine) -> None:
        """For an agent: a thread makes each version ready, and the loop swaps it in."""
        threading.Thread(target=self._follow, args=(link, engine), daemon=True).start()

    def _follow(self, link: LearnerLink, engine: Engine) -> None:
        try:
            while True:
                link.listen(-1)
                file = link.fetch() or self._own
                load = self._weights.prepare(file.fd, ()).load if self._weights else None
                engine.update(partial(self._swap, load, link.version)).result()
                link.send(LOADED, link.version)
        except PeerLost:
            pass  # the run is over, or the learner's supervisor reports its death
        except Exception as error:
            engine.between_batches(partial(_raise, error))

    def _swap(self, load: Callable[[], object] | None, version: int) -> int:
        """The pause of `Server.update`: the copy, and one run on the example."""
        start_ns = self._clock()
        if load:
            load()
        self._example.answer()
        self.log.add(start_ns, self._clock(), version)
        return version


def _raise(error: Exception) -> None:
    raise error
