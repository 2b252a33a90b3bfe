"""The Python API. It runs the command's readers and engine on the caller's thread."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa

from warptape.engines import open_engine
from warptape.inputs import open_inputs
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet, Trigger
from warptape.kernels.records import END, EVENT, Records
from warptape.settings import Settings, load_settings
from warptape.stream.encoding.arrow import arrow_schema, to_arrow

log = logging.getLogger(__name__)

FilePath: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = FilePath | pa.Table | Iterable[FilePath | pa.Table]
"""Files, folders or tables. A table is anything that exports Arrow, as pandas and Polars frames do."""

_COMMAND_ONLY = ("out", "kafka", "topic", "format", "report", "http", "url", "subscribe", "state")
_READ_RECORDS_MIN = 16384


def replay(
    paths: Data,
    features: Mapping[str, str] | None = None,
    *,
    on: Trigger | None = None,
    bar: str | None = None,
    device: Literal["auto", "cpu", "gpu"] | None = None,
    config: FilePath | None = None,
    model: FilePath | None = None,
    model_inputs: str | Sequence[str] | None = None,
    model_window: int | None = None,
    output: str | None = None,
    **settings: Any,
) -> pa.Table:
    """The rows that `warptape replay` gives for the same input and options.

    Any other key of a configuration may be given too, such as `symbol`, `timezone`, `columns`,
    `conflate` or `functions`. `output` picks one of a configuration's outputs; the default is its first.

    Unusable events are passed over and logged. `json.loads(rows.schema.metadata[b"warptape"])` gives
    their counts by reason as `rejected`, beside `events` and `device`. Other faults raise WarptapeError.
    """
    settings |= {"on": on, "bar": bar, "device": device}
    settings |= {"model": model, "model_inputs": model_inputs, "model_window": model_window}
    with FeatureStream(features, config=config, output=output, **settings) as stream:
        rows = pa.concat_tables([stream.feed(paths), stream.finish()])
    if stream.rejected:
        log.warning("rejected: %s", stream.rejected)
    counts = {"events": stream.events, "rejected": stream.rejected, "device": stream.device}
    return rows.replace_schema_metadata({"warptape": json.dumps(counts)})


class FeatureStream:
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
        config: FilePath | None = None,
        output: str | None = None,
        **settings: Any,
    ) -> None:
        if refused := [name for name in _COMMAND_ONLY if name in settings]:
            raise WarptapeError(f"{refused[0]} is an option of the command only: here rows are returned")
        self._settings = load_settings(config, features=features, as_arguments=True, **settings)
        self._engine = open_engine(self._settings, _one_output(self._settings, output))
        self._space = np.zeros(max(self._engine.batch_max, _READ_RECORDS_MIN), EVENT)
        self._end = np.zeros(0, EVENT)
        self._is_open = True
        self.schema = arrow_schema(self._engine.schemas[0])
        self.device = self._engine.device
        self.events = 0

    @property
    def rejected(self) -> dict[str, int]:
        """How many events could not be used so far, by reason."""
        return self._engine.rejects.counts()

    def feed(self, data: Data) -> pa.Table:
        """The rows that this batch completes. Bars that are still open wait for later batches."""
        if not self._is_open:
            raise WarptapeError("this stream has finished: make a new FeatureStream")
        batches: list[pa.RecordBatch] = []
        if not _is_empty_table(data):
            with closing(open_inputs(data, self._settings, self._engine)) as source:
                while count := source.read_into(self._space):
                    events = self._space[:count]
                    if events["kind"][-1] == END:
                        events, self._end = events[:-1], events[-1:].copy()
                    batches += self._compute(events)
        return pa.Table.from_batches(batches, self.schema)

    def finish(self) -> pa.Table:
        """End the input, as the end of a file does, and give the rows of the bars that this closes."""
        batches = list(self._compute(self._end)) if self._is_open else []
        self.close()
        return pa.Table.from_batches(batches, self.schema)

    def close(self) -> None:
        """Free the engine without closing open bars."""
        if self._is_open:
            self._is_open = False
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compute(self, events: Records) -> Iterator[pa.RecordBatch]:
        for batch in self._engine.process(events):
            self.events += batch.events
            if len(batch.rows[0]):
                yield to_arrow(batch.rows[0])


def _one_output(settings: Settings, name: str | None) -> FeatureSet:
    features = settings.feature_set()
    for output in features.outputs:
        if name in (None, output.name):
            return replace(features, outputs=(output,))
    raise WarptapeError(f"there is no output {name!r}; there are {', '.join(settings.all_outputs())}")


def _is_empty_table(data: object) -> bool:
    return hasattr(data, "__arrow_c_stream__") and isinstance(data, Sized) and not len(data)
