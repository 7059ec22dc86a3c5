"""Measure a group on a virtual clock, and save an ordinary raw file whose stamps are exact.

The serving loop, batcher, pipeline, simulated device, local client, player, fleet and request log
are the product's. Every process has a core of its own. No model, worker or environment is run: a
model costs what its curve says, and an observer thinks for `--think_ms`.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from msgspec import structs

from bench.devices.simulated import SimulatedDevice
from bench.engine.engine import Engine
from bench.engine.log import BatchLog
from bench.engine.timing import Timer, with_steps
from bench.store import tables
from bench.store.archive import Archive
from bench.store.curve import Curve
from bench.store.headers import GroupHeader, ProcessHeader, TargetHeader
from bench.wire.layout import Layout, Signature
from bench.wire.slots import Slots
from bench.workload.arrivals import Schedule
from bench.workload.fleet import Fleet
from bench.workload.local_client import LocalClient
from bench.workload.player import Player
from bench.workload.request_log import RequestLog
from bench.workload.robots import Robots
from bench.workload.thinking import Thinking
from tests.virtual.clock import VirtualClock
from tests.virtual.learner import VirtualLearner
from tests.virtual.transport import MemoryClient, MemoryServer

_STATE = Layout.of(np.zeros(1, np.float32))
_SIGNATURE = Signature(_STATE, _STATE, None)


@dataclass
class VirtualMachine:
    """A test may set any of these before it measures."""

    # One way, for each transport.
    transit_us: dict = field(default_factory=lambda: {"shm": 0, "tcp": 50, "rpc": 500})
    reply_us: float = 0  # the agent's own work for each reply
    update_us: float = 0  # loading a learner's weights
    # What the model costs on any device that is not `sim:FILE`.
    cpu: Curve = field(default_factory=lambda: Curve("a virtual CPU", [1], [1000]))
    # What to multiply a batch's cost by, from the point, the repeat and the batch's number.
    slowdown: object = field(default=lambda point, repeat, batch: 1)

    # A target is an agent with these settings, of which only the observers' stamps are kept.
    target: dict = field(default_factory=lambda: {"max_batch": 1})
    # From a request's row, its index in FAILURE_KINDS, or -1. And what the target says it took.
    target_failure: object = field(default=lambda point, rows: -1)
    target_says_ns: int = -1

    def measure_group(self, supervisor, job, options, folder, group):
        if not job.point.target:
            folder.save(*group, _Group(self, job, group.repeat).measure())
            return
        point = replace(job.point, target=None, transport="tcp", max_wait_ms=0, **self.target)
        served = _Group(self, structs.replace(job, point=point, transport="tcp"), group.repeat)
        folder.save(*group, self._from_outside(served.measure(), job.point))

    def _from_outside(self, archive, point):
        found = {k: table for k, table in archive.tables.items() if not k.startswith("agent")}
        headers = {name: archive.header.processes[name] for name in point.roles}
        for name in point.observer_names:
            sends = found[f"{name}/sends"]
            outcomes = found[f"{name}/outcomes"] = np.ones(
                len(sends), tables.dtype_of(tables.OUTCOMES)
            )
            outcomes["game"], outcomes["server_ns"] = sends["game"], self.target_says_ns
            outcomes["failure"] = self.target_failure(point, np.arange(len(sends)))
            headers[name] = structs.replace(headers[name], first_failure="<b>broke</b>")
        target = TargetHeader(is_binary=True, checked="nothing", state="a state", reply="a reply")
        header = structs.replace(archive.header, processes=headers, transport="web", target=target)
        return Archive(header, found)


class _SlowedCurve:
    def __init__(self, curve, slowdown):
        self.name, self.host_cost_us = curve.name, curve.host_cost_us
        self._curve, self._slowdown, self._batches = curve, slowdown, 0

    def cost_us(self, size):
        self._batches += 1
        return self._curve.cost_us(size) * self._slowdown(self._batches)


class _Model:
    """The device of the nth agent, or with `local` of the nth observer."""

    def __init__(self, machine, job, repeat, index, clock):
        point = self._point = job.point
        curve = job.curves.get(point.device_of(index))
        self._is_simulated, self._finds_steps = curve is not None, job.finds_steps
        self.log, self._capacity = BatchLog(), point.batch_limit(index)
        self.device = SimulatedDevice(
            _SlowedCurve(curve or machine.cpu, partial(machine.slowdown, point, repeat)),
            _SIGNATURE,
            self._capacity,
            clock,
            pairs=2 if point.overlap else 1,
            sleep=clock.sleep,
            sleep_error_ns=0,
        )
        self.slots = Slots(
            observers=len(point.observers_of(index)) if point.served else 1,
            games=point.in_flight,
            state_bytes=_STATE.nbytes,
            reply_bytes=_STATE.nbytes,
            most_states=point.states_per_request,
            fewest_states=point.fewest_states,
        )
        name = "sim" if curve else "cpu"
        self.header = {"device": name, "device_description": self.device.description}
        self.tables = {}

    def finish(self):
        self.tables = self.log.tables(self.device.padded)
        if self._is_simulated:
            return
        fewest = self._point.fewest_states
        sizes = list(range(fewest, self._capacity + 1, fewest))
        timer = Timer(self.device, lambda: None)
        costs = timer.costs(sizes)
        if self._finds_steps:
            costs = with_steps(costs, sizes, timer.model_ns)
        self.tables["costs"] = np.array([(*row, 0) for row in costs], tables.dtype_of(tables.COSTS))


class _Observer:
    def __init__(self, job, index, repeat, client, clock, learner):
        point = self._point = job.point
        self._allowance = learner and learner.allowance(index, client)
        self._index, self._client, self._clock = index, client, clock
        self.is_finished, self.tables = False, {}
        self._log = RequestLog(point, job.profile, lambda: setattr(self, "is_finished", True))
        self._rng = np.random.default_rng([point.seed, index, repeat])
        self._thinking = Thinking(point, job.think_times, self._rng)
        self.player = Player(client, self._log, clock, self._think, point.in_flight)

    def run(self):
        point = self._point
        self._log.begin(self._clock())
        if point.control_hz:
            states = bytes(point.states_per_request * _STATE.nbytes)
            self.player = Robots(self._client, self._log, self._clock, lambda *_: states)
            self.player.never_sent = 0
            self.player.play(point, self._rng)
            self.tables = self.player.tables()
        elif point.is_emulated:
            self._play_fleet()
        elif point.rate:
            per_s, phase = point.rate / point.observers, self._index / point.observers
            self.player.open_loop(Schedule(point.arrivals, per_s, self._clock(), phase, self._rng))
        elif self._allowance:
            self.player.loop_for_learner(self._allowance, _STATE.nbytes, thinks=True)
        else:
            self.player.closed_loop(repeats_states=False)
        if self._allowance:
            self.tables["blocked"] = self._allowance.blocked.table()
        self.tables |= self._log.tables()

    def _play_fleet(self):
        states = bytes(self._point.states_per_request * _STATE.nbytes)
        fleet = Fleet(
            self._client, self._log, self._clock, lambda *_: states, self._thinking, _STATE.nbytes
        )
        fleet.play(self._point.in_flight, False, lambda: self.player.should_stop, self._allowance)
        self.tables = fleet.tables()

    def _think(self, game, reply):
        think_ns, states = next(self._thinking.turns)
        if think_ns:
            self._clock.sleep_ns(think_ns)
        return bytes(states * _STATE.nbytes)


class _Group:
    def __init__(self, machine, job, repeat):
        self._job, self._repeat = job, repeat
        self._transit_ns = round(machine.transit_us.get(job.transport[:3], 0) * 1e3)
        self._reply_ns = round(machine.reply_us * 1e3)
        self._clock = VirtualClock()
        self._models = {
            name: _Model(machine, job, repeat, index, self._clock)
            for index, name in enumerate(job.point.model_runners)
        }
        self._engines, self._agent_tasks, self._learner = [], [], None
        if job.point.train_batch:
            pause_ns = round(machine.update_us * 1e3)
            self._learner = VirtualLearner(job.point, self._clock, self._engines, pause_ns)

    def measure(self):
        point, clock, learner = self._job.point, self._clock, self._learner
        servers = [self._start_agent(*each) for each in enumerate(point.agent_names)]
        observers = {
            name: _Observer(
                self._job, i, self._repeat, self._client(i, name, servers), clock, learner
            )
            for i, name in enumerate(point.observer_names)
        }
        phases = [("load", clock())]
        tasks = [clock.start(observer.run) for observer in observers.values()]
        tasks += [clock.start(learner.run)] if learner else []
        for observer in observers.values():
            clock.run_until(lambda observer=observer: observer.is_finished)
        if learner:
            clock.run_until(lambda: learner.is_finished)
            learner.should_stop = True
        phases.append(("stop", clock()))
        for engine in self._engines:
            engine.drain()
        for observer in observers.values():
            observer.player.should_stop = True
        self._join(tasks)
        for engine in self._engines:
            engine.stop()
        self._join(self._agent_tasks)
        self._join([clock.start(model.finish) for model in self._models.values()])
        return self._archive(observers, [*phases, ("end", clock())])

    def _start_agent(self, index, name):
        spec, model = self._job.engine(index), self._models[name]
        server = MemoryServer(model.slots, self._clock, self._transit_ns, self._reply_ns)
        engine = Engine(spec, server, model.log, self._clock)
        engine.add_copies(server, [model.device] * spec.copies, spec.batch_limit)
        self._engines.append(engine)
        self._agent_tasks.append(self._clock.start(engine.serve))
        return server

    def _client(self, index, name, servers):
        point = self._job.point
        if servers:
            return MemoryClient(servers[index % point.agents], index // point.agents)
        assert not point.rate, "the local client would sleep on the real clock"
        spec, model = self._job.engine(index), self._models[name]
        return LocalClient(spec, model.slots, [model.device] * spec.copies, model.log, self._clock)

    def _join(self, tasks):
        for task in tasks:
            self._clock.run_until(lambda task=task: task.dead)

    def _archive(self, observers, phases):
        host = {"host": "virtual", "system": "Linux", "cpu": "a virtual CPU", "cores": 1024}
        at_ns, transit_ns = phases[0][1], self._transit_ns
        probe = 0, at_ns - transit_ns, at_ns, at_ns + transit_ns
        probes = np.array([probe], tables.dtype_of(tables.PROBES))
        headers, found = {}, {}
        for name in self._job.point.roles:
            header = {}
            own = {kind: tables.Log(tables.COLUMNS[kind]).table() for kind in ("cpu", "gpu")}
            if model := self._models.get(name):
                header, own = model.header, own | model.tables
            if observer := observers.get(name):
                header, own = (
                    header | {"never_sent": observer.player.never_sent},
                    own | observer.tables,
                )
            if name == "learner":
                own |= self._learner.tables()
            elif self._learner and name in self._learner.updates:
                own["updates"] = self._learner.updates[name].table()
            headers[name] = ProcessHeader(**host, clock_host="virtual", **header)
            found |= {f"{name}/{kind}": table for kind, table in (own | {"probes": probes}).items()}
        header = GroupHeader(
            wall_ns=0,
            phases=phases,
            transport=self._job.transport,
            processes=headers,
            spare_ranks=0,
            prorates_requests=True,
            store=("127.0.0.1", 0),
        )
        return Archive(header, found)
