"""The command's readers and engine, without its pipeline."""

from collections.abc import Iterable, Mapping, Sized
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from warptape.api.arguments import Config, Data, pick_output, read_arguments
from warptape.api.row_tables import RowTables
from warptape.build import RecordingEngine
from warptape.connectors.files.finding import is_table
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import END, EVENT, Records
from warptape.stream.encoding.arrow import arrow_schema
from warptape.stream.engine import Engine

_READ_RECORDS_MIN = 16384


class FeatureStream(AbstractContextManager["FeatureStream"]):
    """Features over data that comes in batches, in time order. It takes the options of `replay`.

    >>> with FeatureStream({"trend": "ema(price, 20)"}) as stream:
    ...     for trades in batches:
    ...         rows = stream.feed(trades)
    ...     last_rows = stream.finish()
    """

    def __init__(
        self,
        features: Mapping[str, str] | None = None,
        *,
        config: Config | None = None,
        output: str | None = None,
        **settings: Any,
    ) -> None:
        given = read_arguments(config, features=features, **settings)
        everything = given.feature_set()
        one_output = replace(everything, outputs=(pick_output(everything.outputs, output),))
        self._opened, self._tables = RecordingEngine(given, one_output), RowTables(given.recording_threads)
        self._end = np.zeros(0, EVENT)
        self._is_open = True
        self.schema = arrow_schema(self._engine.schemas[0])
        self.events = 0

    @property
    def device(self) -> str:
        """Under `device="auto"`, the first batch settles it."""
        return self._engine.device

    @property
    def _engine(self) -> Engine:
        return self._opened.engine

    @property
    def rejected(self) -> dict[str, int]:
        """How many events could not be used so far, by reason."""
        return self._engine.rejects.counts()

    def feed(self, data: Data) -> pa.Table:
        """The rows that this batch completes. Bars that are still open wait for later batches."""
        if not self._is_open:
            raise WarptapeError("this stream has finished: make a new FeatureStream")
        if is_table(data) and isinstance(data, Sized) and not len(data):
            return self._rows_of([])
        source = self._opened.open_inputs(data)
        with closing(source.blocks(max(self._engine.records_at_once, _READ_RECORDS_MIN))) as blocks:
            return self._rows_of(map(self._without_end, blocks))

    def finish(self) -> pa.Table:
        """End the input, as the end of a file does, and give the rows of the bars that this closes."""
        rows = self._rows_of([self._end] if self._is_open else [])
        if self._is_open:
            self._engine.warn_of_empty_columns()
        self.close()
        return rows

    def close(self) -> None:
        """Free the engine without closing open bars."""
        if self._is_open:
            self._is_open = False
            self._engine.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _without_end(self, events: Records) -> Records:
        if events["kind"][-1] == END:
            events, self._end = events[:-1], events[-1:].copy()
        return events

    def _rows_of(self, blocks: Iterable[Records]) -> pa.Table:
        try:
            for events in blocks:
                self._compute(events)
        finally:
            batches = self._tables.take()
        return pa.Table.from_batches(batches, self.schema)

    def _compute(self, events: Records) -> None:
        try:
            for batch in self._engine.process(events, partial(self._tables.claim, self._engine)):
                self.events += batch.events
                self._tables.add(batch.rows[0])
        except BaseException:  # the engine may have planned events that it will now never be given
            self.close()
            raise
