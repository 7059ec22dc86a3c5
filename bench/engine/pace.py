"""`--max_wait_ms auto`: wait only for clients that are due back soon. No clock and no I/O.

A wait can save at most the cost of one more batch. So it lasts no longer than a batch has lately
taken, and it counts from when the device became free. Counted from the oldest request, as a fixed
wait is, workers could stay split into two halves that take turns for ever.
"""

import heapq
import itertools
from collections.abc import Iterable, Sequence


class Sender:
    """Whatever waits for one reply before it asks again, even if it then asks another model."""

    __slots__ = ("__weakref__", "away_ns", "due_ns", "last_away_ns", "replied_ns")

    def __init__(self) -> None:
        self.replied_ns = self.due_ns = 0  # both 0 while it has a request at the agent
        # From a reply to its next request: the last time, and the shorter of the last two, since a
        # single pause says nothing of its pace.
        self.last_away_ns = self.away_ns = 0


class Pace:
    def __init__(self) -> None:
        self._due_soon: set[Sender] = set()
        self._due_later: list[tuple[int, int, Sender]] = []  # a heap
        self._order = itertools.count()
        self._plan: tuple[int, int] | None = None

    def arrived(
        self, slots: Iterable[int], senders: dict[int, Sender], read_ns: Sequence[int]
    ) -> None:
        for slot in slots:
            sender = senders[slot]
            if sender.replied_ns:
                away_ns, before_ns = read_ns[slot] - sender.replied_ns, sender.last_away_ns
                sender.away_ns = away_ns if away_ns < before_ns else before_ns
                sender.last_away_ns, sender.replied_ns, sender.due_ns = away_ns, 0, 0

    def answered(
        self, slots: Iterable[int], senders: dict[int, Sender], now_ns: int, batch_ns: int
    ) -> None:
        self._plan, due_soon = None, self._due_soon
        self._advance_to(now_ns)  # a device that is never free makes no plan
        for slot in slots:
            sender = senders[slot]
            sender.replied_ns, sender.due_ns = now_ns, now_ns + sender.away_ns
            if sender.away_ns <= batch_ns:
                due_soon.add(sender)
            else:
                heapq.heappush(self._due_later, (sender.due_ns, next(self._order), sender))

    def forget(self, sender: Sender) -> None:
        sender.due_ns = 0
        self._due_soon.discard(sender)

    def plan(self, now_ns: int, waiting: int, batch_ns: int) -> tuple[int, int]:
        """With a free device: how many requests should wait before a batch starts, and until when.

        The answer holds until that batch has run, or until that time has come with no request.
        """
        plan = self._plan
        if plan is None or (not waiting and now_ns >= plan[1]):
            more, wait_ns = self._best_wait(now_ns, waiting, batch_ns)
            # Senders are often a little late.
            plan = waiting + more, now_ns + min(wait_ns * 3 // 2 + batch_ns // 4, batch_ns)
            # With none waiting yet, a wait that starts now could end just as the first arrive.
            is_early = not waiting and (not more or wait_ns > batch_ns // 2)
            self._plan, plan = (None, (0, now_ns)) if is_early else (plan, plan)
        return plan

    def _best_wait(self, now_ns: int, waiting: int, batch_ns: int) -> tuple[int, int]:
        """How many more to wait for, and when they are due, for the most requests a second."""
        first_ns, last_ns = max(now_ns - batch_ns, 0), now_ns + batch_ns
        self._advance_to(last_ns)
        # One that is overdue has turned to something else.
        self._due_soon = {sender for sender in self._due_soon if sender.due_ns > first_ns}
        best, best_rate = (0, 0), waiting / batch_ns
        for more, due_ns in enumerate(sorted([each.due_ns for each in self._due_soon]), 1):
            wait_ns = due_ns - now_ns if due_ns > now_ns else 0
            if due_ns <= last_ns and (rate := (waiting + more) / (wait_ns + batch_ns)) > best_rate:
                best, best_rate = (more, wait_ns), rate
        return best

    def _advance_to(self, at_ns: int) -> None:
        later = self._due_later
        while later and later[0][0] <= at_ns:
            due_ns, _, sender = heapq.heappop(later)
            if sender.due_ns == due_ns:
                self._due_soon.add(sender)
