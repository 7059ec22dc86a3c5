"""`--worker`: the blocking `infer` that a user's own loop is handed."""

from collections.abc import Callable, Iterable
from typing import Any

from bench.errors import BadInput
from bench.plan.settings import Point
from bench.serving.layout import Buffer, Signature
from bench.workload.games import think


class Infer:
    """NumPy in, NumPy out. Raises `bench.Stop` when the run is over."""

    def __init__(
        self, point: Point, signature: Signature, exchange: Callable[[bytes], Buffer]
    ) -> None:
        self._point, self._signature, self._exchange = point, signature, exchange
        self.max_states = point.states_per_request

    def __call__(self, state: Any) -> Any:
        return self.many([state])[0]

    def many(self, states: Iterable[Any]) -> list[Any]:
        """One request of up to `max_states` states."""
        states = list(states)
        if len(states) > self.max_states:
            raise BadInput(
                f"infer.many got {len(states)} states, but --states_per_request is "
                f"{self.max_states}; raise it"
            )
        if not states:
            return []
        if self._point.think_ms:
            think(self._point, len(states))
        return self._signature.reply.decode(self._exchange(self._signature.state.encode(states)))
