import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that SIGTERM and SIGUSR1 set, in place of ending the process."""
    requested = threading.Event()
    earlier = {
        number: signal.signal(number, lambda *_: requested.set())
        for number in (signal.SIGTERM, signal.SIGUSR1)
    }
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
