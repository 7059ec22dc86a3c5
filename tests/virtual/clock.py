"""A clock that jumps to the next event. Code takes no time on it, and only sleeping does."""

import heapq
import itertools

from greenlet import getcurrent, greenlet


class VirtualClock:
    """Runs blocking functions as tasks, in turns. Tasks that are due together keep their order."""

    def __init__(self):
        self._now_ns = 10**9  # a stamp of 0 means that it was not recorded
        self._events, self._order = [], itertools.count()
        self._alarms = {}  # for each sleeping task, the event that will wake it

    def __call__(self):
        return self._now_ns

    def start(self, function, *args):
        task = greenlet(lambda: function(*args))
        self._set_alarm(task, self._now_ns)
        return task

    def sleep_ns(self, duration_ns):
        task = getcurrent()
        self._set_alarm(task, self._now_ns + duration_ns)
        task.parent.switch()

    def sleep(self, seconds):
        self.sleep_ns(round(seconds * 1e9))

    def wake(self, task, at_ns):
        """End that task's sleep then, unless it ends sooner."""
        at_ns = max(at_ns, self._now_ns)
        if at_ns < self._alarms[task][0]:
            self._set_alarm(task, at_ns)

    def run_until(self, is_done):
        """Raises what a task raises."""
        while not is_done():
            event = heapq.heappop(self._events)
            at_ns, _, task = event
            if self._alarms.get(task) is event:
                del self._alarms[task]
                self._now_ns = at_ns
                task.switch()

    def _set_alarm(self, task, at_ns):
        self._alarms[task] = event = at_ns, next(self._order), task
        heapq.heappush(self._events, event)
