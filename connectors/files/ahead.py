"""Reads a stream's next part on another thread, while its last is used."""

from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, TypeVar

from warptape.connectors.files.reading import Reading

Part = TypeVar("Part")


class _SameThread(Executor):
    def submit(self, work: Callable[..., Any], /, *arguments: Any, **_: Any) -> Future[Any]:
        outcome: Future[Any] = Future()
        try:
            outcome.set_result(work(*arguments))
        except Exception as error:
            outcome.set_exception(error)
        return outcome


def reading_thread(threads: int) -> Executor:
    """With one thread in all it is the caller's, which does the same work in the same order."""
    return ThreadPoolExecutor(1, "read") if threads > 1 else _SameThread()


def ahead(
    parts: Generator[Part, None, None], thread: Executor, reading: Reading
) -> Generator[Part, None, None]:
    """Streams that share a thread are read in an order that depends on their users alone."""
    with closing(parts):
        coming = thread.submit(next, parts, None)
        try:
            while (part := coming.result()) is not None:
                coming = thread.submit(next, parts, None)
                yield part
        except KeyboardInterrupt:
            reading.closed.set()  # or it would wait for the whole of a sort
            raise
        finally:
            wait([coming])


def on_own_thread(parts: Generator[Part, None, None], reading: Reading) -> Generator[Part, None, None]:
    """For work that shares nothing with that on other files."""
    with reading_thread(reading.threads) as thread:
        yield from ahead(parts, thread, reading) if reading.threads > 1 else parts
