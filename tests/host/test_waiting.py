import queue

import pytest

from bench.host.waiting import get_within


@pytest.mark.timeout(30)
def test_a_timeout_that_passes_at_once_still_ends_the_wait():
    """`SimpleQueue.get` alone hangs within a few thousand rounds."""
    items = queue.SimpleQueue()
    for number in range(20_000):
        items.put(number)
        assert get_within(items, 1) == number
        with pytest.raises(queue.Empty):
            get_within(items, 1)
