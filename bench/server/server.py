"""`bench.Server`: the handle that the user's own process holds."""

import json
import os
import pickle
import secrets
import warnings
from typing import Any

from bench.client.client import Client, release_idle_clients
from bench.engine.staging import stage
from bench.errors import BadInput
from bench.host.network import LOOPBACK, is_loopback
from bench.host.process import scratch_path
from bench.host.streams import printable
from bench.plan.as_arguments import speaking_of_arguments, with_arguments
from bench.plan.server import ServerPlan, plan_server
from bench.plan.settings import BATCHING, names_of
from bench.processes.messages import StartServer
from bench.server import objects, sb3_models
from bench.server.agent import INSIDE_AGENT, ServerAgent
from bench.server.owner import Owner
from bench.store.server_recording import RecordingSettings


class Server:
    """Serves a model to your own workers, with the loop that the benchmark measured.

    `settings` are those of `bench.run`, `config` among them; any that only describe a load are
    ignored. `model` may also be a module, with `example` as one unbatched state, or a
    stable-baselines3 model. With `env`, clients send its observations and get its actions.
    `address` is a "HOST" or "HOST:PORT" of this machine, for clients on others. `record` is a
    folder for recordings that `actorbench report` reads.

    It returns when the model is loaded and warm, or raises `BadInput` or `RunFailed`. The server
    runs in processes of its own, until the `with` is left, `close` is called or the program ends.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        example: Any = None,
        address: str | None = None,
        record: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if INSIDE_AGENT in os.environ:
            raise BadInput(
                "loading the model starts another server; move the model to a file of its own, or "
                'start the server under `if __name__ == "__main__":`'
            )
        if objects.is_named(model):
            settings["model"] = model
        with speaking_of_arguments():
            plan = plan_server(settings, objects.describe(model, example), address is not None)
            host, port = _parse_address(address)
            packed = objects.pack(model, example, plan.engine.model.model)
        self._workers_normalise = (plan.engine.model_args or {}).get("vecnormalize") is False
        recording = _record_in(record, plan)
        start = StartServer(
            transport=plan.engine.server.transport,
            host=host,
            port=port,
            timeout_s=plan.timeout_s,
            answers_clock_probes=bool(recording) and not is_loopback(host),
            scratch=scratch_path(),
        )
        self._owner = Owner(start)
        self._ready = self._owner.serve(plan.engine, packed, recording)
        self._info = pickle.loads(self._ready.pickled_info)
        try:
            for text in (*plan.warnings, *self._ready.warnings):
                warnings.warn(printable(with_arguments(text)), stacklevel=2)
        except Warning:  # the program has made warnings errors, and will get no server to close
            self.close()
            raise

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Server stays in the process that started it; send server.client()")

    def client(self) -> Client:
        """A new `infer` for one worker. It can be pickled, for any process or host."""
        return Client(self._info)

    def update(self, state_dict: Any) -> int:
        """Returns the new weights' version, once every later batch will use them.

        It takes a state dict, a module, or a stable-baselines3 model with its statistics.
        If they do not fit the model, it raises `BadInput`, and the old ones go on serving.
        """
        if reason := self._ready.fixed_because:
            raise BadInput(f"the served model's weights cannot be updated, since {reason}")
        served, extras = self._ready.extras, {}
        if sb3_models.is_sb3_model(state_dict):
            sb3_models.check_layers(state_dict, self._ready.layers)
            extras = sb3_models.extras_of(state_dict, served, self._workers_normalise)
            state_dict = state_dict.policy
        if hasattr(state_dict, "state_dict"):
            state_dict = state_dict.state_dict()
        sb3_models.check_nothing_is_left_behind(extras, served)
        with self._owner.turn():
            stage(state_dict, self._ready.weights, self._owner.weights_fd)
            stage(extras, {name: served[name] for name in extras}, self._owner.weights_fd)
            return int(self._owner.call(ServerAgent.update, list(extras)))

    def stats(self) -> dict[str, Any]:
        """`states_per_s`, `mean_batch` and `device_share` of the last 5 s; `clients`; `version`."""
        with self._owner.turn():
            return dict(self._owner.call(ServerAgent.stats))

    def close(self) -> None:
        """End the server and finish its recording. Calls that wait or come later raise `Stop`."""
        self._owner.end()
        release_idle_clients(self._info)


def _parse_address(address: str | None) -> tuple[str, int]:
    if address is None:
        return LOOPBACK, 0
    host, has_port, port = str(address).partition(":")
    if not host or host.isdecimal() or (has_port and not (port.isdecimal() and int(port) < 65_536)):
        raise BadInput(f'address must be "HOST" or "HOST:PORT", with IPv4, not {address!r}')
    return host, int(port or 0)


def _record_in(record: str | os.PathLike[str] | None, plan: ServerPlan) -> RecordingSettings | None:
    if record is None:
        return None
    try:
        os.makedirs(record, exist_ok=True)
    except (OSError, TypeError) as error:
        raise BadInput(f"record={record!r} must name a folder: {error}") from None
    spec = plan.engine
    settings = {name: getattr(spec.server, name) for name in ("transport", *names_of(BATCHING))}
    settings |= {"states_per_request": spec.most_states, "max_batch": spec.batch_limit}
    return RecordingSettings(os.path.abspath(record), secrets.token_hex(8), json.dumps(settings))
