"""What one client has subscribed to, and the part of any frames that it should get."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import orjson

from warptape.connectors.symbols import canonical_symbol

CHANNELS = frozenset("T Q A AM LULD NOI FMV LV XT XQ XA XAS XL2 C CA CAS V".split())  # noqa: SIM905
EVERY_SYMBOL = "*"

Topic = tuple[str, str]
"""A channel and a symbol."""


def read_topic(text: str) -> Topic | None:
    """'Q.BRK.B' as ('Q', 'BRK.B'); None if there is no such channel."""
    channel, _, symbol = text.partition(".")
    return (channel, canonical_symbol(symbol)) if channel in CHANNELS and symbol else None


def symbols_of(topics: Iterable[Topic], channel: str) -> set[str] | None:
    """The symbols wanted on a channel; None for all."""
    symbols = {symbol for held, symbol in topics if held == channel}
    return None if EVERY_SYMBOL in symbols else symbols


class Subscriptions:
    def __init__(self) -> None:
        self.topics: set[Topic] = set()
        self._whole_channels: frozenset[str] = frozenset()

    def change(self, topic: Topic, is_wanted: bool) -> bool:
        """Add or remove a topic, and say whether that changed anything."""
        if (topic in self.topics) == is_wanted:
            return False
        self.topics ^= {topic}
        if topic[1] == EVERY_SYMBOL:
            self._whole_channels ^= {topic[0]}
        return True

    def select(self, frames: list[bytes]) -> list[bytes]:
        """Only frames with an event from outside the wildcards are parsed; the rest pass untouched."""
        doubtful = _events_outside(self._whole_channels).search
        if not doubtful(b"".join(frames)):
            return frames
        return [kept for frame in frames if (kept := self._narrow(frame) if doubtful(frame) else frame)]

    def _narrow(self, frame: bytes) -> bytes:
        """What cannot be understood is passed on, so that a recording keeps its damage."""
        try:
            events = orjson.loads(frame)
            if not isinstance(events, list):
                return frame
            kept = [event for event in events if self._wants(event)]
            return frame if len(kept) == len(events) else orjson.dumps(kept) if kept else b""
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            return frame

    def _wants(self, event: Any) -> bool:
        channel = event.get("ev") if isinstance(event, dict) else None
        if not isinstance(channel, str) or channel not in CHANNELS:
            return channel != "status"  # those of a recording were meant for another connection
        if channel in self._whole_channels:
            return True
        symbol = event.get("sym") or event.get("pair") or event.get("T") or event.get("p")
        return (channel, canonical_symbol(str(symbol))) in self.topics


@cache
def _events_outside(channels: frozenset[str]) -> re.Pattern[bytes]:
    passing = "|".join(channels) or '"'
    return re.compile(f'"ev"\\s*:\\s*"(?!(?:{passing})")'.encode())
