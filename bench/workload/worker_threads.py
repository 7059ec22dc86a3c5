"""How a worker's threads end: quietly on `Stop`, and with the whole run on any other exception."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from bench.errors import Stop

_PATIENCE_S = 2  # for the main thread to notice by itself that its threads have ended
_WAKE = signal.SIGURG  # ignored by default, and unlikely to be in use
_thread_stopped = threading.Event()


def watch_threads(fail: Callable[[BaseException], object]) -> None:
    def on_exception(args: threading.ExceptHookArgs) -> None:
        if isinstance(args.exc_value, Stop):
            _thread_stopped.set()
        elif args.exc_value and not isinstance(args.exc_value, SystemExit):
            fail(args.exc_value)

    threading.excepthook = on_exception


@contextlib.contextmanager
def until_stopped(may_interrupt: Callable[[], bool]) -> Iterator[None]:
    """Suppresses `Stop`, and raises it in a main thread that waits for one that it has ended.

    Such a wait, as on a queue that the other thread was to fill, would look like a hang.
    """
    is_running = True

    def raise_stop(signum: int, frame: object) -> None:
        if is_running:
            raise Stop

    def interrupt() -> None:
        _thread_stopped.wait()
        while is_running:
            time.sleep(_PATIENCE_S)
            if is_running and may_interrupt():
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)
                return

    signal.signal(_WAKE, raise_stop)
    threading.Thread(target=interrupt, name="stopper", daemon=True).start()
    with contextlib.suppress(Stop):
        try:
            yield
        finally:
            is_running = False
