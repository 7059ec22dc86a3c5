"""A learner on the virtual clock. Its queue and its observers' allowances are the product's."""

from functools import partial

from greenlet import getcurrent

from bench.learner.queue import TrainingQueue, rollout_of
from bench.plan import limits
from bench.store import tables
from bench.workload.allowance import Allowance

_A_LONG_TIME_NS = 10**9


class MemoryLink:
    def __init__(self, learner, observer, clock):
        self._learner, self._observer, self._clock = learner, observer, clock
        self.allowed = self.version = 0
        self.sleeper = None

    def send(self, kind, played):
        self._learner.add(self._observer, played)

    def listen(self, timeout_s):
        if timeout_s:
            self.sleeper = getcurrent()
            self._clock.sleep(timeout_s)
            self.sleeper = None
        self.allowed = self._learner.queue.allowed[self._observer]
        self.version = self._learner.version


class VirtualLearner:
    """Loading a version takes `pause_ns` in each agent, or with `local` in each observer."""

    def __init__(self, point, clock, engines, pause_ns):
        self._point, self._clock, self._engines, self._pause_ns = point, clock, engines, pause_ns
        self.queue, self.version, self.should_stop = TrainingQueue(point), 0, False
        self._links = [MemoryLink(self, index, clock) for index in range(point.observers)]
        self._steps, self._sleeper = tables.Log(tables.STEPS), None
        self.updates = {name: tables.Log(tables.UPDATES) for name in point.model_runners}
        self._grant()

    @property
    def is_finished(self):
        return len(self._steps) >= self._point.steps_to_settle + limits.FEWEST_STEPS

    def allowance(self, index, client):
        point = self._point

        def on_version():
            if not point.served:
                client.update_before_next_batch(partial(self._load, point.observer_names[index]))

        return Allowance(self._links[index], rollout_of(point), point.takes_turns, on_version)

    def add(self, observer, played):
        self.queue.add(observer, played)
        self._grant()
        self._wake(self._sleeper)

    def run(self):
        clock, loading = self._clock, []
        while not self.should_stop:
            if not (states := self.queue.next_batch()):
                self._sleep()
                continue
            self.queue.take(states)
            start_ns = clock()
            clock.sleep_ns(round(states * self._point.train_ms * 1e6))
            trained_ns = clock()
            while not (self.should_stop or all(each.done() for each in loading)):
                self._sleep()
            self.version += 1
            loading = [
                engine.update(partial(self._load, name))
                for name, engine in zip(self._point.agent_names, self._engines)
            ]
            for each in loading:
                each.add_done_callback(partial(self._release_if_served, loading, states))
            self._release_if_served(loading, states)
            self._steps.add(start_ns, trained_ns, clock(), states)

    def tables(self):
        return {"steps": self._steps.table(), "rollouts": self.queue.rollouts.table()}

    def _load(self, name):
        start_ns, version = self._clock(), self.version
        self._clock.sleep_ns(self._pause_ns)
        self.updates[name].add(start_ns, self._clock(), version)
        return version

    def _release_if_served(self, loading, states, done=None):
        if all(each.done() for each in loading):
            self.queue.release(states)
            self._grant()
            self._wake(self._sleeper)

    def _grant(self):
        for observer in self.queue.grant():
            self._wake(self._links[observer].sleeper)

    def _sleep(self):
        self._sleeper = getcurrent()
        self._clock.sleep_ns(_A_LONG_TIME_NS)
        self._sleeper = None

    def _wake(self, task):
        if task and task is not getcurrent():
            self._clock.wake(task, self._clock())
