"""One run of the engine for a strategy, with all of its rows kept in memory."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import psutil

from warptape.connectors.files.zones import Zones
from warptape.connectors.symbols import canonical_symbol
from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.needs import warn_of_unmoved
from warptape.kernels.features.spec import OutputSpec
from warptape.kernels.records import Records
from warptape.research.recorded_data import RecordedData
from warptape.stream.period import Period, kept
from warptape.stream.rejects import Rejects

log = logging.getLogger(__name__)

_HEADER_FIELDS = ["instrument", "bar_start", "ts", "seen_ts", "known_ts"]
_HEAD = np.dtype([(name, "i8") for name in (*_HEADER_FIELDS, "paired_ts")])


@dataclass(frozen=True)
class RecordedRows:
    """Of one output, up to the period's end."""

    kind: str
    """What messages call them."""
    heads: Records
    values: Floats
    by_name: dict[str, Ints]
    period: Period

    def of(self, symbol: str) -> Ints:
        if (rows := self.by_name.get(canonical_symbol(symbol))) is None:
            raise self.absence_of(symbol)
        return rows

    def absence_of(self, name: str) -> WarptapeError:
        return WarptapeError(
            f"strategy: there are no {self.kind} of {name}, only of {', '.join(self.by_name):.200}"
        )


def record_rows(
    data: RecordedData, features: Mapping[str, Expr], outputs: Sequence[OutputSpec]
) -> list[RecordedRows]:
    """`features` are those that the outputs come from, by the names that messages should give."""
    with closing(data.engine(outputs)) as engine:
        # Memory is taken only as it is written. The rows are copied again as they are grouped.
        widths = [len(schema.columns) for schema in engine.schemas]
        room = psutil.virtual_memory().available // 4 // sum(8 * width + _HEAD.itemsize for width in widths)
        heads = [np.empty(room, _HEAD) for _ in widths]
        values = [np.empty((room, width)) for width in widths]
        counts = [0] * len(widths)
        periods = [data.period.for_rows(schema) for schema in engine.schemas]
        zones, of_files = Zones().depend_on(engine.program, features), Rejects()
        for events in data.events(data.source(engine, of_files, zones=zones), engine.records_at_once):
            for batch in engine.process(events):
                for index, given in enumerate(batch.rows):
                    rows = kept(given, periods[index].has_not_ended(given.header))
                    new = slice(counts[index], counts[index] + len(rows))
                    if new.stop > room:
                        raise WarptapeError(
                            f"{room:,} rows of {widths[index]:,} values fill the memory: "
                            "use a shorter period, or longer bars"
                        )
                    heads[index][_HEADER_FIELDS][new] = rows.header[_HEADER_FIELDS]
                    values[index][new], counts[index] = rows.values, new.stop
    rejected = of_files.counts() | engine.rejects.counts()
    if repeats := engine.rejects.counts().get("revised_bar"):  # within a table, the last version has stood
        raise WarptapeError(f"{repeats:,} bars are repeated or out of order: do two of the files overlap?")
    if rejected:
        log.warning("rejected: %s", rejected)
    if counts[0]:
        warn_of_unmoved(features, engine.triggers_seen)
    venues = Counter(symbol for symbol, _ in engine.instruments.names)
    names = [
        f"{symbol}@{venue}" if venues[symbol] > 1 and venue else symbol
        for symbol, venue in engine.instruments.names
    ]
    return [
        RecordedRows(f"{output.on}s", own[:count], table[:count], _by_name(names, own[:count]), period)
        for output, own, table, count, period in zip(outputs, heads, values, counts, periods, strict=True)
    ]


def _by_name(names: Sequence[str], heads: Records) -> dict[str, Ints]:
    slots = heads["instrument"]
    groups = np.split(np.argsort(slots, kind="stable"), np.cumsum(np.bincount(slots, minlength=len(names))))
    return {name: rows for name, rows in zip(names, groups, strict=False) if len(rows)}
