"""What can be written, what it means, and what is said about mistakes."""

import numpy as np
import pytest

from support.events import SYMBOLS, ended, feature_set, new_engine, order, quote, random_market, run, trade
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.catalogue import catalogue
from warptape.kernels.features.compiler import compile_features
from warptape.kernels.features.spec import FeatureSet, OutputSpec


def schema_of(features, **settings):
    return compile_features(feature_set(features, **settings), {}).outputs[0].schema


def refusal(features, **settings):
    with pytest.raises(WarptapeError) as caught:
        schema_of(features, **settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("guess", "meaning"),
    [
        ("SMA(close, timeperiod=20)", "sma(close, 20)"),
        ("rolling_mean(close, window=20)", "sma(close, 20)"),
        ("atr(high, low, close, 14)", "atr()"),
        ("mfi(high, low, close, volume)", "mfi(14)"),
        ("stoch(high, low, close, 5, 3, 3).k", "stochastic(5).k"),
        ("bbands(close).upper", "sma(close, 20) + 2 * std(close, 20)"),
        ("obv(close, volume)", "obv"),
        ("vwap", "vwap(price, size)"),
        ("vwap('5m')", "rolling_vwap('5min')"),
        ("vwap(close, volume, 20)", "rolling_vwap(20, x=close, weight=volume)"),
        ("realized_volatility(mid, 9)", "realised_volatility(mid, 9)"),
        ("depth('bid', 5)", "depth(BID, 5)"),
        ("1 if 0 < spread < 2 and not side else 0", "where((0 < spread) & (spread < 2) & ~side, 1, 0)"),
        ("\n    gap = ask - bid  # in dollars\n    gap / mid\n", "spread / mid"),
    ],
)
def test_the_usual_spellings_mean_the_same(guess, meaning):
    assert schema_of({"x": guess}) == schema_of({"x": meaning}) != schema_of({"x": "mid"})


def test_grids_and_records_spread_into_named_columns():
    features = {
        "r": "ema(mid, range(10, 30, 10))",
        "b": "bollinger(mid, ['1s', '1m'], 2)",
        "k": "r * [1.5, 2]",
    }
    assert " ".join(schema_of(features).columns) == (
        "r_10 r_20 b_upper_1s b_upper_1m b_middle_1s b_middle_1m b_lower_1s b_lower_1m "
        "k_10_1.5 k_10_2 k_20_1.5 k_20_2"
    )


def test_features_use_features_and_functions_in_any_order():
    functions = {
        "band(x, k=2)": "{up: grow(x, k), down: grow(x, -k)}",
        "grow(x, by)": "x + by * spread",  # the input, although a feature has its name
        "sma(x, n=1)": "sma(x, n) + 1000",  # the built-in, within a function that takes its name
    }
    features = {
        "early": "b.up - b_down + spread",
        "b": "band(mid)",
        "spread": "100 * spread",
        "own": "sma(bid)",
    }
    for listed in (features, dict(reversed(features.items()))):
        rows = run(listed | {"three": "1 + 2"}, [quote(0, 10, 11)], functions=functions)
        names = ["early", "b_up", "b_down", "spread", "own", "three"]
        assert [rows[name][0] for name in names] == [104, 12.5, 8.5, 100, 1010, 3]


def test_a_side_is_the_venues_flag_else_the_quote_rule_else_the_tick_rule():
    events = [trade(0, 10), trade(1, 9), trade(2, 9), quote(3, 10.01, 10.03), trade(4, 10.01)]
    events += [trade(5, 10.02), trade(6, 10.03, side=-1), trade(7, 10.03), trade(8, 10.02)]
    assert run({"x": "side"}, events, on="trade")["x"].tolist() == [0, -1, -1, -1, 1, -1, 1, -1]


def test_a_sum_takes_each_value_once_when_its_period_is_another_series():
    events = [quote(0, 1, 2), trade(1, 5, 10), trade(2, 5, 20), quote(3, 1, 2), trade(4, 5, 1)]
    assert run({"x": "accumulate(size, counted(bid))"}, events)["x"][1:].tolist() == [10, 30, 30, 1]


def test_vpin_splits_trades_between_buckets_of_any_size():
    events = [trade(index, 1, 0.1, side=1 if index < 8 else -1) for index in range(10)]
    events += [trade(10, 1, 1.5, side=-1), trade(11, 1, 0.5, side=1), trade(12, 1, 1e18, side=1)]
    rows = run({"x": "vpin(1, 2)", "y": "bucket_imbalance(side, 2 * size, 2, 1)"}, events)
    np.testing.assert_allclose(rows["x"][9:], [np.nan, 0.8, 0.5, 1])
    np.testing.assert_allclose(rows["y"][8:], [np.nan, 0.6, 1, 0, 1], atol=1e-12)


def test_every_example_in_the_library_gives_values():
    entries = (entry for entry in catalogue() if not entry.is_talib)
    features = {f"x{index}": entry.example or entry.name for index, entry in enumerate(entries)}
    engine = new_engine(feature_set(features, bar="1s"), ("SPY", *SYMBOLS))
    later_days = [trade(86_400 * day, 50) for day in (1, 2, 3)]
    events = ended(
        [order(0, records.ADD, 1, 1, 50, 100, slot=5), *random_market(0, 3000).tolist(), *later_days]
    )
    has_value = np.any([np.isfinite(batch.rows[0].values).any(axis=0) for batch in engine.process(events)], 0)
    assert [features[name] for name in np.array(engine.schemas[0].columns)[~has_value]] == ["null"]


def test_a_record_is_taken_apart_by_place_and_a_list_is_read_only_where_it_is_chosen():
    features = {
        "named": "bollinger(price, 2).lower",
        "placed": "bollinger(price, 2)[2]",
        "unpacked": "upper, middle, lower = bollinger(price, 2); assert 2 > 1, 'never'; lower",
        "chosen": "[sma(price, 0), named][3 > 2]",
    }
    rows = run(features, [trade(0, 1), trade(1, 3)])
    assert [rows[name][-1] for name in features] == [0] * 4


def test_no_name_has_two_meanings():
    names = [name for entry in catalogue() for name in entry.names]
    assert {name for name in names if names.count(name) > 1} == {"vwap"}


@pytest.mark.parametrize(
    ("formula", "marked", "message"),
    [
        ("ema(prise, 20)", "prise", "'prise' is not an input or a feature; did you mean 'price'?"),
        ("ema(Close, 20)", "Close", "did you mean 'close'?"),
        ("1 + bolinger(mid)", "bolinger(mid)", "did you mean 'bollinger'?"),
        ("2 * ema(price)", "ema(price)", "missing a required argument: 'n'; call it as ema(x, n)"),
        ("ema(20, price)", "ema(20, price)", "call it as ema(x, n)"),
        ("rsi(14)", "rsi(14)", "needs a series that moves with events, such as price, mid or close"),
        ("atr(close, 14)", "atr(close, 14)", "give all of the series high, low, close, or none"),
        ("sma(mid, n=2, window=3)", "sma(mid, n=2, window=3)", "given twice"),
        ("sma(mid, 0)", "sma(mid, 0)", "a whole number from 1 to 1,000,000, not 0"),
        ("sma(mid, 2.5)", "sma(mid, 2.5)", "not 2.5"),
        ("sma(mid, 1e9)", "sma(mid, 1e9)", "not 1000000000"),
        ("sma(mid, null)", "sma(mid, null)", "not nan"),
        ("sma(mid, size)", "sma(mid, size)", "must be a constant"),
        ("sma(mid, '5 parsecs')", "'5 parsecs'", "write a number and ms, s, m, h, d or w"),
        ("sma(mid, '400d')", "sma(mid, '400d')", "from '1ms' to '366d'"),
        ("smooth(mid, 1, '1s')", "smooth(mid, 1, '1s')", "not a duration"),
        ("max(mid, '1s')", "max(mid, '1s')", "over a window, use rolling_max"),
        ("returns(close, -5)", "returns(close, -5)", "a feature cannot look ahead"),
        ("forward_return(close, 5)", "forward_return(close, 5)", "a feature cannot look ahead"),
        ("macd(mid).histogram", "macd(mid).histogram", "only .line, .signal, .hist; did you mean 'hist'?"),
        ("macd(mid) > 0", "macd(mid)", "choose one with .line, .signal, .hist"),
        ("macd(mid)[3]", "3", "from 0 to 2"),
        ("[bid, ask][size]", "size", "size must be a single whole number from 0 to 1"),
        ("a, b = macd(mid); a", "macd(mid)", "does not have 2 values"),
        ("assert [1, 2] > 1, 'too short'; mid", "[1, 2] > 1", "too short"),
        ("assert mid > 1, 'too low'; mid", "mid > 1", "only constants"),
        ("1 + ema", "ema", "ema is a function; call it as ema(x, n)"),
        ("mid()", "mid()", "it is an input"),
        ("np.log(mid)", "np.log(mid)", "as in log(x)"),
        ("mid.rolling(5).max()", "mid.rolling(5).max()", "as in rolling_max(x, 20)"),
        ("sma(mid, 3s)", "3", "a duration takes quotes"),
        ("!mid", "!", "write and, or and not"),
        ("sma(mid, n=2, n=3)", "sma(mid, n=2, n=3)", "given twice"),
        ("ewma_volatility(mid, 20)", "ewma_volatility(mid, 20)", "decay must be from 0 to 1"),
        ("close[1]", "close[1]", "for an earlier value, use lag"),
        ("(mid - close)['SPY']", "(mid - close)['SPY']", "sample(x, close)['SPY']"),
        ("rank(mid)", "rank(mid)", "sample(x, close)"),
        ("rank(close, 20)", "rank(close, 20)", "by is one series that numbers the groups"),
        ("rank(close, group('sectors'))", "group('sectors')", "no [groups.sectors]; did you mean 'sector'?"),
        ("group(close)", "group(close)", "takes a name in quotes"),
        ("mid ^ 2", "mid ^ 2", "write ** and not ^"),
        ("mid > 1 & size < 2", "mid > 1 & size < 2", "write (a > b) & (c < d)"),
        ("mid = 1", "mid = 1", "to compare, use =="),
        ("ema(mid, 20", "(", "was never closed"),
        ("depth(bid, 5)", "depth(bid, 5)", "BID or ASK"),
        ("ema(mid, [2, 2])", "[2, 2]", "repeats a value"),
        ("ema(mid, [2, '1s'])", "[2, '1s']", "cannot mix"),
        ("ema(mid, range(1, 10**15))", "range(1, 10**15)", "from 1 to 4,096 values"),
        ("range(99) * range(98)", "range(99) * range(98)", "multiply to 9,702 columns"),
        ("time_of_day_mean(size, '1s')", "time_of_day_mean(size, '1s')", "at most 10,080 slots"),
        ("1e999", "1e999", "not a finite number"),
        ("(lambda: 1)()", "(lambda: 1)()", "not part of the feature language"),
        ("x + 1", "x", "x depends on itself: x -> x"),
    ],
)
def test_a_mistake_is_pointed_at_and_explained(formula, marked, message):
    first_line, text, marks = refusal({"x": formula}).splitlines()
    assert first_line.startswith("feature x: ") and message in first_line
    assert text[marks.index("^") : len(marks)] == marked


DOUBLING = {f"f{depth}(x)": f"f{depth + 1}(x + 1) + f{depth + 1}(x * 2)" for depth in range(40)} | {
    "f40(x)": "x"
}


@pytest.mark.parametrize(
    ("features", "settings", "message"),
    [
        ({}, {}, "there are no features"),
        ({"x": " "}, {}, "the formula is empty"),
        ({"x": "'5s'"}, {}, "a duration is not a value"),
        ({"a b": "mid"}, {}, "a name has at most 64 letters"),
        ({"ts": "mid"}, {}, "rows already have a column called ts"),
        ({"e": "ema(mid, [2, 3])", "e_2": "mid"}, {}, "a column called e_2"),
        ({"a": "b", "b": "a"}, {}, "a -> b -> a"),
        ({"x": "f(mid)"}, {"functions": {"f(x)": "f(x)"}}, "f() -> f()"),
        ({"x": "f(mid)"}, {"functions": {"f(x)": "x + y"}}, "function f: 'y' is not an input"),
        ({"x": "f()"}, {"functions": {"f(x=nope)": "x"}}, "'nope' is not an input"),
        ({"x": "mid"}, {"functions": {"unused(x)": "x +"}}, "function unused: invalid syntax"),
        ({"x": "mid"}, {"functions": {"f": "1"}}, "as in 'momentum(x, n=10)'"),
        ({"x": "mid"}, {"functions": {"f(*series)": "1"}}, "as in 'momentum(x, n=10)'"),
        ({"x": "mid"}, {"functions": {"f(x)": "x", "f(x, y)": "y"}}, "defined twice"),
        ({"x": "mid"}, {"on": "bar", "conflate": "1s"}, "bars cannot be conflated"),
        ({"x": "market_open()"}, {"calendar": "Mars"}, "'Mars' is not known"),
        ({"x": "mid+" * 8000 + "1"}, {}, "at most 30,000 characters"),
        ({"x": "mid*" * 2000 + "1"}, {}, "nested too deeply"),
        ({"x": "(" * 4000 + "mid" + ")" * 4000}, {}, "too many nested parentheses"),
        ({"x": "f0(mid)"}, {"functions": DOUBLING}, "more than 10,000 ways"),
        ({"x": "rolling_max(mid, range(999000, 1000000))"}, {}, "the limit is 256 MB"),
        (dict.fromkeys("abcde", "mid + range(4096)"), {}, "more than 16,384 columns"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_the_cause(features, settings, message):
    assert message in refusal(features, **settings)


def test_a_mistake_names_its_output_where_there_are_several():
    outputs = OutputSpec({"x": "mid"}, "fast"), OutputSpec({"x": "mud"}, "slow")
    with pytest.raises(WarptapeError, match=r"^output slow: feature x: "):
        compile_features(FeatureSet(outputs), {})


def node_count(features):
    program = compile_features(feature_set(features), {})
    return len({node for phase in program.phases for task in phase.tasks for node in task.nodes})


def test_a_program_does_not_grow_with_its_grid_and_shares_common_work():
    assert node_count({"x": "zscore(mid, range(2, 1026))"}) == node_count({"x": "zscore(mid, [2, 3])"})
    assert node_count({"a": "bollinger(mid)", "b": "sma(mid, 20)"}) == node_count({"a": "bollinger(mid)"}) + 1


@pytest.mark.parametrize(("layout", "size"), [(records.EVENT, 72), (records.STEP, 64), (records.ROW, 56)])
def test_a_record_has_its_size_and_aligned_fields_without_padding(layout, size):
    assert layout.itemsize == size == sum(layout[name].itemsize for name in layout.names)
    assert all(offset % kind.base.itemsize == 0 for kind, offset in layout.fields.values())
