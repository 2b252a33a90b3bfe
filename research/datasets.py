"""A replay's rows with their labels, streamed in bounded memory, for all symbols or a share of them."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from warptape.connectors.files.zones import Zones
from warptape.connectors.replacing import replacing
from warptape.connectors.sinks.parquet import ParquetGroups
from warptape.kernels import records
from warptape.kernels.array_types import Ints, Mask
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.compiler import row_condition
from warptape.kernels.features.expression import Expr, walk
from warptape.kernels.features.needs import warn_of_unmoved
from warptape.kernels.features.ports import CrossSection, LatestOfSymbol, OtherSymbol
from warptape.kernels.features.scope import FeatureScope
from warptape.kernels.features.spec import OutputSpec
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import KINDS, NO_TIME, SECOND_NS, Records
from warptape.research.labels.formulas import Labels, name_is_taken
from warptape.research.labels.labeller import LABEL_END_TS, Labeller
from warptape.research.recorded_data import RecordedData
from warptape.stream.clock import is_believed
from warptape.stream.device import Device
from warptape.stream.encoding.arrow import arrow_schema, to_arrow
from warptape.stream.engine import Engine
from warptape.stream.rows import Rows

log = logging.getLogger(__name__)

GROUP_BYTES = 16 << 20
_DELAY_MAX_NS = 3600 * SECOND_NS
"""An arrival later than this after its event is the time of a download, not of a feed."""


@dataclass(frozen=True)
class Dataset:
    data: RecordedData
    labels: Mapping[str, str]
    device: Device | None = "cpu"
    """None leaves it to a trial on the first events."""
    has_label_ends: bool = False
    shard: int = 0
    shards: int = 1
    """Instruments are dealt out to this many, in order of their first event."""

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The first is empty, and gives the schema."""
        data = self.data
        scope = data.scope(data.output.features)
        features = dict(scope.all_columns())
        labels = Labels(scope, self.labels)
        read = features | labels.columns
        zones = Zones()
        reads_others = any(isinstance(x.detail, LatestOfSymbol) for x in walk(read.values()))
        labeller = Labeller(labels, data.features, zones, data.period, reads_others) if self.labels else None
        with ExitStack() as stack:
            engine = data.engine(self._outputs(labeller, scope), self.device or "cpu")
            stack.callback(lambda: engine.close())  # whichever it is by then
            zones.depend_on(engine.program, read)
            yield pa.RecordBatch.from_pylist([], schema := self._schema(engine, labels))
            references = self._references(list(read.values()))
            source = stack.enter_context(closing(data.source(engine, zones=zones)))
            engine = engine if self.device else data.on_quicker_device(engine, source)
            blocks = stack.enter_context(closing(data.events(source)))
            own = (self._own_events(events, engine, references) for events in blocks)
            for rows in self._labelled(engine, own, labeller) if labeller else self._unlabelled(engine, own):
                yield rows.select(schema.names)
        engine.warn_of_empty_columns()
        warn_of_unmoved(labels.columns, engine.triggers_seen)
        if rejected := engine.rejects.counts():
            log.warning("rejected: %s", rejected)

    def write(self, path: Path) -> int:
        """To Parquet. Returns the number of rows."""
        batches = self.batches()
        count = 0
        with replacing(path) as unfinished, unfinished.open("wb") as file:
            groups = ParquetGroups(file.write, next(batches).schema, self.data.threads, ["symbol", "venue"])
            for batch in batches:
                groups.add(partial(pa.record_batch, batch))
                count += len(batch)
            groups.finish()
        return count

    def _outputs(self, labeller: Labeller | None, scope: FeatureScope) -> list[OutputSpec]:
        data = self.data
        own = data.output
        if not labeller:
            return [own]
        beside = data.output_of(labeller.of_rows, own.on, "labels")
        beside = replace(beside, conflate_ns=own.conflate_ns, condition=row_condition(scope, own))
        outputs = [own, beside]
        for (on, also_on), group in labeller.watched.items():
            columns = [x for series in group for x in series.columns]
            outputs.append(replace(data.output_of(columns, on, f"labels {len(outputs)}"), also_on=also_on))
        return outputs

    def _unlabelled(self, engine: Engine, blocks: Iterator[Records]) -> Iterator[pa.RecordBatch]:
        group: list[pa.RecordBatch] = []
        for events in blocks:
            for (rows,) in (batch.rows for batch in engine.process(events)):
                group.append(to_arrow(rows).filter(self._is_own(rows)))
            if sum(table.nbytes for table in group) > GROUP_BYTES:
                yield pa.concat_batches(group)
                group.clear()
        if sum(map(len, group)):
            yield pa.concat_batches(group)

    def _labelled(
        self, engine: Engine, blocks: Iterator[Records], labeller: Labeller
    ) -> Iterator[pa.RecordBatch]:
        unsorted_bytes = waiting_bytes = 0
        for events in blocks:
            for batch in engine.process(events):
                rows, beside, *watched = batch.rows
                if (is_own := self._is_own(rows)).any():
                    table = to_arrow(rows).append_column("known_ts", pa.array(self._known_ts(rows.header)))
                    labeller.add_rows(table if is_own.all() else table.filter(is_own), beside, is_own)
                labeller.add_values(watched)
                unsorted_bytes += sum(part.header.nbytes + part.values.nbytes for part in batch.rows)
            # Each release sorts all that waits, so the more there is, the rarer they are.
            if unsorted_bytes > max(GROUP_BYTES, waiting_bytes // 2):
                yield from labeller.release(engine.settled_ts, is_end=False)
                unsorted_bytes, waiting_bytes = 0, labeller.waiting_bytes
        yield from labeller.release(engine.greatest_ts, is_end=True)

    def _is_own(self, rows: Rows) -> Mask:
        return (rows.header["instrument"] % self.shards == self.shard) & self.data.period.holds(rows)

    def _schema(self, engine: Engine, labels: Labels) -> pa.Schema:
        schema = arrow_schema(engine.schemas[0])
        if not self.labels:
            return schema
        times = ["known_ts", LABEL_END_TS]
        names = Counter([*schema.names, *times, *labels.columns])
        if taken := [name for name, count in names.items() if count > 1]:
            raise name_is_taken(taken[0])
        added = [(name, pa.int64()) for name in times[: 1 + self.has_label_ends]]
        return pa.schema([*schema, *added, *((name, pa.float64()) for name in labels.columns)])

    def _known_ts(self, header: Records) -> Ints:
        known_ts, received_ts = header["known_ts"], header["received_ts"]
        # The end of the input closes bars early.
        known_ts = np.where(header["bar_start"] == NO_TIME, known_ts, np.maximum(known_ts, header["ts"]))
        is_believed = (received_ts != NO_TIME) & (received_ts - known_ts <= _DELAY_MAX_NS)
        return np.where(is_believed, np.maximum(known_ts, received_ts), known_ts)

    def _references(self, expressions: list[Expr]) -> set[str]:
        """The symbols that every shard needs."""
        details = [x.detail for x in walk(expressions)]
        if self.shards > 1 and any(isinstance(detail, CrossSection) for detail in details):
            raise WarptapeError("--shards: ranks and other cross-sections need all symbols in one task")
        return {x.name.partition("@")[0] for x in details if isinstance(x, OtherSymbol | LatestOfSymbol)}

    def _own_events(self, events: Records, engine: Engine, references: set[str]) -> Records:
        """Other shards' events become clock records, so that time passes just as it does in one process."""
        if self.shards > 1:
            names = enumerate(engine.instruments.names)
            is_needed: Mask = np.array(
                [slot % self.shards == self.shard or name in references for slot, (name, _) in names] + [True]
            )
            _relay_clock(events, KINDS["is_market"][events["kind"]] & ~is_needed[events["instrument"]])
        return events


@kernel
def _relay_clock(events: Records, is_others: Mask) -> None:
    for index in np.flatnonzero(is_others):
        event = events[index]
        event.flags = records.RELAYED | records.ENDS_GAP if is_believed(event) else records.WILD_TIME
        event[records.IS_BAR_END] = event.kind == records.BAR
        event.kind = records.CLOCK
        event.values[records.IDLE_FROM] = event.values[records.IDLE_UNTIL] = (
            event.ts
        )  # a file has no silences
