"""What a simulator asks of the source of its frames."""

from typing import NamedTuple, Protocol

from warptape.tools.simulator.subscriptions import Topic


class Block(NamedTuple):
    frames: list[bytes]
    due_s: list[float]
    """When each frame is meant to be sent, in order, as `time.time()` gives it; 0 for at once."""
    topics: frozenset[Topic] | None = None
    """If the frames are known to hold only these, a client that wants just these needs no filter."""


class Feed(Protocol):
    waits: bool
    """Whether it waits for clients that are slow or away, as a recording does and a market does not."""

    async def read(self, topics: frozenset[Topic]) -> Block | None:
        """The next frames, which need hold only these topics; None at the end. The first call starts it."""
        ...
