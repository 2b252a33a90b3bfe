"""After a loss, a value that is neither null nor flagged is that of a run which lost nothing."""

import random
import re
from math import nan

import numpy as np
import pandas as pd
import pytest

from support.events import (
    DEVICES,
    GROUPS,
    T0,
    assert_same_rows,
    bar,
    book_message,
    collect,
    control,
    ended,
    event,
    feature_set,
    new_engine,
    order,
    quote,
    random_market,
    run,
    trade,
)
from support.forests import lightgbm_text, random_trees
from support.formulas import random_formula
from support.models import lstm_model
from warptape.kernels import records
from warptape.kernels.features.catalogue import catalogue
from warptape.kernels.features.spec import DAY_NS, FeatureSet, ModelSpec, OutputSpec
from warptape.kernels.records import (
    AFTER_GAP,
    PARTIAL_SESSION,
    PARTIAL_TOTAL,
    REPAIRED,
    SECOND_NS,
    STALE_BOOK,
)

DOUBTS = AFTER_GAP | PARTIAL_SESSION | PARTIAL_TOTAL | REPAIRED
DAY_S = 86_400


def market(seed, count):
    """Four symbols over three sessions. An event's arrival time names it."""
    events = random_market(seed, count)
    starts = np.flatnonzero(np.append(True, events["kind"][:-1] != records.LEVEL))
    for start in starts[[len(starts) // 2, len(starts) * 3 // 4]]:
        events["ts"][start:] += DAY_NS
    events["received_ts"] = T0 + 3 * DAY_NS + np.arange(len(events))
    return events, starts


def with_gap(events, starts, first, count, slot=records.ALL_INSTRUMENTS):
    """Each event that is lost leaves a gap in its place, as other symbols' events would end one."""
    broken = events.copy()
    span = broken[starts[first] : starts[first + count]]
    span[(span["instrument"] == slot) | (slot == records.ALL_INSTRUMENTS)] = control(records.GAP, slot=slot)
    return broken


def tables(features, events, **options):
    """Each output's rows, by their instrument and their event or bar."""
    engine = new_engine(features, **options)
    batches = [[(r.header.copy(), r.values.copy()) for r in b.rows] for b in engine.process(ended(events))]
    for schema, parts in zip(engine.schemas, zip(*batches, strict=True), strict=True):
        header, values = map(np.concatenate, zip(*parts, strict=True))
        cause = np.where(header["bar_start"], header["bar_start"], header["received_ts"])
        table = pd.DataFrame(values, [header["instrument"], cause], schema.columns)
        yield table.assign(flags=header["flags"])


def compare(formulas, on, events, broken, models=(), **options):
    """Check the promise. Gives for each formula the flags it had, and the last values that had none."""
    outputs = tuple(
        OutputSpec({"x": formula}, f"o{index}", on, (1 + index % 2) * SECOND_NS, models=models)
        for index, formula in enumerate(formulas)
    )
    whole, ours = (tables(FeatureSet(outputs, groups=GROUPS), each, **options) for each in (events, broken))
    for formula, expected, actual in zip(formulas, whole, ours, strict=True):
        assert not (expected["flags"] & DOUBTS).any(), formula
        flags = actual.pop("flags")
        clean = actual[flags & (DOUBTS | STALE_BOOK) == 0]
        twins = expected.reindex(clean.index)[clean.columns].where(clean.notna())
        np.testing.assert_allclose(clean, twins, rtol=1e-9, atol=1e-9, err_msg=formula)
        yield np.bitwise_or.reduce(flags & DOUBTS), clean.index.isin(actual.dropna().index[-200:]).sum()


EXAMPLES = [entry.example.replace("SPY", "BBB") for entry in catalogue() if entry.example]
OF_ORDERS = [each for each in EXAMPLES if re.search("book_orders|size_(added|cancelled|executed)", each)]
EXAMPLES = [each for each in EXAMPLES if each not in OF_ORDERS]
EXAMPLES += ["side", "ema(price, '3s')", "wilder(close, '5s')", "wma(mid, '5s')", "lag(close, '5s')"]
EXAMPLES += ["accumulate(size, floor(local_time() / 60))", "accumulate(volume, floor(local_time() / 60))"]
EXAMPLES += ["ema(where(size > 700, price, null), 3)", "rank(close - cross_mean(close))"]
NEVER_FORGET = re.compile(
    r"^(counted|obv|accumulation_distribution|\w*vpin|bucket_imbalance|hold|cusum|sum_reaches)|(past|day|month)_mean|previous\("
)


@pytest.mark.slow
@pytest.mark.parametrize("on", ["event", "bar"])
def test_every_function_is_flagged_until_it_is_right_and_no_longer_than_it_remembers(on):
    events, starts = market(1, 60_000)
    broken = with_gap(events, starts, 2000, 150)
    for first in range(0, len(EXAMPLES), 8):
        formulas = EXAMPLES[first : first + 8]
        for formula, (flags, clean_count) in zip(
            formulas, compare(formulas, on, events, broken), strict=True
        ):
            assert bool(flags & PARTIAL_TOTAL) == bool(NEVER_FORGET.search(formula)), formula
            assert clean_count or flags & PARTIAL_TOTAL, formula


@pytest.mark.parametrize("on", ["event", "bar"])
def test_filters_and_longer_bars_are_flagged_where_a_gap_does_change_them(on):
    """Each day has the same hours, from before the opening range ends until after."""
    day = random_market(1, 6000)
    events = np.tile(day, 4)
    events["ts"] += np.arange(4).repeat(len(day)) * DAY_NS
    events["received_ts"] = T0 + 4 * DAY_NS + np.arange(len(events))
    broken = with_gap(events, np.flatnonzero(np.append(True, day["kind"][:-1] != records.LEVEL)), 500, 300)
    filters = ["cusum(log_returns(last), 0.001)", "sum_reaches(side * size, 2000)"]
    longer = ["daily().volume", "sma(daily().volume, 2)", "today().volume", "opening_range('2100s').volume"]
    formulas = [*filters, *longer, "sma(resample('1m').volume, 3)"]
    for formula, (flags, clean_count) in zip(formulas, compare(formulas, on, events, broken), strict=True):
        features = feature_set({"x": formula}, on=on, bar="1s")
        whole, ours = (next(tables(features, each))["x"] for each in (events, broken))
        assert ((whole - ours).abs() > 0).any(), formula
        assert bool(flags & PARTIAL_TOTAL) == (formula in filters) == (not clean_count), formula


def test_what_reads_orders_is_flagged_until_a_snapshot_and_for_as_long_as_it_remembers():
    orders = []
    for number in range(1200):
        seconds, side, restored = number / 10, number // 2 % 2 * 2 - 1, number % 100 == 0
        action = (
            records.RESTORE
            if restored
            else (records.ADD, records.CANCEL, records.EXECUTE)[number % 2 * (1 + number % 3 // 2)]
        )
        orders.append(
            order(seconds, action, number // 2, side, 10 - side, 1 if number % 2 else 2 + number % 7)
        )
    events = np.array(orders, records.EVENT)
    events["received_ts"] = events["ts"]
    broken = with_gap(events, np.arange(len(events)), 330, 20)
    assert list(compare(OF_ORDERS, "book", events, broken)) == [(AFTER_GAP, 200)] * 4


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_keep_the_promise_through_gaps_in_one_symbol_and_in_all(seed):
    rng = random.Random(seed)
    events, starts = market(seed, 6000)
    slot = rng.choice([records.ALL_INSTRUMENTS, 0, 1])
    broken = with_gap(events, starts, rng.choice([0, 300, len(starts) // 2 - 20]), rng.choice([3, 60]), slot)
    forms = ["{}"] * 5 + [
        "sma(cross_mean(sample({}, close)), 3)",
        "lag(sample({}, close)['BBB'])",
        "cumsum({})",
    ]
    formulas = [form.format(random_formula(rng, 3, smooth_only=True)) for form in forms]
    outcomes = list(compare(formulas, rng.choice(["event", "trade", "bar"]), events, broken))
    assert any(clean_count for _, clean_count in outcomes)


@pytest.mark.parametrize("seed", range(9))
def test_a_gap_in_a_named_symbol_flags_those_that_read_its_ticks_until_they_are_right(seed):
    events, starts = market(seed, 4000)
    broken = with_gap(events, starts, 500, 150, (records.ALL_INSTRUMENTS, 0, 1)[seed // 3])
    formulas = [
        "mid['BBB']",
        "sma(last, 9)['BBB']",
        "sma(last - sma(mid, 4)['BBB'], 5)",
        "rolling_sum(size, '3s')['BBB']",
        "(last - sma(last, 6)['BBB'])['CCC']",
        "sma(cross_mean(close - sample(sma(last, 3)['BBB'], close)), 2)",
        "lag(sample(last['BBB'], close))",
    ]
    outcomes = list(compare(formulas, ("event", "trade", "bar")[seed % 3], events, broken))
    assert all(clean_count > 150 for _, clean_count in outcomes)
    assert seed // 3 == 1 or all(flags == AFTER_GAP for flags, _ in outcomes[1:])


def test_flags_are_the_same_in_a_program_whose_operators_are_too_many_for_a_bit_each():
    events, starts = market(4, 3000)
    broken = with_gap(events, starts, 300, 40)
    small = OutputSpec({"x": "ema(side, 3) + sum(size, '5s') + lag(close, 9)"}, "small", bar_ns=SECOND_NS)
    large = OutputSpec({f"x{n}": f"sma(lag(mid, {n}), 9)" for n in range(2, 70)}, "large", bar_ns=SECOND_NS)
    alone, among = (next(tables(FeatureSet(outputs), broken)) for outputs in [(small,), (small, large)])
    assert alone["flags"].tolist() == among["flags"].tolist()
    assert {0, AFTER_GAP} <= set(alone["flags"][300:])


@pytest.mark.parametrize(("mode", "flag"), [("fresh", AFTER_GAP), ("carried", PARTIAL_TOTAL)])
def test_a_score_inherits_the_doubt_of_its_inputs_for_the_length_of_its_window(mode, flag):
    events, starts = market(2, 4000)
    model = ModelSpec("score", lstm_model(2), ("imbalance", "returns(last, 3)"), 12, mode, on="quote")
    [(flags, clean_count)] = compare(["score"], "trade", events, with_gap(events, starts, 500, 40), (model,))
    assert flags & flag
    assert bool(clean_count) == (mode == "fresh")


def trees_on(*inputs, **keys):
    file = lightgbm_text(random_trees(40, 3, len(inputs)), len(inputs), is_varied=True)
    return (ModelSpec("score", file, inputs, **keys),)


@pytest.mark.parametrize("on", ["quote", "trade", "bar"])
def test_a_score_of_trees_keeps_the_promise_though_its_inputs_are_often_null(on):
    events, starts = market(2, 4000)
    models = trees_on("imbalance", "zscore(where(size > 400, price, null), 5)", "zscore(close, 3)", on=on)
    [(flags, clean_count)] = compare(["score"], "event", events, with_gap(events, starts, 500, 40), models)
    assert flags == AFTER_GAP and clean_count


def test_a_score_of_trees_is_flagged_exactly_while_an_input_is_in_doubt():
    events = [trade(0, 1), control(records.GAP), *(trade(10 + step, 2 + step) for step in range(9))]
    mean = run({"mean": "fill_null(sma(price, 4), 0)"}, events)
    rows = run({}, events, models=trees_on("sma(price, 4)", "where(size > 500, price, null)"))
    assert np.isfinite(rows["score"]).all()
    assert rows["flags"].tolist() == mean["flags"].tolist() == [0] + [AFTER_GAP] * 3 + [0] * 6


@pytest.mark.parametrize("device", DEVICES)
def test_flags_depend_on_no_batch_size_restart_or_device(device):
    features = {
        "rare": "ema(where(size > 600, price, null), [2, 3])",
        "flow": "rolling_sum(side * size, '5s')",
        "order": "sma(rank(sample(spread, close)), 3)",
        "session": "vwap()",
    }
    events, starts = market(3, 3000)
    broken = ended(with_gap(events, starts, 400, 50, slot=1))
    features = feature_set(features, bar="1s")
    expected = collect(new_engine(features), broken)
    assert {AFTER_GAP, AFTER_GAP | PARTIAL_SESSION, 0} <= set(expected["flags"] & DOUBTS)

    parts, saved = [], None
    for part in np.array_split(broken, 7):
        engine = new_engine(features, device=device, batch_max=5)
        if saved:
            engine.restore(saved)
        parts.append(collect(engine, part))
        saved = engine.snapshot()
    assert_same_rows({name: np.concatenate([part[name] for part in parts]) for name in expected}, expected)


def test_a_window_of_a_minute_is_flagged_for_a_minute_from_the_end_of_a_long_gap():
    events = [trade(0, 1), control(records.GAP), *(trade(time_s, 1) for time_s in range(65, 135))]
    rows = run({"volume": "rolling_sum(size, '1m')"}, events)
    assert rows["flags"].tolist() == [0] + [AFTER_GAP] * 63 + [0] * 7  # the grace is 2 s


def test_an_exponential_mean_is_flagged_until_the_gap_weighs_nothing():
    rows = run({"mean": "ema(price, 3)"}, [trade(0, 1), control(records.GAP), *[trade(1, 2)] * 60])
    assert (rows["flags"] == AFTER_GAP).sum() == 42  # 3 to begin, and 40 halvings, less the one that is clear


def test_sessions_and_totals_have_flags_of_their_own():
    events = [trade(0, 1), control(records.GAP), trade(9, 1), trade(10, 1), trade(DAY_S, 1)]
    for formula, flag, next_day in [
        ("vwap()", PARTIAL_SESSION, 0),
        ("cumsum(size)", PARTIAL_TOTAL, PARTIAL_TOTAL),
    ]:
        assert run({"x": formula}, events)["flags"].tolist() == [0, AFTER_GAP | flag, flag, next_day]


def test_a_gap_in_the_night_leaves_the_next_session_whole():
    gap = event(records.GAP, 0, slot=records.ALL_INSTRUMENTS, received_ts=T0 + 12 * 3600 * SECOND_NS)
    morning = [trade(DAY_S, 1, received_ts=T0 + DAY_NS)] * 2
    assert run({"x": "vwap()"}, [trade(0, 1), gap, *morning])["flags"].tolist() == [0, AFTER_GAP, 0]


def test_a_feed_without_quotes_is_not_flagged_for_ever_for_lack_of_one():
    events = [control(records.GAP), *(trade(time_s, 1 + time_s % 2) for time_s in range(80))]
    rows = run({"side": "side", "spread": "ema(spread, 5)"}, events)
    assert rows["flags"].tolist() == [AFTER_GAP] * 62 + [0] * 18


def test_lost_trades_leave_quotes_and_books_clean():
    gap = event(records.GAP, 1, flags=records.ONLY_TRADES)
    events = [*book_message(0, [(1, 1)], [(2, 1)], snapshot=True), gap]
    events += [level for time_s in (2, 3) for level in book_message(time_s, [(1, time_s)])]
    assert run({"x": "ema(depth(BID, 1), 9)", "y": "mid"}, events)["flags"].tolist() == [0, AFTER_GAP, 0]


def test_symbols_that_are_first_seen_after_a_gap_in_those_unseen_are_flagged_and_no_others():
    events = [trade(0, 1), control(records.GAP, slot=records.UNSEEN_INSTRUMENTS), trade(1, 1)]
    engine = new_engine(feature_set({"x": "vwap()"}), symbols=["AAA", "BBB"])
    assert not collect(engine, events)["flags"].any()
    later = [trade(2, 1, slot=1), trade(2, 1, slot=engine.instruments.slot("CCC"))]
    assert collect(engine, later)["flags"].tolist() == [AFTER_GAP | PARTIAL_SESSION] * 2


def test_a_book_is_stale_before_its_first_snapshot_and_what_read_it_is_in_doubt():
    events = [*book_message(0, [(1, 1)], [(3, 1)]), *book_message(1, [(1, 1)], [(2, 1)], snapshot=True)]
    events += [level for time_s in (2, 3) for level in book_message(time_s, [(1, time_s)])]
    rows = run({"mean": "sma(mid, 2)"}, events)
    assert rows["flags"].tolist() == [STALE_BOOK, AFTER_GAP, 0, 0]


def test_a_bar_that_overlaps_a_gap_is_flagged_with_the_windows_that_hold_it():
    events = [trade(5, 1), trade(65, 1), control(records.GAP), *(trade(s, 1) for s in range(130, 400, 60))]
    rows = run({"mean": "sma(volume, 2)"}, events, on="bar")
    assert rows["flags"].tolist() == [0, AFTER_GAP, AFTER_GAP, AFTER_GAP, 0, 0, 0]


def test_bars_that_a_stall_cost_are_flagged_when_their_trades_come_and_a_silence_flags_none():
    def flags(*middle):
        events = [trade(0.5, 1), *middle, *(trade(time_s + 0.5, 1) for time_s in range(8, 20))]
        return run({"x": "sma(volume, 2)"}, events, on="bar", bar="1s")["flags"].tolist()

    assert not any(flags(control(records.CLOCK, 7)))
    assert flags(control(records.CLOCK, 7), trade(1.5, 1)) == [0, AFTER_GAP] + [0] * 11
    assert flags(event(records.CLOCK, 7, slot=-1, flags=records.UNCONFIRMED)) == [AFTER_GAP] + [0] * 12
    assert not any(flags(trade(7, 1), trade(1.5, 1))), "a straggler misses its bar in any run"


@pytest.mark.parametrize(("formula", "is_remembered"), [("close", False), ("sma(price - close, 2)", True)])
def test_a_tick_that_sees_a_bar_which_a_stall_closed_early_is_flagged(formula, is_remembered):
    events = [trade(0.5, 1), control(records.CLOCK, 3.2), trade(2.5, 1), *(trade(s, 1) for s in range(4, 20))]
    flags = run({"x": formula}, events, bar="1s")["flags"]
    assert flags[1] == AFTER_GAP and flags[2] == is_remembered * AFTER_GAP and not flags[-4:].any()


def test_history_that_gets_ahead_of_a_stalled_stream_flags_the_bars_that_it_closes():
    history = bar(4, 1, length_s=1, slot=1, flags=records.WARM_UP)
    events = [trade(0.5, 1), history, trade(0.7, 1), *(trade(time_s + 0.5, 1) for time_s in range(5, 9))]
    rows = run({"x": "sma(volume, 2)"}, events, on="bar", bar="1s")
    assert rows["flags"].tolist() == [AFTER_GAP, AFTER_GAP, 0, 0, 0]


def test_other_symbols_back_filled_ticks_do_not_end_a_gap():
    gap = event(records.GAP, 0, detail=T0 + 30 * SECOND_NS)
    events = [trade(0, 1), gap, trade(1, 1, slot=1), trade(30, 1), trade(41, 1), trade(43, 1)]
    assert run({"x": "sum(size, '10s')"}, events)["flags"].tolist() == [0, 0, AFTER_GAP, AFTER_GAP, 0]


def test_a_whole_bar_from_before_a_gap_does_not_count_it_off_by_closing_after_it():
    events = [bar(0, 10), bar(60, 20), control(records.GAP), bar(180, 40), bar(240, 60), bar(300, 80)]
    rows = run({"x": "sma(close, 3)", "waits": "close['AAA']"}, events, on="bar")
    assert rows["x"][-2:].tolist() == [40, 60]
    assert rows["flags"][-2:].tolist() == [AFTER_GAP, 0]


def test_rows_that_come_while_a_gap_is_known_to_last_are_flagged():
    gap = event(records.GAP, 0, detail=T0 + 30 * SECOND_NS)
    events = [trade(0, 1), gap, trade(20, 1), trade(29, 1), trade(30, 1), trade(43, 1)]
    assert run({"x": "sum(size, '10s')"}, events)["flags"].tolist() == [0, *[AFTER_GAP] * 3, 0]


def test_a_conflated_row_whose_interval_a_gap_cuts_short_is_flagged():
    events = [trade(0, 1), control(records.GAP), trade(30, 2), trade(60, 2)]
    assert run({"x": "last"}, events, conflate="10s")["flags"].tolist() == [AFTER_GAP, AFTER_GAP, 0]


STAND_IN = records.STAND_IN | records.WARM_UP


def test_a_vendors_bars_make_good_a_bar_and_are_flagged_as_that():
    events = [trade(5, 10), event(records.GAP, 5, flags=records.STAND_IN)]
    events += [bar(20, 30, 700, 1, high=31, flags=STAND_IN), *(trade(s, 20) for s in range(40, 220, 50))]
    rows = run({"high": "high", "volume": "volume", "mean": "sma(close, 2)"}, events, on="bar")
    assert (rows["high"][0], rows["volume"][0]) == (31, 900)
    assert rows["flags"].tolist() == [AFTER_GAP | REPAIRED, REPAIRED, 0, 0]


def test_a_symbol_that_is_added_late_takes_the_bars_that_the_clock_has_passed():
    history = [bar(start_s, close, flags=STAND_IN) for start_s, close in [(0, 10), (60, 20)]]
    events = [
        trade(179, 1, slot=1),
        event(records.GAP, 179, flags=records.STAND_IN),
        *history,
        trade(190, 60),
    ]
    rows = run({"mean": "sma(close, 3)"}, events, on="bar")
    assert (rows["mean"][-1], rows["flags"][-1]) == (30, AFTER_GAP | REPAIRED)


def test_a_vendors_bar_that_is_too_long_repairs_nothing():
    events = [event(records.GAP, 0, flags=records.STAND_IN), bar(0, 30, flags=STAND_IN)]
    events += [trade(time_s, 1) for time_s in range(60, 66)]
    rows = run({"volume": "volume"}, events, on="bar", bar="1s")
    assert (rows["flags"] & AFTER_GAP).tolist() == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("has_own_history", [True, False])
def test_past_bars_that_are_too_long_step_nothing_and_are_flagged_as_missed(has_own_history):
    events = [bar(-10, 10, length_s=1, flags=records.WARM_UP)] * has_own_history
    events += [bar(-10, 50, length_s=2, flags=records.WARM_UP), trade(0, 20), trade(9, 20)]
    rows = run({"total": "accumulate(close)"}, events, on="bar", bar="1s")
    assert (rows["total"][-1], rows["flags"][-1]) == ((50, 0) if has_own_history else (40, PARTIAL_TOTAL))


def repair(from_s, until_s):
    return event(records.REPAIR, until_s, 20, 25, 5, nan, 300, detail=T0 + from_s * SECOND_NS)


SESSION = {"vwap": "vwap()", "high": "cummax(last, session())", "low": "cummin(last, session())"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_prompt", [True, False])
def test_a_repair_gives_a_session_what_it_lost(device, is_prompt):
    middle = [repair(0, 9), trade(10, 10)][:: 1 if is_prompt else -1]
    events = [trade(0, 10), control(records.GAP, slot=0), *middle, trade(11, 10), trade(DAY_S, 7)]
    rows = run(SESSION, events, device)
    assert [rows[name][2] for name in SESSION] == [15, 25, 5]
    assert rows["flags"][2:].tolist() == [REPAIRED, 0]


def test_a_repair_clears_neither_an_earlier_loss_nor_a_sum_that_it_cannot_know():
    gap = control(records.GAP, slot=0)
    events = [
        trade(0, 10),
        gap,
        trade(10, 10),
        trade(50, 10),
        gap,
        trade(60, 10),
        repair(50, 60),
        trade(61, 1),
    ]
    assert run(SESSION, events)["flags"][-1] == PARTIAL_SESSION | REPAIRED
    signed = run({"x": "accumulate(venue_side * size, session())"}, events[3:])
    assert signed["flags"][-1] == PARTIAL_SESSION


def test_an_operator_that_saved_state_lacks_is_in_doubt_and_the_others_are_not():
    features = feature_set({"x": "sma(last, 3)", "y": "cumsum(size)"})
    first, second = new_engine(features), new_engine(features)
    collect(first, [trade(0, 1)] * 3)
    saved = first.snapshot()
    del saved[next(f"doubts/{reach.key}" for reach in first.program.reaches if reach.amount == 3)]
    second.restore(saved)
    assert collect(second, [trade(1, 1), quote(1, 1, 2), trade(2, 1), trade(3, 1)])["flags"].tolist() == [
        1,
        1,
        1,
        0,
    ]


def test_a_lag_is_in_doubt_until_it_has_a_value_that_is_newer_than_all_that_were_lost():
    before = [trade(second, 10 + second) for second in range(10)]
    after = [trade(second, 50 + second) for second in (10.2, 20, 20.5, 22, 24, 30)]
    rows, twin = (
        run({"old": "lag(price, '3s')"}, [*before, middle, *after], on="trade")
        for middle in (control(records.GAP, 9), trade(10.5, 99))
    )
    assert list(rows["flags"][-6:]) == [AFTER_GAP] * 4 + [0] * 2
    np.testing.assert_array_equal(rows["old"][-2:], twin["old"][-2:])
