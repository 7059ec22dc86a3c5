"""All that an engine knows of the settings: its model, its server settings and its capacity."""

from msgspec import Struct

from bench.plan.settings import ModelArgs, ModelSettings, Point, ServerSettings
from bench.store.curve import Curve


class EngineSpec(Struct, frozen=True, kw_only=True):
    """The same for a benchmark's agent, an observer with `local`, and a `bench.Server`."""

    model: ModelSettings
    server: ServerSettings
    model_args: ModelArgs | None = None
    index: int = 0  # among the agents, or with `local` among the observers
    curve: Curve | None = None  # the costs of a simulated device
    run_id: str = ""  # equal for engines that may share a compiled model
    sampling_seed: int | None = None  # None draws fresh random numbers

    clients: int
    games: int  # requests that each client may have in flight
    total_slots: int  # requests in flight to all engines together, for the memory limit
    fewest_states: int  # in one request
    most_states: int
    batch_limit: int  # the most states in one batch
    expects_full_batches: bool  # if so, the largest batch size is warmed up first
    grows_to: int = 0  # the engine may raise `batch_limit` this far, if such batches are quick
    is_open_loop: bool = False
    copies: int = 1  # of the model; slot n uses copy n modulo this

    @property
    def device(self) -> str:
        """This engine's share of `--device`, which may still be `auto`."""
        return self.server.device_of(self.index)


def engine_spec(
    point: Point,
    index: int = 0,
    model_args: ModelArgs | None = None,
    curve: Curve | None = None,
    run_id: str = "",
) -> EngineSpec:
    """The engine of a benchmark's nth agent, or with `local` of its nth observer."""
    return EngineSpec(
        model=point.part(ModelSettings),
        server=point.part(ServerSettings),
        model_args=model_args,
        index=index,
        curve=curve,
        run_id=run_id,
        # Forked processes would otherwise all sample the same actions.
        sampling_seed=point.seed * 1000 + index,
        clients=len(point.observers_of(index)) if point.served else 1,
        games=point.in_flight,
        total_slots=point.observers * point.in_flight,
        fewest_states=point.fewest_states,
        most_states=point.states_per_request,
        batch_limit=point.batch_limit(index),
        expects_full_batches=not (point.rate or point.worker or point.control_hz),
        is_open_loop=bool(point.rate),
        copies=point.model_copies if point.served else min(point.model_copies, point.in_flight),
    )
