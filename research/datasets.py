"""A replay's rows with their labels, streamed in bounded memory, for all symbols or a share of them."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptape.connectors.files.zones import Zones
from warptape.connectors.replacing import replacing
from warptape.connectors.sinks.formats import ROW_GROUP_BYTES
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
from warptape.research.in_order import in_order
from warptape.research.labels.formulas import Labels, name_is_taken
from warptape.research.labels.labeller import LABEL_END_TS, Intake, Labeller
from warptape.research.labels.stragglers import Patience
from warptape.research.recorded_data import RecordedData
from warptape.stream.clock import is_believed
from warptape.stream.device import Device
from warptape.stream.encoding.arrow import arrow_schema, to_arrow
from warptape.stream.engine import Engine
from warptape.stream.period import ALL_TIME, is_of_days, kept
from warptape.stream.rows import Rows

log = logging.getLogger(__name__)

GROUP_BYTES = 16 << 20
_BLOCK_BYTES_MAX = 256 << 20
"""Within a block of events, the engine can plan one batch while it runs the last."""
_BATCHES_AHEAD_MAX, _CONVERTERS_MAX = 8, 4
_DELAY_MAX_NS = 3600 * SECOND_NS
"""An arrival later than this after its event is the time of a download, not of a feed."""


class _Computed(NamedTuple):
    outputs: Sequence[Rows]
    settled_ts: int | None
    """The engine can say only at the end of a block of events."""


class _Converted(NamedTuple):
    table: pa.RecordBatch
    intake: Intake | None
    settled_ts: int | None
    nbytes: int


@dataclass(frozen=True)
class Dataset:
    """The caller's thread drives the engine. Others convert its rows to Arrow, label them and write them."""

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
        with closing(self._groups()) as groups:
            yield pa.RecordBatch.from_pylist([], next(groups).schema)
            for group in groups:
                yield from group.to_batches()

    def write(self, path: Path) -> int:
        """To Parquet. Returns the number of rows."""
        count = 0
        with replacing(path) as unfinished, unfinished.open("wb") as file, closing(self._groups()) as groups:
            parquet = ParquetGroups(file.write, next(groups).schema, self.data.threads, ["symbol", "venue"])
            for group in groups:
                for rows in _row_groups(group):
                    parquet.add(partial(pa.concat_batches, rows.to_batches()))
                count += len(group)
            parquet.finish()
        return count

    def _groups(self) -> Generator[pa.Table, None, None]:
        """The first is empty."""
        data = self.data
        scope = data.scope(data.output.features)
        features = dict(scope.all_columns())
        labels = Labels(scope, self.labels)
        read = features | labels.columns
        zones = Zones()
        reads_others = any(isinstance(x.detail, LatestOfSymbol) for x in walk(read.values()))
        labeller = Labeller(labels, data, zones, reads_others) if self.labels else None
        with ExitStack() as stack:
            engine = data.engine(self._outputs(labeller, scope), self.device or "cpu")
            stack.callback(lambda: engine.close())  # whichever it is by then
            zones.depend_on(engine.program, read)
            yield pa.Table.from_batches([], schema := self._schema(engine, labels))
            references = self._references(list(read.values()))
            source = stack.enter_context(closing(data.source(engine, zones=zones)))
            engine = engine if self.device else data.on_quicker_device(engine, source)
            # Rows are released between blocks, so their size must depend on neither threads nor batches.
            event_bytes = sum(schema.row_bytes for schema in engine.schemas)
            block_events = max(_BLOCK_BYTES_MAX // event_bytes, 1)
            batches = min(max(block_events // engine.batch_max, 1), _BATCHES_AHEAD_MAX)
            blocks = stack.enter_context(closing(data.events(source, block_events)))
            own = (self._own_events(events, engine, references) for events in blocks)
            ahead = min(batches, _CONVERTERS_MAX, data.threads - 1)
            convert, computed = partial(self._converted, labeller), _computed(engine, own, lasting=1 + ahead)
            parts = stack.enter_context(closing(in_order(convert, computed, "arrow", ahead, threads=ahead)))
            groups = (
                _labelled(parts, labeller, engine, batches if ahead else 0) if labeller else _gathered(parts)
            )
            for group in stack.enter_context(closing(groups)):
                yield group.select(schema.names)
        engine.warn_of_empty_columns()
        warn_of_unmoved(labels.columns, engine.triggers_seen)
        if rejected := engine.rejects.counts():
            log.warning("rejected: %s", rejected)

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

    def _converted(self, labeller: Labeller | None, computed: _Computed) -> _Converted:
        period = self.data.period
        rows, *for_labels = computed.outputs
        is_own = period.holds(rows)
        if self.shards > 1:
            is_own &= rows.header["instrument"] % self.shards == self.shard
        table = to_arrow(rows := kept(rows, is_own))
        nbytes = sum(each.header.nbytes + each.values.nbytes for each in (rows, *for_labels))
        if not labeller:
            return _Converted(table, None, computed.settled_ts, nbytes)
        beside, *watched = for_labels
        if period != ALL_TIME:
            # By its time alone, a daily bar from further east might pass for one before the end.
            watched = [kept(x, ~is_of_days(x.header) | period.has_not_ended(x.header)) for x in watched]
        table = table.append_column("known_ts", pa.array(_known_ts(rows.header)))
        return _Converted(
            table, labeller.read(table, kept(beside, is_own), watched), computed.settled_ts, nbytes
        )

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


def _computed(engine: Engine, blocks: Iterator[Records], lasting: int) -> Iterator[_Computed]:
    """The rows of so many batches last, in memory that the engine writes to in turn."""
    memories = cycle(engine.allocate(engine.result_bytes_max) for _ in range(lasting))
    for events in blocks:
        left = len(events)
        for batch in engine.process(events, lambda _: next(memories)):
            left -= batch.records
            yield _Computed(batch.rows, None if left else engine.settled_ts)


def _gathered(parts: Iterator[_Converted]) -> Generator[pa.Table, None, None]:
    tables, nbytes = [], 0
    for part in parts:
        if len(part.table):
            tables.append(part.table)
            nbytes += part.nbytes
        if nbytes > GROUP_BYTES:
            yield pa.Table.from_batches(tables)
            tables, nbytes = [], 0
    if tables:
        yield pa.Table.from_batches(tables)


def _labelled(
    parts: Iterator[_Converted], labeller: Labeller, engine: Engine, ahead: int
) -> Generator[pa.Table, None, None]:
    new_bytes = held_bytes = 0
    patience = Patience(engine.features.grace_ns, engine.rejects)

    def label(part: _Converted) -> pa.Table | None:
        nonlocal new_bytes, held_bytes
        assert part.intake
        labeller.add(part.intake)
        for stragglers in filter(len, part.intake.stragglers):
            patience.note(stragglers)
        new_bytes += part.nbytes
        # A release may go through all that waits, so the more there is, the rarer they are.
        if part.settled_ts is None or new_bytes <= max(GROUP_BYTES, held_bytes // 2):
            return None
        group = labeller.release(patience.complete_ts(part.settled_ts), is_end=False)
        new_bytes, held_bytes = 0, labeller.waiting_bytes
        return group

    # The labeller is closed first, which cuts short any release that is under way.
    with closing(in_order(label, parts, "labels", ahead)) as groups, closing(labeller):
        yield from filter(None, groups)
        if last := labeller.release(engine.greatest_ts, is_end=True):
            yield last


def _row_groups(rows: pa.Table) -> Iterator[pa.Table]:
    """A long horizon releases very many rows at once, and the encoders would each hold copies."""
    count = min(-(-8 * rows.num_columns * len(rows) // ROW_GROUP_BYTES), len(rows))
    return (rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count))


@kernel
def _known_ts(header: Records) -> Ints:
    found = np.empty(len(header), np.int64)
    for at, row in enumerate(header):
        # The end of the input closes bars early.
        known_ts = row.known_ts if row.bar_start == NO_TIME else max(row.known_ts, row.ts)
        is_of_feed = row.received_ts != NO_TIME and row.received_ts - known_ts <= _DELAY_MAX_NS
        found[at] = max(known_ts, row.received_ts) if is_of_feed else known_ts
    return found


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
