"""The classic indicators, against TA-Lib and against published worked examples."""

import csv
import re

import numpy as np
import pytest
import talib

from support.events import DEVICES, bars_of, run

random = np.random.default_rng(1)
CLOSE = 100 * np.exp(np.cumsum(random.normal(0, 0.01, 600)))
OPEN = CLOSE * (1 + random.normal(0, 0.004, 600))
HIGH = np.maximum(OPEN, CLOSE) * (1 + random.uniform(0, 0.01, 600))
LOW = np.minimum(OPEN, CLOSE) * (1 - random.uniform(0, 0.01, 600))
VOLUME = random.integers(100, 9000, 600).astype(float)
HLC = HIGH, LOW, CLOSE

MACD, BANDS = talib.MACD(CLOSE, 12, 26, 9), talib.BBANDS(CLOSE, 20, 2.5, 2.5)
# A formula, TA-Lib's values, and the power of the price's scale that they carry.
PEERS = [
    ("sma(close, 20)", talib.SMA(CLOSE, 20), 1),
    ("ema(close, 20)", talib.EMA(CLOSE, 20), 1),
    ("dema(close, 9)", talib.DEMA(CLOSE, 9), 1),
    ("tema(close, 9)", talib.TEMA(CLOSE, 9), 1),
    ("wma(close, 10)", talib.WMA(CLOSE, 10), 1),
    ("wma(close, 1)", CLOSE, 1),
    ("slope(close, 14)", talib.LINEARREG_SLOPE(CLOSE, 14), 1),
    ("macd(close).line", MACD[0], 1),
    ("macd(close, 12, 26, 9).signal", MACD[1], 1),
    ("macd(close, 26, 12, 9).hist", MACD[2], 1),
    ("bollinger(close, 20, 2.5).upper", BANDS[0], 1),
    ("bollinger(close).middle", BANDS[1], 1),
    ("bollinger(close, k=2.5).lower", BANDS[2], 1),
    ("std(close, 20)", talib.STDDEV(CLOSE, 20), 1),
    ("variance(close, 20)", talib.VAR(CLOSE, 20), 2),
    ("mean_deviation(close, 20)", talib.AVGDEV(CLOSE, 20), 1),
    ("corr(high, volume, 30)", talib.CORREL(HIGH, VOLUME, 30), 0),
    ("beta(returns(high), returns(low), 30)", talib.BETA(LOW, HIGH, 30), 0),
    ("rolling_sum(close, 7)", talib.SUM(CLOSE, 7), 1),
    ("rolling_max(close, 7)", talib.MAX(CLOSE, 7), 1),
    ("rolling_min(close, 2)", talib.MIN(CLOSE, 2), 1),
    ("donchian(20).upper", talib.MAX(HIGH, 20), 1),
    ("donchian(20).middle", talib.MIDPRICE(HIGH, LOW, 20), 1),
    ("keltner(20, 2, 10).lower", talib.EMA(CLOSE, 20) - 2 * talib.ATR(*HLC, 10), 1),
    ("diff(close, 10)", talib.MOM(CLOSE, 10), 1),
    ("returns(close, 3)", talib.ROCP(CLOSE, 3), 0),
    ("roc(close, 10)", talib.ROC(CLOSE, 10), 0),
    ("rsi(close, 14)", talib.RSI(CLOSE, 14), 0),
    ("100 * stochastic_rsi(close, 14)", talib.STOCHRSI(CLOSE, 14, 14, 1)[0], 0),
    ("stochastic(14, 3, 3).k", talib.STOCH(*HLC, 14, 3, 0, 3, 0)[0], 0),
    ("stochastic(5, 1, 3).d", talib.STOCHF(*HLC, 5, 3)[1], 0),
    ("williams_r(14)", talib.WILLR(*HLC, 14), 0),
    ("cci(20)", talib.CCI(*HLC, 20), 0),
    ("dmi(14).plus", talib.PLUS_DI(*HLC, 14), 0),
    ("dmi(14).minus", talib.MINUS_DI(*HLC, 14), 0),
    ("adx(14)", talib.ADX(*HLC, 14), 0),
    ("obv()", talib.OBV(CLOSE, VOLUME), 0),
    ("accumulation_distribution()", talib.AD(*HLC, VOLUME), 0),
    ("mfi(14)", talib.MFI(*HLC, VOLUME, 14), 0),
    ("typical_price", talib.TYPPRICE(*HLC), 1),
    ("true_range", talib.TRANGE(*HLC), 1),
    ("atr(14)", talib.ATR(*HLC, 14), 1),
    # Other series than the bar's own reach all the way down.
    ("adx(high, low, open, 5)", talib.ADX(HIGH, LOW, OPEN, 5), 0),
    ("keltner(5, 1, 5, close=open).upper", talib.EMA(OPEN, 5) + talib.ATR(HIGH, LOW, OPEN, 5), 1),
]
SCALES = (1.0, 1e-12, 1e12)


@pytest.mark.parametrize("device", DEVICES)
def test_indicators_equal_ta_libs_from_their_first_value_at_any_price_scale(device):
    markets = [bars_of(*(scale * prices for prices in (OPEN, *HLC)), VOLUME) for scale in SCALES]
    for slot, bars in enumerate(markets):
        bars["instrument"] = slot
    features = {f"x{index}": formula for index, (formula, _, _) in enumerate(PEERS)}
    rows = run(features, np.column_stack(markets).ravel(), device, on="bar")
    for index, (formula, expected, power) in enumerate(PEERS):
        for slot, scale in enumerate(SCALES):
            actual = rows[f"x{index}"][rows["instrument"] == slot] / scale**power
            np.testing.assert_allclose(actual, expected, 1e-9, 1e-11, err_msg=f"{formula} at {scale}")


@pytest.mark.parametrize("device", DEVICES)
def test_a_grid_gives_the_values_of_its_members_one_by_one(device):
    features = {
        "e": "ema(close, range(2, 300))",
        "s": "std(close, range(2, 300))",
        "m": "macd(close, [5, 8], [20, 30])",
    }
    features |= {
        "hi": "rolling_max(close, [3, 40])",
        "gap": "e - ema(open, range(2, 300))",
        "one": "e_20 - hi_3",
    }
    rows = run(features, bars_of(OPEN, *HLC, VOLUME), device, on="bar")
    expected = {"m_hist_8_20": talib.MACD(CLOSE, 8, 20, 9)[2], "m_line_5_30": talib.MACD(CLOSE, 5, 30, 9)[0]}
    expected |= {"hi_40": talib.MAX(CLOSE, 40), "one": talib.EMA(CLOSE, 20) - talib.MAX(CLOSE, 3)}
    for n in (5, 129, 130, 299):
        expected |= {f"e_{n}": talib.EMA(CLOSE, n), f"s_{n}": talib.STDDEV(CLOSE, n)}
        expected[f"gap_{n}"] = talib.EMA(CLOSE, n) - talib.EMA(OPEN, n)
    for name, values in expected.items():
        np.testing.assert_allclose(rows[name], values, 1e-9, 1e-11, err_msg=name)


def value_on_bars(formula, close, high=None, low=None, volume=None):
    high, low, volume = (close if column is None else column for column in (high, low, volume))
    return run({"x": formula}, bars_of(close, high, low, close, volume), on="bar")["x"]


@pytest.mark.parametrize(
    ("sheet", "column", "formula", "tolerance"),
    [
        ("accum", "ADLine", "accumulation_distribution()", 1e-3),
        ("bbands", "HighBand", "bollinger(close, 20, 2).upper", 1e-5),
        ("cci", "CCI", "cci(20)", 1e-3),
        ("mfi", "MFI", "mfi(14)", 1e-4),
        ("obv", "OBV", "obv()", 0),
        ("percentr", "Williams_%R", "williams_r(14)", 1e-5),
        ("roc", "ROC", "roc(close, 12)", 5e-3),
        ("soo", "SO", "stochastic(14, 1, 1).k", 1e-5),
        ("vwap", "vwap", "rolling_vwap(typical_price, volume, 14)", 1e-9),
        ("wma", "WMA", "wma(close, 9)", 1e-3),
    ],
)
def test_the_chart_schools_spreadsheets(real_data, sheet, column, formula, tolerance):
    """Its sheets for ADX, ATR, MACD and RSI are left out, as they seed their means unlike TA-Lib."""
    with (real_data / f"indicators/stockcharts/cs-{sheet}.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))

    def numbers(name, blank):
        return np.array([float(row[name] or blank) for row in table]) if name in table[0] else None

    inputs = {name.lower(): numbers(name, 0) for name in ("Close", "High", "Low", "Volume")}
    actual, expected = value_on_bars(formula, **inputs), numbers(column, "nan")
    both = ~np.isnan(actual + expected)
    assert both.sum() >= 8
    np.testing.assert_allclose(actual[both], expected[both], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("case", "inputs", "formulas", "tolerance"),
    [
        ("ad", "high low close volume", ["accumulation_distribution()"], 1e-2),
        (
            "bbands 5 2",
            "close",
            [f"bollinger(close, 5, 2).{band}" for band in ("lower", "middle", "upper")],
            1e-3,
        ),
        ("cci 5", "high low close", ["cci(5)"], 1e-3),
        ("mfi 14", "high low close volume", ["mfi(14)"], 1e-3),
        ("rsi 5", "close", ["rsi(close, 5)"], 1e-3),
        ("sma 5", "close", ["sma(close, 5)"], 1e-3),
        ("stddev 5", "close", ["std(close, 5)"], 1e-3),
        ("stoch 5 3 3", "high low close", ["stochastic(5, 3, 3).k", "stochastic(5, 3, 3).d"], 1e-3),
        ("willr 5", "high low close", ["williams_r(5)"], 1e-3),
        ("wma 5", "close", ["wma(close, 5)"], 1e-3),
        ("wilders 5", "close", ["wilder(close, 5)"], 1e-3),
    ],
)
def test_the_worked_cases_of_technical_analysis_from_a_to_z(real_data, case, inputs, formulas, tolerance):
    """Its directional indicators are left out, as they start a bar before TA-Lib's."""
    text = re.sub(r"#.*\n", "", (real_data / "indicators/tulip/atoz.txt").read_text())
    block = re.search(rf"^{case}\n((?:\{{.*\n?)+)", text, re.MULTILINE)[1]
    lines = [np.array(line.strip("{}; ").split(","), float) for line in block.splitlines()]
    columns = dict(zip(inputs.split(), lines, strict=False))
    for formula, expected in zip(formulas, lines[len(columns) :], strict=True):
        actual = value_on_bars(formula, **{"close": lines[0]} | columns)
        np.testing.assert_allclose(actual[-len(expected) :], expected, rtol=0, atol=tolerance)
