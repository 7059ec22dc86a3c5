"""Load a model as an agent does, and ask it as a worker does, all in the test's own process."""

import pickle
import time
from pathlib import Path

import numpy as np
import torch

from bench.devices.protocol import answer
from bench.engine.activity import SetUp
from bench.engine.device_setup import open_device
from bench.environments.stepping import Environments
from bench.models.source import Given
from bench.plan.engine import engine_spec
from bench.plan.sweep import make_plan
from tests.exchanges import infer_from
from tests.launching import ROOT

MODELS, ENVS, WORKERS = (ROOT / f"tests/users_{name}.py" for name in ("models", "envs", "workers"))


class Served:
    def __init__(self, model="mlp", model_args=None, given=None, **flags):
        flags = {"model": model, "observers": 1, "states_per_request": 4, **flags}
        self.point = make_plan({name: str(value) for name, value in flags.items()}).points[0]
        spec = engine_spec(self.point, model_args=model_args)
        set_up = SetUp(Path("scratch").resolve())
        self.opened = open_device(spec, time.perf_counter_ns, set_up, given)
        self.signature = self.opened.device.signature
        self.state = self.signature.state.describe()
        most = self.point.states_per_request
        self.infer = infer_from(self._exchange, self.signature, most)
        adapter = pickle.loads(pickle.dumps(self.opened.model.adapter))
        # As a server's client, which with an environment takes its observations.
        self.client = infer_from(self._exchange, self.signature, most, adapter)
        self.remarks = {remark.level: remark.text for remark in self.opened.model.remarks}

    @classmethod
    def of(cls, model, example, **flags):
        """For a model that is an object, as `bench.Server` takes it."""
        return cls(f"{MODELS}:net", given=Given(lambda: model, example), **flags)

    def play(self, steps):
        """Steps the environments, and returns each step's states and replies."""
        point, rng = self.point, np.random.default_rng(0)
        games = Environments(
            point.env, point.in_flight, point.states_per_request, self.signature, rng
        )
        reply, seen = None, []
        for _ in range(steps):
            states = games.next_states(0, reply)
            reply = self._exchange(states)
            seen.append((self.signature.state.decode(states), self.signature.reply.decode(reply)))
        return seen

    @torch.inference_mode()
    def _exchange(self, states):
        return answer(self.opened.device, states)
