"""A stage of a stream that runs on threads of its own."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], name: str, ahead: int, threads: int = 1
) -> Generator[Result, None, None]:
    """As `map`. When the next item is asked for, only the last `ahead` may not have had their results taken.

    With none ahead, the caller's thread does the work. Closing it waits only for work that has begun.
    """
    if not ahead:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, name)
    coming: deque[Future[Result]] = deque()
    try:
        for item in items:
            coming.append(pool.submit(work, item))
            while coming and (len(coming) > ahead or coming[0].done()):
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
