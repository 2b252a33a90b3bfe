"""Rows wait here until their horizons have passed."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from warptape.connectors.files.zones import Zones
from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.records import Records
from warptape.kernels.triggers import Trigger
from warptape.research.labels.formulas import Labels, Look
from warptape.research.labels.horizons import Horizon, Stretch
from warptape.research.labels.hours import Hours
from warptape.research.labels.series import NewValues, WatchedSeries
from warptape.research.labels.stands import OPAQUE_STAND, STAND, Stands
from warptape.research.labels.stragglers import stragglers_among
from warptape.research.labels.timeline import by_instrument
from warptape.research.labels.values import call_values, label_values
from warptape.research.recorded_data import RecordedData
from warptape.stream.rows import Rows

LABEL_END_TS = "label_end_ts"
"""The last time that any of a row's labels reads."""
SHARE_ROWS_MIN, _SHARES_MAX = 24_000, 8
"""With fewer rows each, threads spend their time in handing each other the GIL."""
_TIDY_SHARES_MAX = 3


class _Waiting(NamedTuple):
    rows: pa.RecordBatch
    stands: Records
    columns: Floats
    """By rows: each series' count of steps, then the labels' operands."""
    earliest_ts: int
    nbytes: int


class Intake(NamedTuple):
    """What the labels need of one batch."""

    waiting: _Waiting | None
    values: list[tuple[WatchedSeries, NewValues]]
    stragglers: list[Records]


class _Share(NamedTuple):
    """Some of the rows that are being released, for one thread to label."""

    places: Ints
    stretches: dict[Look, Stretch]
    first_unfinished: int
    """The place of the first whose labels may still change."""


class Labeller:
    """The engine computes what it needs in outputs of its own: `of_rows` beside each row, and `watched`."""

    def __init__(self, labels: Labels, data: RecordedData, zones: Zones, reads_others: bool) -> None:
        self._labels, self._zones, self._end_ts = labels, zones, data.period.end_ts
        self._looks = list(dict.fromkeys(labels.looks.values()))
        self.series = {
            (x, symbols): WatchedSeries(x, data.output, symbols, labels.read_every_step(x))
            for x, symbols in dict.fromkeys((look.series, look.symbols) for look in self._looks)
        }
        self.watched: dict[tuple[Trigger, int], list[WatchedSeries]] = {}
        for series in self.series.values():
            on: Trigger = "bar" if series.is_of_bars else "event"
            self.watched.setdefault((on, series.also_on), []).append(series)
        self._stands, self._hours = Stands(data.features, reads_others), Hours(data.features.calendar)
        step_counts = (series.step_count for series in self.series.values())
        self.of_rows = [*self._stands.columns, *step_counts, *labels.operands]
        self._shortest_ns = max(look.delay.shortest_ns + look.horizon.shortest_ns for look in self._looks)
        self._waiting: list[_Waiting] = []
        self.waiting_bytes = 0
        self._threads = min(data.threads, _SHARES_MAX)
        self._pool = ThreadPoolExecutor(self._threads, "horizons")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def read(self, table: pa.RecordBatch, beside: Rows, watched: Sequence[Rows]) -> Intake:
        """`beside` has the columns `of_rows` for the table's rows. Any thread may call, in any order."""
        columns = beside.values[:, len(self._stands.columns) :].copy()
        values = [
            (series, series.read(rows, index * len(series.columns)))
            for group, rows in zip(self.watched.values(), watched, strict=True)
            for index, series in enumerate(group)
        ]
        waiting = _waiting(table, self._stands.of(beside), columns) if len(table) else None
        return Intake(waiting, values, [stragglers_among(rows.header) for rows in watched])

    def add(self, intake: Intake) -> None:
        if intake.waiting:
            self._waiting.append(intake.waiting)
            self.waiting_bytes += intake.waiting.nbytes
        for series, new in intake.values:
            series.add(new)

    def release(self, settled_ts: int, is_end: bool) -> pa.Table | None:
        """The rows whose labels are final, in order. Every series is complete up to `settled_ts`."""
        from_ts = min([settled_ts, *(part.earliest_ts for part in self._waiting)])
        shares = min(self._threads, _TIDY_SHARES_MAX)
        for series in self.series.values():
            self._each(partial(series.tidy, from_ts, shares=shares), range(shares))
        count = 0
        while count < len(self._waiting) and (
            is_end or self._waiting[count].stands["ts"][0] + self._shortest_ns <= settled_ts
        ):
            count += 1
        if not count:
            return None
        parts = self._waiting[:count]
        stands = np.concatenate([part.stands.view(OPAQUE_STAND) for part in parts]).view(STAND)
        added = self._final_columns(
            stands, np.concatenate([part.columns for part in parts]), settled_ts, is_end
        )
        if not added:
            return None
        rows = pa.Table.from_batches(self._take_rows(len(added[LABEL_END_TS])))
        arrays = [pa.array(values, mask=np.isnan(values)) for values in added.values()]
        return pa.table([*rows.columns, *arrays], [*rows.schema.names, *added])

    def _final_columns(
        self, stands: Records, columns: Floats, settled_ts: int, is_end: bool
    ) -> dict[str, Floats | Ints]:
        """For the rows before the first that must wait, if there are any."""
        step_counts, operands = np.hsplit(columns, [len(self.series)])
        calls, ends_ts = np.empty((len(self._labels.looks), len(stands))), np.empty(len(stands), np.int64)

        def look_ahead(places: Ints) -> _Share:
            own, counts = stands.take(places), dict(zip(self.series, step_counts[places].T, strict=True))
            stretches, is_final = {}, np.ones(len(places), bool)
            for look in self._looks:
                key = look.series, look.symbols
                horizon = Horizon(look, self.series[key], own, self._hours, self._zones)
                stretches[look] = horizon.stretch(counts[key], settled_ts, self._end_ts)
                is_final &= is_end or stretches[look].final_ts <= settled_ts
            return _Share(places, stretches, places[~is_final].min(initial=len(stands)))

        def measure(share: _Share) -> None:
            places, stretches, _ = share
            for own, values in zip(
                calls, call_values(self._labels, operands[places], stretches), strict=True
            ):
                own[places] = values
            ends_ts[places] = np.max([each.last_ts for each in stretches.values()], axis=0)

        # In order of instrument, a series is read from end to end rather than at random.
        share_count = min(max(len(stands) // SHARE_ROWS_MIN, 1), _SHARES_MAX)
        order, _ = by_instrument(stands["slot"].copy())
        shares = self._each(look_ahead, np.array_split(order, share_count))
        if not (done := min(share.first_unfinished for share in shares)):
            return {}
        self._each(measure, shares)
        values = label_values(self._labels, operands[:done], calls[:, :done])
        return {LABEL_END_TS: np.maximum(ends_ts[:done], stands["ts"][:done]), **values}

    def _each(self, work: Callable[[Any], Any], shares: Sequence[Any]) -> list[Any]:
        return list((self._pool.map if min(self._threads, len(shares)) > 1 else map)(work, shares))

    def _take_rows(self, count: int) -> list[pa.RecordBatch]:
        taken: list[pa.RecordBatch] = []
        for part in self._waiting:
            if count < len(part.rows):
                break
            taken.append(part.rows)
            count -= len(part.rows)
        del self._waiting[: len(taken)]
        if count:
            rows, stands, columns, *_ = self._waiting[0]
            taken.append(rows[:count])
            self._waiting[0] = _waiting(rows[count:], stands[count:], columns[count:])
        self.waiting_bytes = sum(part.nbytes for part in self._waiting)
        return taken


def _waiting(rows: pa.RecordBatch, stands: Records, columns: Floats) -> _Waiting:
    nbytes = 8 * rows.num_columns * len(rows) + columns.nbytes  # Arrow is slow to count exactly
    return _Waiting(rows, stands, columns, int(stands["ts"].min()), nbytes)
