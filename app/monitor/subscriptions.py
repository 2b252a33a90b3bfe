"""Outputs for which the subscriptions can never make a row."""

from functools import lru_cache

from warptape.connectors.venue import Venue
from warptape.kernels.records import BANDS, BAR, IMBALANCE, LEVEL, QUOTE, TRADE
from warptape.kernels.triggers import Trigger
from warptape.settings.outputs import OutputSection

_KINDS_THAT_EMIT = {
    "event": {TRADE, QUOTE, BAR, LEVEL},
    "trade": {TRADE},
    "quote": {QUOTE},
    "book": {LEVEL},
    "bar": {TRADE, BAR},
    "status": {BANDS, IMBALANCE, QUOTE},
}


def rows_come_from(output: OutputSection) -> Trigger:
    """Only trades close bars of an amount or a condition, and any event begins empty ones."""
    if output.on == "bar" and (output.bar_rule or output.empty_bars):
        return "trade" if output.bar_rule else "event"
    return output.on


@lru_cache(maxsize=1)  # each snapshot asks, and there may be thousands of topics
def unfed_outputs(
    feeds: tuple[tuple[Venue, tuple[str, ...]], ...], outputs: tuple[tuple[str, Trigger], ...]
) -> tuple[str, ...]:
    """What is wrong and its remedy, for each such output.

    A feed is given as its venue and granted topics, and an output as its name and what its rows come from.
    """
    if not all(topics for _, topics in feeds):
        return ()
    granted = {(venue, topic.partition(".")[0]) for venue, topics in feeds for topic in topics}
    channels = sorted({channel for _, channel in granted})
    kinds = {kind for venue, channel in granted for kind in venue.kinds_on(channel)}
    usable = [repr(on) for on, emitting in _KINDS_THAT_EMIT.items() if emitting & kinds]
    remedy = "subscribe to another channel" + f", or set `on` to {' or '.join(usable)}" * bool(usable)
    return tuple(
        f"the output {name!r} can never have a row, as {', '.join(channels)} gives nothing for "
        f"on = {on!r}: {remedy}"
        for name, on in outputs
        if not _KINDS_THAT_EMIT[on] & kinds
    )
