"""A replay's rows with their labels, streamed in bounded memory, for all symbols or a share of them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from warptape.connectors.replacing import replacing
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.exchanges import CrossSection, OtherSymbol
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.spec import Trigger
from warptape.kernels.records import BAR, CLOCK, LEVEL, QUOTE, SECOND_NS, TRADE, Records
from warptape.research.history import BAR_CLOSE, History, walk
from warptape.research.labels import Ints, Labeller, read_label
from warptape.stream.device import Device
from warptape.stream.encoding.arrow import arrow_schema, to_arrow
from warptape.stream.engine import Engine

log = logging.getLogger(__name__)

GROUP_BYTES = 16 << 20
_DELAY_MAX_NS = 3600 * SECOND_NS
"""An arrival later than this after its event is the time of a download, not of a feed."""


@dataclass(frozen=True)
class Dataset:
    history: History
    labels: Mapping[str, str]
    device: Device = "cpu"
    shard: int = 0
    shards: int = 1
    """Instruments are dealt out to this many, in order of their first event."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The first is empty, and gives the schema."""
        history, output = self.history, self.history.output
        scope = history.scope(output.features)
        labels = [read_label(scope, name, formula) for name, formula in self.labels.items()]
        labeller = Labeller(labels)
        watched: dict[Trigger, list[Expr]] = {}
        for series in labeller.series:
            watched.setdefault("bar" if series.moves == BAR_CLOSE else "event", []).append(series)
        others = [history.output_of(series, on, f"labels on {on}") for on, series in watched.items()]

        with closing(history.engine([output, *others], self.device)) as engine:
            columns = [x for name in (*scope.features, *scope.others) for x in scope.columns(name).values()]
            references = self._references([*columns, *labeller.series])
            yield pa.RecordBatch.from_pylist([], self._schema(engine))
            unsorted_bytes = 0
            for events in history.events(engine):
                settled_ts = engine.greatest_ts - history.features.grace_ns - 1
                for batch in engine.process(self._own_events(events, engine, references)):
                    rows, *series_rows = batch.rows
                    if (is_own := rows.header["instrument"] % self.shards == self.shard).any():
                        table, header = to_arrow(rows), rows.header[is_own]
                        labeller.add(
                            table if is_own.all() else table.filter(is_own),
                            header["instrument"],
                            self._known_ts(header),
                        )
                    for (on, group), part in zip(watched.items(), series_rows, strict=True):
                        for series, values in zip(group, part.values.T, strict=True):
                            times = part.header["ts" if on == "bar" else "known_ts"]
                            labeller.series[series].add(part.header["instrument"], times, values)
                    unsorted_bytes += sum(part.header.nbytes + part.values.nbytes for part in batch.rows)
                    # Each release sorts all that waits, so the more there is, the rarer they are.
                    if unsorted_bytes > max(GROUP_BYTES, labeller.waiting_bytes // 4):
                        unsorted_bytes = 0
                        yield from labeller.release(settled_ts, is_end=False)
            yield from labeller.release(engine.greatest_ts, is_end=True)
        engine.warn_of_unscored()
        if rejected := engine.rejects.counts():
            log.warning("rejected: %s", rejected)

    def write(self, path: Path) -> int:
        """To Parquet. Returns the number of rows."""
        batches, count = self.batches(), 0
        with (
            replacing(path) as unfinished,
            pq.ParquetWriter(unfinished, next(batches).schema, use_dictionary=["symbol", "venue"]) as file,
        ):
            for batch in batches:
                file.write_batch(batch)
                count += len(batch)
        return count

    def _schema(self, engine: Engine) -> pa.Schema:
        schema = arrow_schema(engine.schemas[0])
        if self.labels:
            for name, kind in [("known_ts", pa.int64()), *((name, pa.float64()) for name in self.labels)]:
                if name in schema.names:
                    raise WarptapeError(f"label {name}: rows already have a column of this name")
                schema = schema.append(pa.field(name, kind))
        return schema

    def _known_ts(self, header: Records) -> Ints:
        known_ts, received_ts = header["known_ts"], header["received_ts"]
        if (
            length_ns := self.history.output.conflate_ns
        ):  # a row is its interval's last only once that is over
            known_ts = np.maximum(
                known_ts, (header["ts"] // length_ns + 1) * length_ns + self.history.features.grace_ns
            )
        known_ts = np.maximum(known_ts, header["ts"] * (header["bar_start"] > 0))  # the end closes bars early
        return np.maximum(known_ts, np.where(received_ts - known_ts <= _DELAY_MAX_NS, received_ts, 0))

    def _references(self, expressions: list[Expr]) -> set[str]:
        """The symbols that every shard needs."""
        details = [x.detail for x in walk(expressions)]
        if self.shards > 1 and any(isinstance(detail, CrossSection) for detail in details):
            raise WarptapeError("--shards: ranks and other cross-sections need all symbols in one task")
        return {detail.name.partition("@")[0] for detail in details if isinstance(detail, OtherSymbol)}

    def _own_events(self, events: Records, engine: Engine, references: set[str]) -> Records:
        """Other shards' events become clock records, so that time passes just as it does in one process."""
        if self.shards > 1:
            names = enumerate(engine.instruments.names)
            is_needed: NDArray[np.bool_] = np.array(
                [slot % self.shards == self.shard or name in references for slot, (name, _) in names] + [True]
            )
            events["kind"][
                np.isin(events["kind"], (TRADE, QUOTE, BAR, LEVEL)) & ~is_needed[events["instrument"]]
            ] = CLOCK
        return events
