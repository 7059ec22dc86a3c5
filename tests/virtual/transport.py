"""A transport in memory, over which every request and reply takes a fixed time."""

from collections import deque

from greenlet import getcurrent

from bench.wire.slots import SlotTable

_LONGEST_POLL_NS = 10**9


class Inbox:
    """Messages on their way to one task. Each is a number, with the time at which it arrives."""

    def __init__(self, clock, transit_ns):
        self._clock, self._transit_ns = clock, transit_ns
        self._messages, self._sleeper = deque(), None

    def put(self, number):
        self._messages.append((self._clock() + self._transit_ns, number))
        if self._sleeper:
            self._clock.wake(self._sleeper, self._messages[0][0])

    def wake(self):
        if self._sleeper:
            self._clock.wake(self._sleeper, self._clock())

    def take(self, timeout_ns):
        """Those that have arrived, after a wait for the first."""
        messages, clock = self._messages, self._clock
        if messages:
            timeout_ns = min(timeout_ns, messages[0][0] - clock())
        self._sleeper = getcurrent()
        clock.sleep_ns(max(timeout_ns, 0))
        self._sleeper = None
        arrived = []
        while messages and messages[0][0] <= clock():
            arrived.append(messages.popleft())
        return arrived


class MemoryServer:
    def __init__(self, slots, clock, transit_ns, reply_ns):
        self.table, self.waited_ns = SlotTable(slots), 0
        self.requests = Inbox(clock, transit_ns)
        self.replies = [Inbox(clock, transit_ns) for _ in range(slots.observers)]
        self._clock, self._reply_ns = clock, reply_ns

    def wait(self, timeout_ns, enough=1):
        before_ns = self._clock()
        self._arrived = self.requests.take(timeout_ns)
        self.waited_ns += self._clock() - before_ns

    def take(self):
        arrived = self._arrived
        for at_ns, slot in arrived:
            self.table.read_ns[slot] = at_ns
        return [slot for _, slot in arrived]

    def wake(self):
        self.requests.wake()

    def close(self):
        pass

    def reply(self, slots, replies):
        stamps = []
        for slot in slots:
            if self._reply_ns:
                self._clock.sleep_ns(self._reply_ns)
            observer, game = divmod(slot, self.table.slots.games)
            stamps.append(self._clock())
            self.replies[observer].put(game)
        return stamps


class MemoryClient:
    """Only a request's size travels, since a simulated device reads no state."""

    def __init__(self, server, observer):
        self._server, self._slots = server, server.table.slots
        self._first_slot, self._replies = observer * self._slots.games, server.replies[observer]

    def send(self, game, states):
        slot = self._first_slot + game
        self._server.table.sizes[slot] = len(states) // self._slots.state_bytes
        self._server.requests.put(slot)

    def flush(self):
        pass

    def poll(self, timeout_ns):
        timeout_ns = _LONGEST_POLL_NS if timeout_ns is None else timeout_ns
        return [game for _, game in self._replies.take(timeout_ns)]

    def reply(self, game):
        return b""
