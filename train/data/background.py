"""Runs an iterator ahead of its consumer."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def read_ahead(items: Iterator[Item], depth: int) -> Generator[Item, None, None]:
    """Yields `items`, none of which may be None, while a thread fetches the next `depth`.

    An error surfaces at the item that raised it. The thread is never blocked on the consumer, so an
    abandoned iterator cannot hang the process at exit.
    """
    thread = ThreadPoolExecutor(1, thread_name_prefix="fp8dist-data")

    def fetch() -> Item | None:
        return next(items, None)

    try:
        pending = deque(thread.submit(fetch) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(fetch))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
