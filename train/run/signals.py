"""Turns the signals that ask a job to end into a flag that the loop reads between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """SIGTERM, SIGUSR1, SIGHUP and Ctrl-C set the event. A second Ctrl-C interrupts as usual."""
    requested = threading.Event()

    def request_stop(number: int, _: object) -> None:
        requested.set()
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run outlives its terminal.
        numbers.append(signal.SIGHUP)
    earlier = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
