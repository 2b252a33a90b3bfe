"""Events in, rows out: the one engine behind live runs, replays and research."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from warptape.kernels.backend import Backend, Block
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import calendar
from warptape.kernels.features.compiler import compile_features
from warptape.kernels.features.intervals import FROM_OPEN
from warptape.kernels.features.needs import warn_of_no_rows, warn_of_unmoved
from warptape.kernels.features.program import nodes_of
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.pools import steps_allowed
from warptape.kernels.records import (
    END,
    EVENT,
    PARTIAL_SESSION,
    PARTIAL_TOTAL,
    RESET,
    WINDOW_OVERFLOW,
    Records,
)
from warptape.kernels.triggers import ANY_TICK
from warptape.stream.checkpoint import Arrays, join_parts, part_of
from warptape.stream.conflation import Conflater
from warptape.stream.device import Device, nvtx_range, open_backend
from warptape.stream.direct import Direct
from warptape.stream.doubts.doubts import Doubts
from warptape.stream.doubts.losses import Losses
from warptape.stream.host_ops import HostOps
from warptape.stream.instruments import Instruments
from warptape.stream.kept_rows import KeptRowModel, fill_in, mark_late_rows
from warptape.stream.migration import needs
from warptape.stream.migration.arrays import overlay
from warptape.stream.migration.layout import Layout, describe_program, layout_of
from warptape.stream.migration.meaning import Meanings
from warptape.stream.models import PROMPT_STEPS_MAX, Model, device_for
from warptape.stream.period import ALL_TIME
from warptape.stream.rejects import Rejects
from warptape.stream.results import Claim, Results
from warptape.stream.row_filter import RowFilter
from warptape.stream.rows import Rows
from warptape.stream.sequencer.clocks.clocks import Clocks
from warptape.stream.sequencer.layout import CONDITION_UNREADY
from warptape.stream.sequencer.sequencer import Plan, Sequencer, steps_needed

log = logging.getLogger(__name__)

BATCH_MAX = 1 << 20
_RECORDING_BATCH, _RECORDING_BATCH_BYTES = (16_384, 65_536), 256 << 20
"""Its fewest and most events, and the most that their rows should take."""
_BATCHES_AT_ONCE, _RECORDS_AT_ONCE_MAX = 8, 1 << 19
DIRECT_BYTES_MAX = 8 << 20
"""Of the rows of a batch that is computed by one compiled call."""

Watch = Callable[[str, Callable[..., Any]], Callable[..., Any]]
"""Wraps the function that does a stage's work, to time it."""


class Batch(NamedTuple):
    records: int
    """EVENT records consumed; none, while a large group of bars is closing."""
    events: int
    """The trades, quotes, bars and whole book messages among them."""
    rows: Sequence[Rows]
    """For each output."""


class Engine:
    """Compiles everything at once, so nothing compiles after the first event. For one thread at a time.

    Rows depend on the order of the events alone: not on how they are split into calls or batches.
    """

    def __init__(
        self,
        features: FeatureSet,
        instruments: Instruments,
        rejects: Rejects,
        *,
        device: Device = "cpu",
        model_devices: Mapping[str, Device] | None = None,
        batch_max: int | None = 16_384,
        threads: int = 1,
        memory: Literal["auto", "pinned", "unified", "plain"] = "auto",
        gpu_memory_share: float = 0.8,
        watch: Watch = nvtx_range,
    ) -> None:
        """A model runs on the features' device, if it can, unless `model_devices` has its name.

        With no `batch_max`, batches are as large as suits a recording.
        """
        if batch_max is not None and not 1 <= batch_max <= BATCH_MAX:
            raise WarptapeError(f"max-batch must be from 1 to {BATCH_MAX:,}, not {batch_max}")
        self.instruments, self.rejects, self.device = instruments, rejects, device
        backend_type = open_backend(device, memory, gpu_memory_share)
        asked = model_devices or {}
        self._models = {
            (output.name, spec.name): (KeptRowModel if output.steps_on_kept_rows(spec) else Model)(
                spec, instruments, device_for(spec, asked.get(spec.name), device)
            )
            for output in features.outputs
            for spec in output.models
        }
        self._score_counts = {key: model.scorer.outputs for key, model in self._models.items()}
        program = compile_features(features, self._score_counts)
        self.schemas = tuple(output.published_schema for output in program.outputs)
        self.features, self.program, self.fingerprint = features, program, program.fingerprint
        tables = (
            node.detail for node in nodes_of(program.phases) if isinstance(node.detail, calendar.DayTable)
        )
        self._watches_calendar = any(not table.covers_all_days for table in tables) or any(
            length.is_filled or (length.is_used and length.counting == FROM_OPEN)
            for length in program.bar_lengths
        )
        self._sessions_checked = (0, 0)

        self._row_bytes = [output.schema.values_bytes for output in program.outputs]
        fewest, most = _RECORDING_BATCH
        self.batch_max = batch_max or max(
            min(_RECORDING_BATCH_BYTES // max(sum(self._row_bytes), 1), most), fewest
        )
        batches = _BATCHES_AT_ONCE if device == "gpu" else min(threads // 2, _BATCHES_AT_ONCE)
        self.records_at_once = max(self.batch_max, min(batches * self.batch_max, _RECORDS_AT_ONCE_MAX))
        """Given this many, it can plan one batch while a GPU or other threads run the last."""
        batch_max = min(self.batch_max, steps_allowed(program.pool_words_per_step))
        steps_max = steps_needed(program, batch_max, instruments.limit)
        self._backend: Backend = backend_type(program, steps_max, instruments.limit, features.book_levels_max)
        self._backend.threads = threads
        self._sequencer = Sequencer(features, program, self._backend, batch_max, instruments.limit, rejects)
        self._host_ops = HostOps(
            features, self._backend, self._models, instruments, self._sequencer.boundaries
        )
        self._clocks = Clocks(features, program, self._sequencer, instruments.limit)
        self._filters = {
            index: RowFilter(instruments.limit)
            for index, each in enumerate(program.outputs)
            if each.is_filtered
        }
        self._conflaters = {
            index: Conflater(output.filtered_schema, output.conflate_ns, features.grace_ns, instruments.limit)
            for index, output in enumerate(program.outputs)
            if output.conflate_ns
        }
        self.doubts = Doubts(self._backend, self._sequencer, instruments, features.calendar)
        self._losses = Losses(
            self.doubts, self._sequencer, self._backend, self._conflaters, features.calendar
        )
        computed = [output.schema for output in program.outputs]
        self._results = Results(computed, instruments, self._sequencer, threads)
        self.result_bytes_max = self._results.size_bytes([steps_max] * len(computed))
        self._own_results: NDArray[np.uint8] | None = None
        self._planned: Plan | None = None
        self._has_host_ops = any(phase.host_ops for phase in program.phases)
        self._unfinished: Direct | None = None
        self._weight_changes = self._seq_floor = 0
        self.period = ALL_TIME
        """A replay may set another, to get only its rows."""
        self._described: dict[tuple[int, ...], tuple[Meanings, Layout]] = {}
        self._plan = watch("sequence", self._sequencer.plan)
        self._run_features = watch("features", self._backend.run)
        self._run_host_ops = watch("models" if self._models else "features", self._host_ops.run)
        self._warm_up()

    @property
    def greatest_ts(self) -> int:
        """The greatest event time believed so far."""
        return self._sequencer["greatest_ts"]

    @property
    def settled_ts(self) -> int:
        """All events up to this are in, unless they are late, and all bars that end by then have closed."""
        return self._sequencer.settled_ts()

    @property
    def triggers_seen(self) -> int:
        """The classes of all steps so far."""
        return self._sequencer["triggers_seen"]

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        """Memory for a ring: pinned, unified or plain."""
        return self._backend.allocate(size_bytes)

    def check_room_for(self, instrument_count: int) -> None:
        """Raise now, with the size, what would be raised when that many instruments had been seen."""
        self._backend.check_room_for(min(instrument_count, self.instruments.limit))

    def process(self, events: Records, claim: Claim | None = None) -> Iterator[Batch]:
        """Run any number of events, in batches. Without `claim`, a batch's rows last until the next.

        A caller that stops early must go on with the events that are left, as they may be planned already.
        """
        if events.dtype != EVENT or not events.flags.c_contiguous:
            raise TypeError("events must be a contiguous array of EVENT records")
        self._admit()
        while len(events):
            plan = self._planned or self._plan(events)
            self._planned = None
            rest = events[plan.records :]
            rows = self._run(plan, claim or self._claim_own, rest)
            if plan.last_kind:
                self._interrupt(plan.last_kind, events[plan.records - (plan.last_kind > 0)])
            self._after_batch()
            events = rest
            yield Batch(plan.records, plan.events, rows)

    @cached_property
    def direct(self) -> Direct | None:
        """None for a GPU's model that is not asked from the host, and for one that would stall the turn."""
        if any(output.kept_rows for output in self.program.outputs):
            return None
        headers = self._sequencer.all_headers
        row_count = min(
            headers.shape[1], max(DIRECT_BYTES_MAX // (sum(self._row_bytes) + 1), PROMPT_STEPS_MAX)
        )
        if self._host_ops.triggers & ANY_TICK:
            row_count = min(row_count, PROMPT_STEPS_MAX)
        room = []
        schemas = (output.schema for output in self.program.outputs)
        for schema, header, row_bytes in zip(schemas, headers, self._row_bytes, strict=True):
            memory = self.allocate(row_count * row_bytes + 1)
            values = np.ndarray((row_count, len(schema.columns)), schema.dtype, memory)
            room.append(Rows(schema, self.instruments, header, values))
        direct = Direct(self._backend, self._sequencer, self._host_ops, self.doubts, room)
        return direct if direct.begin(self._weight_changes) else None

    @property
    def thins_rows(self) -> bool:
        return bool(self._conflaters or self._filters)

    def begin_direct(self) -> None:
        assert self.direct
        self._admit()
        self.direct.begin(self._weight_changes)

    def direct_batch(self) -> Batch:
        """The one that `direct` has just computed."""
        direct, sequencer = self.direct, self._sequencer
        assert direct
        rows: Sequence[Rows] = direct.rows()
        if self.thins_rows or direct.has_overflowed:
            rows = self._finish(list(rows), sequencer.closed_ts(), False)
        return Batch(0, sequencer["event_count"], rows)

    def end_direct(self, is_planned: bool) -> None:
        """If the last batch was not finished, its events must be the next that `process` gets."""
        assert self.direct
        self.direct.end()
        self._sequencer.count_rejects()
        if is_planned:
            self._planned = self._sequencer.planned()
            self._unfinished = self.direct if self.direct.is_unfinished else None
        else:
            self._after_batch()

    def depth(self, slot: int, levels: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The best bids and asks, as rows of price and size; none for an instrument without depth."""
        bids, asks = self._backend.depth(slot, levels)
        return bids, asks

    @property
    def models_on_gpu(self) -> set[str]:
        return {name for (_, name), model in self._models.items() if model.is_on_gpu}

    def swap_model(self, name: str, onnx: bytes) -> None:
        models = [model for (_, model_name), model in self._models.items() if model_name == name]
        if not models:
            raise WarptapeError(f"there is no model called {name}")
        self._weight_changes += 1
        for model in models:
            model.scorer.swap(onnx)

    def log_flags(self) -> None:
        """Say which features flag 1 does not cover."""
        for output in self.program.outputs:
            for flag in (PARTIAL_SESSION, PARTIAL_TOTAL):
                if names := [name for name, own in output.flags().items() if own == flag]:
                    log.info("in %s, flag %d covers %s", output.schema.name, flag, ", ".join(names))

    def warn_of_empty_columns(self) -> None:
        """Call at the end of the input. A misspelt symbol or a missing file would show only as nulls."""
        for output, spec in zip(self.program.outputs, self.features.outputs, strict=True):
            warn_of_unmoved(output.features, self.triggers_seen)
            if spec.features and not output.triggers & self.triggers_seen:
                warn_of_no_rows(spec)
        self._host_ops.warn_of_absent_symbols(self.greatest_ts, is_end=True)
        for (_, name), model in self._models.items():
            if absent := model.absent_symbols():
                log.warning("the model %r names symbols that had no events: %s", name, ", ".join(absent))

    def raise_seq(self, floor: int) -> None:
        """No later row has a `seq` below this."""
        self._seq_floor = max(self._seq_floor, floor)
        self._raise_seq(slice(self._backend.instrument_count))

    def snapshot_bytes(self) -> int:
        """Of its large parts."""
        return self._sequencer.snapshot_bytes() + self._backend.snapshot_bytes()

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """A copy of all state, the same on both devices. Take it between calls of `process`."""
        names = orjson.dumps(self.instruments.names[: self._backend.instrument_count])
        return join_parts({name: part.snapshot() for name, part in self._parts()}) | {
            "names": np.frombuffer(names, np.uint8),
            "layout": self._describe()[1].array,
            "seq_floor": np.array(self._seq_floor),
        }

    def restore(self, arrays: Arrays) -> None:
        """Continue from the snapshot of an engine with the same fingerprint."""
        names = orjson.loads(arrays["names"].tobytes())
        for slot in range(len(names), self._backend.instrument_count):  # they had had no event by then
            self._forget(slot)
        for slot, (symbol, venue) in enumerate(names):
            if self.instruments.slot(symbol, venue) != slot:
                raise WarptapeError(
                    f"the saved state has more instruments than the limit of {self.instruments.limit:,}"
                )
        self._admit()
        self._weight_changes += 1
        for name, part in self._parts():
            part.restore(part_of(arrays, name))
        self.raise_seq(int(arrays["seq_floor"]))

    def take_over(self, saved: Arrays) -> None:
        """Continue from any engine's snapshot, in all that the two compute alike. Slots must be the same.

        The rest goes on as it is. If it has had no event, or none since a gap, it begins in doubt.
        """
        if "layout" not in saved:
            return
        self._admit()
        own = self.snapshot()
        meanings, layout = self._describe()
        origin = layout_of(saved)
        is_anew = self.doubts.is_all_open or not self.greatest_ts
        warmed = np.flatnonzero(own["sequencer/series"]["closed_ts"].any(axis=1) & is_anew)
        overlay(own, saved, self.program, meanings, self._sequencer.address, is_anew)
        self.restore(own)
        lacking = needs.lacking(self.program, layout, origin)
        self.doubts.note_warm_up(set(needs.filled_by_past_bars(lacking, layout, origin)), warmed)
        self.doubts.note_early_expiry(needs.expired_early(self.program, meanings, origin))
        for index, model in enumerate(self._models.values()):
            is_carried_over = layout.parts.get(f"model{index}") in origin.parts.values()
            if isinstance(model, KeptRowModel) and is_anew and not is_carried_over:
                model.begin_in_doubt(len(self.instruments))
        gaps_until_ts = saved.get("gaps_until_ts", np.zeros(0))[: len(self.instruments)]
        if gaps_until_ts.any():  # all that version 1 says of its doubts
            carried = (reach.operator for reach in set(self.program.reaches) - set(lacking))
            self.doubts.begin_anew(carried, np.flatnonzero(gaps_until_ts), int(gaps_until_ts.max()))

    def lacks(self, saved: Arrays) -> set[str]:
        """The names of what `take_over` would not get."""
        return self._describe()[1].lacked_by(layout_of(saved))

    def reach_ns(self, saved: Arrays) -> float:
        """How far back a rebuild of that should begin."""
        lacking = needs.lacking(self.program, self._describe()[1], layout_of(saved))
        return needs.history_ns(self.program, lacking)

    def close(self) -> None:
        self._backend.close()
        self._results.close()
        for model in self._models.values():
            model.scorer.close()

    def _parts(self) -> list[tuple[str, Any]]:
        return [
            ("sequencer", self._sequencer),
            ("clocks", self._clocks),
            ("doubts", self.doubts),
            ("backend", self._backend),
            ("exchanges", self._host_ops),
            *((f"filter{index}", row_filter) for index, row_filter in self._filters.items()),
            *((f"conflater{index}", conflater) for index, conflater in self._conflaters.items()),
            *((f"model{index}", model) for index, model in enumerate(self._models.values())),
        ]

    def _describe(self) -> tuple[Meanings, Layout]:
        """A model's meaning includes the weights that it has now."""
        versions = {key: model.scorer.version for key, model in self._models.items()}
        if (weights := tuple(versions.values())) not in self._described:
            lengths = [length.meaning for length in self.program.bar_lengths]
            meanings = Meanings(self.features, lengths, versions)
            self._described = {weights: (meanings, describe_program(meanings, self.features, self.program))}
        return self._described[weights]

    def _raise_seq(self, slots: slice) -> None:
        self._sequencer.raise_seq(slots, self._seq_floor)
        for conflater in self._conflaters.values():
            conflater.raise_seq(slots, self._seq_floor)
        for row_filter in self._filters.values():
            row_filter.raise_seq(slots, self._seq_floor)

    def _warm_up(self) -> None:
        self._sequencer.plan(np.empty(0, EVENT))
        self._backend.warm_up()
        self._sequencer.flag_book_faults(0)

    def _admit(self) -> None:
        if (count := len(self.instruments)) > (known := self._backend.instrument_count):
            self._backend.admit(count)
            self._sequencer.admit(count)
            self._clocks.admit(self.instruments.names[:count])
            self.doubts.admit(count)
            self._raise_seq(slice(known, count))

    def _run(self, plan: Plan, claim: Claim, rest: Records) -> tuple[Rows, ...]:
        rows, blocks = self._results.lay_out(plan.row_counts, claim)
        for slot in plan.new_books:
            self._backend.open_book(slot)
        has_books, has_doubts = bool(self._backend.books), self.doubts.is_watching
        if unfinished := self._unfinished:
            self._unfinished = None
            unfinished.finish(plan.step_count, rows)
        elif plan.step_count:
            # Doubts read the sequencer afterwards, and an interruption must come before the next plan.
            following = rest[:0] if plan.last_kind or has_doubts else rest
            self._compute(plan.step_count, blocks, following, flags_later=has_books or has_doubts)
        if has_books:
            self._sequencer.flag_book_faults(plan.step_count)
        if has_doubts:
            self.doubts.aim(blocks)
            self.doubts.follow(plan.step_count)
        self._results.copy_headers()
        self._sequencer.turn_to(self._planned.side if self._planned else 0)
        return self._finish(rows, plan.clock_ts, plan.last_kind == END)

    def _compute(self, step_count: int, blocks: list[Block], following: Records, flags_later: bool) -> None:
        """While the back end works, if it does so by itself, the following events are planned."""
        results, side, keeps_steps = self._results, self._sequencer.side, True
        meanwhile: Callable[[], None]
        if len(following) and not self._has_host_ops:
            plan_next = partial(self._plan_ahead, following, 1 - side)
            meanwhile = plan_next if flags_later else partial(results.copy_headers_beside, plan_next)
        elif len(following) and not flags_later:  # host operations read only the first side
            meanwhile, keeps_steps = partial(self._plan_ahead, following, side), False
        else:
            meanwhile = (lambda: None) if flags_later else results.copy_headers
        host_op = self._run_host_ops if self._host_ops.are_due(step_count) else None
        self._run_features(step_count, blocks, host_op, meanwhile, keeps_steps, side)

    def _plan_ahead(self, events: Records, side: int) -> None:
        running_side = self._sequencer.side
        if side == running_side:
            self._results.copy_headers()
        self._sequencer.turn_to(side)
        self._planned = self._plan(events)
        self._sequencer.turn_to(running_side)

    def _finish(self, rows: list[Rows], clock_ts: int, is_end: bool) -> tuple[Rows, ...]:
        if (overflows := self._backend.take_overflows()) is not None:
            self._flag_overflows(rows, overflows)
        for index in self._conflaters.keys() | self._filters.keys():
            header, values, plan = (
                rows[index].header,
                rows[index].values,
                self.program.outputs[index].kept_rows,
            )
            if row_filter := self._filters.get(index):
                header, values = row_filter.pass_on(header, values)
            if conflater := self._conflaters.get(index):
                if plan:
                    mark_late_rows(header)
                header, values = conflater.pass_on(header, values, clock_ts, is_end)
            values = fill_in(plan, self._models, header, values) if plan else values
            rows[index] = Rows(self.schemas[index], self.instruments, header, values)
        return tuple(rows if self.period is ALL_TIME else map(self.period.select, rows))

    def _flag_overflows(self, rows: list[Rows], overflows: NDArray[np.bool_]) -> None:
        for own, is_flagged in zip(rows, overflows, strict=True):
            if len(flagged := np.flatnonzero(is_flagged[: len(own)])):
                own.header["flags"][flagged] |= WINDOW_OVERFLOW
                symbol, _ = self.instruments.names[own.header["instrument"][flagged[0]]]
                cause = (
                    f"a window of {symbol} needs more than limits.window_memory, so it is null; "
                    "give it a step, as in rolling_sum(size, '1d', step='1m')"
                )
                self.rejects.add("window_overflow", len(flagged), cause)

    def _after_batch(self) -> None:
        self.doubts.note_closed_bars()
        self._clocks.count_overflows(self.rejects)
        self._host_ops.warn_of_absent_symbols(self.greatest_ts)
        for model in self._models.values():
            model.scorer.keep_awake()
        if self._watches_calendar:
            self._check_calendar()

    def _check_calendar(self) -> None:
        sessions = self._sequencer["first_session"], self._sequencer["last_session"]
        if sessions != self._sessions_checked and sessions[0] <= sessions[1]:
            self._sessions_checked = sessions
            self._watches_calendar = not calendar.warn_if_unknown(self.features.calendar, *sessions)

    def _interrupt(self, cause: int, event: Any) -> None:
        if cause == RESET:
            self._forget(int(event["instrument"]))
        elif cause == CONDITION_UNREADY:
            self._clocks.prepare_for(event)
        self._losses.heed(cause, event)

    def _forget(self, slot: int) -> None:
        self._backend.reset(slot, slot + 1)
        self._sequencer.forget_bars(slot)
        self._clocks.forget(slot)
        for model in self._models.values():
            model.forget(slot)

    def _claim_own(self, size_bytes: int) -> NDArray[np.uint8]:
        if self._own_results is None:
            self._own_results = self.allocate(self.result_bytes_max)
        return self._own_results
