"""`bench.Server`: the handle that the user's own process holds."""

import os
import secrets
from typing import Any, Self

from bench.client.client import Client, release_idle_clients
from bench.client.connection import ConnectionInfo
from bench.client.greeting import DEFAULT_MODEL, unseal
from bench.errors import BadInput, BenchError, PeerLost, RunFailed, ServerClosed
from bench.host.network import LOOPBACK, host_id
from bench.host.process import scratch_path
from bench.plan import values
from bench.plan.as_arguments import speaking_of_arguments
from bench.plan.server import ServerPlan, plan_server
from bench.processes.messages import StartServer
from bench.server import objects
from bench.server.agent import INSIDE_AGENT
from bench.server.control import Control, warn
from bench.server.dispatcher import Dispatcher
from bench.server.objects import Packed
from bench.server.owner import Owner
from bench.store.server_recording import RecordingSettings
from bench.wire.handshake import Listener

_read_megabytes = values.number(1, 1e9)


class Server(Control):
    """Serves a model to your own workers, with the loop that the benchmark measured.

    `settings` are those of `bench.run`, `config` among them; any that only describe a load are
    ignored. `model` may also be a module, with `example` as one unbatched state, or a
    stable-baselines3 model. With `env`, clients send its observations and get its actions.
    `address` is a "HOST" or "HOST:PORT" of this machine, for clients on others. `record` is a
    folder for a recording that `actorbench report` reads, which keeps its newest `record_mb`.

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
        record_mb: float = 256,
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
            described = objects.describe(model, example)
            plan = plan_server(settings, described, address is not None)
            host, port = _parse_address(address)
            packed = objects.pack(model, example, plan.engine.model.model, described)
        self._start(plan, packed, host, port, record, record_mb)

    def _start(
        self,
        plan: ServerPlan,
        packed: Packed,
        host: str,
        port: int,
        record: str | os.PathLike[str] | None,
        record_mb: float,
    ) -> None:
        recording = _record_in(record, record_mb, plan.engine.server.agents)
        listener, key = Listener.on_this_host(), secrets.token_bytes(32)
        super().__init__(listener.address, plan, host_id())
        start = StartServer(
            engine=plan.engine,
            host=host,
            port=port,
            timeout_s=plan.timeout_s,
            control_token=listener.token,
            key=key,
            record=recording,
            scratch=scratch_path(),
        )
        self._owner = Owner(start, listener.sock)
        try:
            with self._connected() as call:
                addresses = tuple(call(Dispatcher.addresses))
            facts = self._load(DEFAULT_MODEL, plan.engine, packed)
            self._warn((*plan.warnings, *facts.warnings))  # which the program may have made errors
        except BaseException:
            packed.file.close()
            self._owner.end()
            raise
        self._info = ConnectionInfo(addresses, key, host_id(), plan.timeout_s, bool(recording))
        self._first_description, first = facts.description, unseal(facts.description, key)
        if first.signature.example and not first.adapter:
            self._usual_example = first.signature.example_state()

    def _warn(self, texts: tuple[str, ...]) -> None:
        warn(texts, callers=3)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Server stays in the process that started it; send its client() or control()"
        )

    def client(self, name: str = DEFAULT_MODEL) -> Client:
        """A new `infer` for one worker. It can be pickled, for any process or host."""
        return Client(self._info, name, self._first_description if name == DEFAULT_MODEL else None)

    def control(self) -> Control:
        """`update`, `add`, `remove` and `stats`, to be pickled for any process of this host."""
        control = Control(self._address, self._plan, self._host_id)
        control._usual_example = self._usual_example
        return control

    def close(self) -> None:
        """End the server and finish its recording. Calls that wait or come later raise `Stop`."""
        self._owner.end()
        release_idle_clients(self._info)

    def _gone(self, error: PeerLost) -> BenchError:
        explained = super()._gone(error)
        if isinstance(explained, ServerClosed) and (cause := self._owner.unexpected_end()):
            return RunFailed(f"the server's supervisor ended ({cause}), and so did its agents")
        return explained


def _parse_address(address: str | None) -> tuple[str, int]:
    if address is None:
        return LOOPBACK, 0
    host, has_port, port = str(address).partition(":")
    if not host or host.isdecimal() or (has_port and not (port.isdecimal() and int(port) < 65_536)):
        raise BadInput(f'address must be "HOST" or "HOST:PORT", with IPv4, not {address!r}')
    return host, int(port or 0)


def _record_in(
    record: str | os.PathLike[str] | None, record_mb: object, agents: int
) -> RecordingSettings | None:
    try:
        most_bytes = round(_read_megabytes(str(record_mb)) * 1e6) // agents
    except ValueError as error:
        raise BadInput(f"record_mb={record_mb!r}: {error}") from None
    if record is None:
        return None
    try:
        os.makedirs(record, exist_ok=True)
    except (OSError, TypeError) as error:
        raise BadInput(f"record={record!r} must name a folder: {error}") from None
    return RecordingSettings(os.path.abspath(record), most_bytes)
