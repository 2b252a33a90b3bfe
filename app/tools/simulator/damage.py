"""Faults in the data. Each adds to a frame and takes nothing away, so every good event still arrives."""

import random
from collections.abc import Callable
from typing import Any

import orjson

OVERSIZED_BYTES = 2 << 20

_YEAR_MS = 365 * 86_400_000
_TRADES = ("T", "XT")
_BARS = ("A", "AM", "XA", "XAS")

Event = dict[str, Any]
Damage = Callable[[bytes, random.Random], list[bytes] | None]
"""Gives the frames to send in place of one, or None if that one does not suit."""


def _beside(channels: tuple[str, ...], extra: Callable[[Event, random.Random], Event]) -> Damage:
    """Follow the frame's first event of these channels with another that is made from it."""

    def damage(frame: bytes, chance: random.Random) -> list[bytes] | None:
        try:
            events = orjson.loads(frame)
            place = next(place for place, event in enumerate(events) if event["ev"] in channels)
            events.insert(place + 1, events[place] | extra(events[place], chance))
            return [orjson.dumps(events)]
        except (StopIteration, ValueError, TypeError, KeyError):  # a recording may be damaged already
            return None

    return damage


def _broken(event: Event, chance: random.Random) -> Event:
    price, symbol = "p" if "p" in event else "ap", "sym" if "sym" in event else "pair"
    return chance.choice([{price: "oops"}, {price: [1]}, {"t": -1}, {"t": None}, {symbol: 7}, {"ev": "ZZ"}])


def _wild_time(event: Event, chance: random.Random) -> Event:
    return {"i": f"wild{chance.getrandbits(32)}", "t": event["t"] + _YEAR_MS}


def _late_trade(event: Event, chance: random.Random) -> Event:
    return {"i": f"late{chance.getrandbits(32)}", "t": event["t"] - 90_000, "pt": event["t"] - 90_000}


def _late_print(event: Event, chance: random.Random) -> Event:
    return {"i": f"late{chance.getrandbits(32)}", "x": 4, "trfi": 202, "pt": event["t"] - 600_000}


def _revised_bar(event: Event, _: random.Random) -> Event:
    volume = event["v"] + 150
    return {"v": volume} | ({"dv": str(round(float(event["dv"]) + 150, 6))} if "dv" in event else {})


def _price_bands(frame: bytes, chance: random.Random) -> list[bytes] | None:
    """LULD names its symbol in `T`, and has nanoseconds although milliseconds are documented."""
    try:
        event = orjson.loads(frame)[0]
        bands = {"ev": "LULD", "T": event["sym"], "h": 110.0, "l": 90.0, "i": [16], "z": 3, "q": 1}
        return [frame, orjson.dumps([bands | {"t": int(event["t"]) * 1_000_000}])]
    except (ValueError, TypeError, LookupError):
        return None


DAMAGES: dict[str, Damage] = {
    "damaged_event": _beside((*_TRADES, "Q", "XQ"), _broken),
    "damaged_frame": lambda frame, chance: [frame, frame[: chance.randint(1, 9)]],
    "oversized": lambda frame, _: [frame[:1] + b" " * OVERSIZED_BYTES + frame[1:]],
    "wild_time": _beside(_TRADES, _wild_time),
    "duplicate": _beside(_TRADES, lambda *_: {}),
    "late_trade": _beside(_TRADES, _late_trade),
    "late_print": _beside(("T",), _late_print),
    "revised_bar": _beside(_BARS, _revised_bar),
    "luld": _price_bands,
}
