"""`server.control()`: change a server's models and read its figures, from its own host."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from bench.client.client import checked_name
from bench.client.greeting import DEFAULT_MODEL
from bench.engine.staging import pickled_nesting, stage
from bench.errors import BadInput, BenchError, PeerLost, RunFailed, ServerClosed
from bench.host import network
from bench.host.shared_file import SharedFile
from bench.host.streams import printable
from bench.plan.as_arguments import speaking_of_arguments, with_arguments
from bench.plan.engine import EngineSpec
from bench.plan.server import ServerPlan, plan_added_model
from bench.processes.channel import Channel
from bench.processes.control import Caller
from bench.server import objects, sb3_models
from bench.server.calls import ModelFacts
from bench.server.dispatcher import Dispatcher
from bench.server.objects import Packed
from bench.wire.handshake import ANY_INDEX, Address, Refused, join

_STARTING_S = 300  # the supervisor answers at once, but first it has to start


class Control:
    """It can be pickled, and it holds a secret: whoever has it can run any code in the server.

    Each call has a connection of its own, so threads, forks and interrupts need no care.
    """

    def __init__(self, address: Address, plan: ServerPlan, host_id: str) -> None:
        self._address, self._plan, self._host_id = address, plan, host_id
        self._usual_example: Any = None

    def update(self, state_dict: Any, name: str = DEFAULT_MODEL) -> int:
        """Returns the new weights' version, once every later batch of that model will use them.

        It takes a state dict, a module, or a stable-baselines3 model with its statistics. If they
        do not fit, or the model then fails on its example, it raises `BadInput`, and the old ones
        go on serving.
        """
        with self._connected() as call:
            facts: ModelFacts = call(Dispatcher.facts, checked_name(name))
            file, extras = _staged(state_dict, facts)
            with contextlib.closing(file):
                return int(call(Dispatcher.update, name, facts.number, file, extras))

    def add(self, name: str, model: Any, *, example: Any = None, **settings: Any) -> None:
        """Serve a further model. The others pause while it is loaded, checked and warmed."""
        name = checked_name(name)
        if model is None:
            raise BadInput("add needs a model")
        if objects.is_named(model):
            settings["model"] = model
        with speaking_of_arguments():
            is_added = "model_args" not in settings
            described = objects.describe(model, example, is_added)
            spec = plan_added_model(self._plan, settings, described)
            packed = objects.pack(model, example, spec.model.model, described, self._usual_example)
        facts = self._load(name, spec, packed)
        warn(facts.warnings)

    def remove(self, name: str) -> None:
        """The requests that wait for that model are answered, and later ones raise `BadInput`."""
        with self._connected() as call:
            call(Dispatcher.remove, checked_name(name))

    def stats(self) -> dict[str, Any]:
        """The rate, latency and batches of the last 5 s, and more; also for each of `models`."""
        with self._connected() as call:
            return dict(call(Dispatcher.stats))

    def _wording(self) -> contextlib.AbstractContextManager[None]:
        return speaking_of_arguments()

    def _load(self, name: str, spec: EngineSpec, packed: Packed) -> ModelFacts:
        with contextlib.closing(packed.file), self._connected() as call, self._wording():
            path = [os.path.abspath(folder) for folder in sys.path]
            facts: ModelFacts = call(Dispatcher.add, name, spec, packed, path)
            return facts

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Callable[..., Any]]:
        """Gives a function that calls a method of the supervisor's `Dispatcher`."""

        def call(*words: Any) -> Any:
            answer = caller.call(*words)
            while not answer.done():
                caller.receive()
            return answer.result()

        try:
            with join(self._address, ANY_INDEX, _STARTING_S).sock as sock:
                caller = Caller("the server", Channel(sock, None))
                yield call
        except PeerLost as error:
            raise self._gone(error) from None

    def _gone(self, error: PeerLost) -> BenchError:
        if self._host_id != network.host_id():
            return BadInput(
                "server.control() works only on the server's host, and in its container"
            )
        if isinstance(error, Refused):
            return RunFailed(str(error))
        if isinstance(error.__cause__, TimeoutError):
            return RunFailed("the server's supervisor does not answer")
        return ServerClosed("the server is closed")


def _staged(weights: Any, facts: ModelFacts) -> tuple[SharedFile, list[str]]:
    """A file with those weights, and the names of the extras in it."""
    served, extras = facts.weights, {}
    if served.fixed_because:
        raise BadInput(
            f"the served model's weights cannot be updated, since {served.fixed_because}"
        )
    if sb3_models.is_sb3_model(weights):
        sb3_models.check_layers(weights, served.layers)
        extras = sb3_models.extras_of(weights, served.extras, facts.workers_normalise)
        weights = weights.policy
    if hasattr(weights, "state_dict"):
        weights = weights.state_dict()
    if served.takes_any_nesting:
        return SharedFile.in_memory(pickled_nesting(weights)), []
    sb3_models.check_nothing_is_left_behind(extras, served.extras)
    file = SharedFile.in_memory()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(file.close)
        stage(weights, served.entries, file.fd)
        stage(extras, {name: served.extras[name] for name in extras}, file.fd)
        on_failure.pop_all()
    return file, list(extras)


def warn(texts: tuple[str, ...], callers: int = 1) -> None:
    """As from the user's line, which lies past that many callers of ours."""
    for text in texts:
        warnings.warn(printable(with_arguments(text)), stacklevel=2 + callers)
