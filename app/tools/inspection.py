"""`warptape inspect`: how files will be read. It prints plain text, as all that it shows is the user's."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from warptape.build import file_options
from warptape.connectors.files.inspecting import Inspection, inspect_inputs
from warptape.connectors.files.reading import start_reading
from warptape.connectors.files.text import printable
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.settings import Settings
from warptape.stream.rejects import Rejects

_KINDS = {
    records.TRADE: ("trade", "price", "size"),
    records.QUOTE: ("quote", "bid", "bid_size", "ask", "ask_size"),
    records.BAR: ("bar", "open", "high", "low", "close", "volume"),
    records.LEVEL: ("level", "price", "size"),
    records.ORDER: ("order", "price", "size"),
    records.BANDS: ("band", "limit_up", "limit_down"),
    records.IMBALANCE: ("imbalance", "imbalance", "paired", "price", "time"),
}
_SIDES = {records.TRADE: {1: "buy", -1: "sell"}, records.LEVEL: {1: "bid", -1: "ask", 0: "(an empty book)"}}
_SIDES[records.ORDER] = {1: "bid", -1: "ask"}
_ACTIONS = ("", "add", "restore", "modify", "cancel", "delete", "execute", "fill")
_STANDINGS = {records.UNFIT: "unfit", records.HALTS: "halts", records.RESUMES: "resumes"}
_SYMBOLS_SHOWN = 10
_FACT_LETTERS_MAX = 500


def inspect(settings: Settings, paths: Sequence[Path], row_count: int) -> int:
    """Returns the exit status, which is 1 if a file is refused."""
    reading = start_reading(settings.limits.instruments, Rejects(), **file_options(settings))
    status = 0
    for found in inspect_inputs(paths, reading, row_count):
        is_refused = isinstance(found, WarptapeError)
        status |= is_refused
        lines = [f"refused: {found}"] if isinstance(found, WarptapeError) else _lines(found)
        print(*map(printable, lines), sep="\n", end="\n\n")
    return status


def _lines(found: Inspection) -> Iterator[str]:
    names = {
        slot: f"{symbol}@{venue}" if venue else symbol for slot, (symbol, venue) in found.instruments.items()
    }
    more = f", and {len(names) - _SYMBOLS_SHOWN:,} more" if len(names) > _SYMBOLS_SHOWN else ""
    facts = found.facts | {
        "symbols": ", ".join([*names.values()][:_SYMBOLS_SHOWN]) + more,
        "events": ", ".join(f"{count:,} {_KINDS[kind][0]}s" for kind, count in found.counts.items()),
        "span": " to ".join(map(_time, found.span)) if names else "",
        "rejected": ", ".join(f"{count:,} {reason}" for reason, count in found.rejected.items()),
    }
    yield found.name
    for subject, fact in facts.items():
        cut = "..." if len(fact) > _FACT_LETTERS_MAX else ""
        yield f"  {subject:<12}{fact[:_FACT_LETTERS_MAX] or 'none'}{cut}"
    for event in found.first_events:
        kind, *value_names = _KINDS[event["kind"]]
        values = zip(value_names, event["values"].tolist(), strict=False)
        words = [kind, _SIDES.get(event["kind"], {}).get(event["side"], "")]
        words += [f"from {_time(event[records.BAR_START_TS])}"] if kind == "bar" else []
        if kind == "order":
            words += ["(the book is cleared)"] * bool(event["flags"] & records.STARTS_SNAPSHOT)
            if action := _ACTIONS[int(event["values"][records.ACTION])]:
                words += [action, f"id={event[records.ORDER_ID]}"]
        if kind in ("quote", "band"):
            words += [word for flag, word in _STANDINGS.items() if event["flags"] & flag]
        words += [f"{name}={value:.15g}" for name, value in values if not math.isnan(value)]
        yield f"    {_time(event['ts'])}  {names[event['instrument']]}  {' '.join(filter(None, words))}"


def _time(ts: int) -> str:
    return f"{np.datetime64(int(ts), 'ns')}".rstrip("0").rstrip(".") + "Z"
