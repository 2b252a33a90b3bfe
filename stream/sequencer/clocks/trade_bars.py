"""A bar that closes with the trade that reaches its amount, or at which its condition is true."""

from typing import Any

from warptape.kernels import records
from warptape.kernels.features.bar_rules import BY_CONDITION, BY_SHARES, BY_TRADES
from warptape.kernels.native.addresses import call, floats_at, ints_at, longs_at, step_at
from warptape.kernels.native.jit import subroutine
from warptape.kernels.records import CLOSE, HIGH, LOW, NO_TIME, OPEN, PRICE, SIZE, VOLUME
from warptape.kernels.triggers import BAR_CLASSES, BUILT_BAR, LAST_TRADE, VOLUME_TRADE
from warptape.stream.sequencer.clocks.layout import series_of
from warptape.stream.sequencer.layout import instrument_at, length_at
from warptape.stream.sequencer.steps import add_rows, add_step

STEP_WORDS = records.STEP.itemsize // 8
STEP_BYTES = records.STEP.itemsize
CONDITIONS_BAR = BUILT_BAR.bit_length() - 1
"""The trigger of a close in the condition's program, which has one length of bar."""
ROUNDING = 1e-12
"""It lets ten trades of 0.1 reach 1."""


@subroutine
def follow_step(sequencer: Any, clock: Any, length: int, index: int, event: Any, is_timely: int) -> None:
    """The step is one that the event has just made."""
    step = step_at(sequencer.steps, index)
    if clock.triggers >> step.trigger & 1 or (clock.books and step.marks & records.OF_LEVEL):
        _run_condition(sequencer, clock, index, step.trigger)
    if not (is_timely and (VOLUME_TRADE | LAST_TRADE) >> step.trigger & 1):
        return
    bar = series_of(clock, step.instrument)
    _add_trade(bar, step, instrument_at(sequencer.instruments, step.instrument).reached_ts, clock.closes_by)
    if clock.closes_by == BY_CONDITION:
        is_full = abs(floats_at(clock.result)[0]) > 0
    else:
        is_full = bar.amount >= clock.amount * (1 - ROUNDING)
    if is_full and clock.trade_triggers >> step.trigger & 1:
        _close(sequencer, length, bar, event)
        if clock.triggers & BUILT_BAR:
            _run_condition(sequencer, clock, sequencer.step_count - 1, CONDITIONS_BAR)


@subroutine
def _run_condition(sequencer: Any, clock: Any, index: int, trigger: int) -> None:
    source, copy = longs_at(sequencer.steps + index * STEP_BYTES), longs_at(clock.step)
    for word in range(STEP_WORDS):
        copy[word] = source[word]
    step_at(clock.step, 0).trigger = trigger
    clock.pool_steps_left -= 1
    stages = longs_at(clock.stages)
    for stage in range(clock.stage_count):
        call(stages[2 * stage], (stages[2 * stage + 1], 1))


@subroutine
def _add_trade(bar: Any, step: Any, ts: int, closes_by: int) -> None:
    """Trades that may set no price, such as odd lots, give a bar its prices only while it has no others."""
    price, size = step.values[PRICE], step.values[SIZE]
    sets_prices = LAST_TRADE >> step.trigger & 1
    if bar.start_ts == NO_TIME or sets_prices > bar.has_prices:
        bar.values[OPEN] = bar.values[HIGH] = bar.values[LOW] = price
    if sets_prices >= bar.has_prices:
        bar.values[HIGH], bar.values[LOW] = max(bar.values[HIGH], price), min(bar.values[LOW], price)
        bar.values[CLOSE], bar.has_prices = price, sets_prices
    bar.start_ts = bar.start_ts or ts or records.FROM_EPOCH
    if VOLUME_TRADE >> step.trigger & 1:
        bar.values[VOLUME] += size
        bar.amount += 1.0 if closes_by == BY_TRADES else size if closes_by == BY_SHARES else abs(price) * size


@subroutine
def _close(sequencer: Any, length: int, bar: Any, trade: Any) -> None:
    instrument = instrument_at(sequencer.instruments, trade.instrument)
    ts = instrument.reached_ts
    sequencer.boundary += 1
    ints_at(sequencer.boundaries)[sequencer.step_count] = sequencer.boundary
    # A bar's step stands just before its `ts`, and this one must stand with its last trade.
    step = add_step(sequencer, trade.instrument, BUILT_BAR << BAR_CLASSES * length, ts + 1, ts, trade.flags)
    step.marks |= records.OF_BAR
    for index in range(5):
        step.values[index] = bar.values[index]
    flags = instrument.flags | (trade.ts < sequencer.clock_ts) * records.LATE
    if bar.start_ts < instrument.gap_until_ts:
        step.marks |= records.INCOMPLETE
        flags |= records.AFTER_GAP
    if length_at(sequencer.lengths, length).is_shared:  # other symbols' bars may have closed later than this
        instrument.compared_ts = max(instrument.compared_ts, sequencer.greatest_ts)
    add_rows(sequencer, step, ts, ts, trade.received_ts, bar.start_ts, trade.flags, flags)
    bar.start_ts, bar.amount, bar.has_prices, bar.values[VOLUME] = NO_TIME, 0.0, 0, 0.0
