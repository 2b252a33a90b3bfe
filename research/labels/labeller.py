"""Rows wait here until their horizons have passed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptape.connectors.files.zones import Zones
from warptape.kernels.array_types import Floats, Mask
from warptape.kernels.features.expression import ambient
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.primitives import readings
from warptape.kernels.records import NO_TIME, Records
from warptape.kernels.triggers import Trigger
from warptape.research.labels.formulas import Labels
from warptape.research.labels.horizons import STAND, Horizon
from warptape.research.labels.hours import CRYPTO, EXCHANGE, FOREX, Hours
from warptape.research.labels.series import WatchedSeries
from warptape.research.labels.values import label_values
from warptape.stream.period import Period, is_of_days, kept
from warptape.stream.rows import Rows

LABEL_END_TS = "label_end_ts"
"""The last time that any of a row's labels reads."""


class _Waiting(NamedTuple):
    rows: pa.RecordBatch
    stands: Records
    columns: Floats
    """By rows: each series' count of steps, then the labels' operands."""


class Labeller:
    """The engine computes what it needs in outputs of its own: `of_rows` beside each row, and `watched`."""

    def __init__(
        self, labels: Labels, features: FeatureSet, zones: Zones, period: Period, reads_others: bool
    ) -> None:
        """If the rows' values read other symbols' ticks, they may reflect any event that has come."""
        self._reads_others = reads_others
        self._labels, self._features, self._zones, self._period = labels, features, zones, period
        self._looks = list(dict.fromkeys(labels.looks.values()))
        self.series = {
            (look.series, look.symbols): WatchedSeries(look.series, features.outputs[0], look.symbols)
            for look in self._looks
        }
        self.watched: dict[tuple[Trigger, int], list[WatchedSeries]] = {}
        for series in self.series.values():
            on: Trigger = "bar" if series.is_of_bars else "event"
            self.watched.setdefault((on, series.also_on), []).append(series)
        step_counts = (series.step_count for series in self.series.values())
        of_calendar = ambient(readings.session), ambient(readings.in_utc_session)
        self.of_rows = [*of_calendar, *step_counts, *labels.operands]
        self.hours = Hours(features.calendar)
        self._shortest_ns = max(look.delay.shortest_ns + look.horizon.shortest_ns for look in self._looks)
        self._waiting: list[_Waiting] = []
        self._is_forex = np.zeros(0, bool)

    @property
    def waiting_bytes(self) -> int:
        return sum(part.rows.nbytes + part.columns.nbytes for part in self._waiting)

    def add_rows(self, table: pa.RecordBatch, beside: Rows, is_kept: Mask) -> None:
        """`table` holds the kept rows, and `beside` the columns `of_rows` for all."""
        header = beside.header[is_kept]
        columns = beside.values[is_kept]
        if new_names := beside.instruments.names[len(self._is_forex) :]:
            self._is_forex = np.append(self._is_forex, ["/" in symbol for symbol, _ in new_names])
        stands = np.empty(len(header), STAND)
        stands["slot"] = header["instrument"]
        stands["session"] = columns[:, 0]
        round_the_clock = np.where(self._is_forex[stands["slot"]], FOREX, CRYPTO)
        stands["market"] = np.where(columns[:, 1], round_the_clock, EXCHANGE)
        is_of_event = (header["bar_start"] == NO_TIME) | beside.schema.closes_with_trade
        stands["bar_ns"] = np.where(is_of_event, 0, header["ts"] - header["bar_start"])
        stands["ts"] = header["seen_ts"]
        if self._features.outputs[0].conflate_ns:  # it is known by the grace after its interval's end
            stands["ts"] = np.maximum(header["seen_ts"], header["known_ts"] - self._features.grace_ns)
        if self._reads_others:
            is_of_time = (header["bar_start"] != NO_TIME) & (not self._features.outputs[0].bar_rule)
            stands["ts"] = np.where(is_of_time, stands["ts"], header["known_ts"])
        stands["is_on_its_event"] = (stands["ts"] == header["ts"]) & (stands["bar_ns"] == 0)
        self._waiting.append(_Waiting(table, stands, columns[:, 2:]))

    def add_values(self, watched_rows: Sequence[Rows]) -> None:
        for group, given in zip(self.watched.values(), watched_rows, strict=True):
            # By its time alone, a daily bar from further east might pass for one before the end.
            rows = kept(given, ~is_of_days(given.header) | self._period.has_not_ended(given.header))
            for series, columns in zip(group, np.hsplit(rows.values, len(group)), strict=True):
                series.add(rows, columns)

    def release(self, settled_ts: int, is_end: bool) -> Iterator[pa.RecordBatch]:
        """The labelled rows, in order. Every series is complete up to `settled_ts`."""
        for series in self.series.values():
            series.tidy(min([settled_ts, *(part.stands["ts"].min() for part in self._waiting)]))
        count = 0
        while count < len(self._waiting) and (
            is_end or self._waiting[count].stands["ts"][0] + self._shortest_ns <= settled_ts
        ):
            count += 1
        if not count:
            return
        tables, *arrays = zip(*self._waiting[:count], strict=True)
        rows = pa.concat_batches(tables)
        stands, columns = map(np.concatenate, arrays)
        counts, operands = np.hsplit(columns, [len(self.series)])
        step_counts = dict(zip(self.series, np.nan_to_num(counts).astype(np.int64).T, strict=True))
        stretches = {}
        for look in self._looks:
            key = look.series, look.symbols
            horizon = Horizon(look, self.series[key], stands, self.hours, self._zones)
            stretches[look] = horizon.stretch(step_counts[key], settled_ts, self._period.end_ts)
        is_final = is_end | (np.max([each.final_ts for each in stretches.values()], axis=0) <= settled_ts)
        done = len(rows) if is_final.all() else int(is_final.argmin())
        rest = _Waiting(pa.concat_batches([rows[done:]]), stands[done:].copy(), columns[done:].copy())
        self._waiting[:count] = [rest] if done < len(rows) else []
        if done:
            ends_ts = np.max([stands["ts"], *(each.last_ts for each in stretches.values())], axis=0)
            added = {LABEL_END_TS: ends_ts} | label_values(self._labels, operands, stretches)
            arrays = [pa.array(values, mask=np.isnan(values)) for values in added.values()]
            yield pa.record_batch([*rows.columns, *arrays], [*rows.schema.names, *added])[:done]
