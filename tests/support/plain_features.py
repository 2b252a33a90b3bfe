"""The feature language again, slowly and from its definitions: every window is summed afresh.

It takes one symbol's trades and quotes in time order, with no grace. Python itself evaluates the formula.
"""

import operator
from itertools import groupby
from math import log, nan

import numpy as np

from warptape.kernels.features.spec import duration_ns
from warptape.kernels.records import ADDS_VOLUME, QUOTE, SETS_HIGH_LOW, SETS_LAST, TRADE

AMOUNTS = ("price", "size", "venue_side", "volume")


class Series:
    """For each step, whether it moves, and its latest value.

    `kinds` says whether ticks or bars move it. `own` has the steps of those whose own amounts it reads.
    """

    def __init__(self, moves, values, kinds=frozenset(), own=None):
        self.moves, self.values = moves, np.where(np.isfinite(values), values, nan)
        self.kinds, self.own = frozenset(kinds), own or {}
        self.from_bar = None


def from_bar(x):
    """As a bar's close sees it: ticks stand still."""
    if not isinstance(x, Series) or "tick" not in x.kinds:
        return x
    return x.from_bar if "bar" in x.kinds else Series(np.zeros_like(x.moves), x.values)


def two_sided(function):
    def call(*inputs):
        result = function(*inputs)
        if isinstance(result, Series) and len(result.kinds) == 2:
            result.from_bar = function(*map(from_bar, inputs))
        return result

    return call


def each(function):
    @two_sided
    def apply(*inputs):
        series = [x for x in inputs if isinstance(x, Series)]
        with np.errstate(all="ignore"):
            values = function(*(getattr(x, "values", x) for x in inputs))
        if not series:
            return float(values)
        own = {kind: steps for x in series for kind, steps in x.own.items()}
        return Series(np.any([x.moves for x in series], axis=0), values, kinds_of(series), own)

    return apply


def kinds_of(series):
    return frozenset().union(*(x.kinds for x in series))


def on_own_clock(*series):
    own = {kind: steps for x in series for kind, steps in x.own.items()}
    if not own:
        return series
    kind = "tick" if "tick" in own else "bar"
    series = series if kind == "tick" else map(from_bar, series)
    return [Series(x.moves & own[kind], x.values, {kind}, {kind: own[kind]}) for x in series]


def above(x, y):
    return np.where(np.isnan(x + y), nan, x - y > 1e-9 * np.maximum(abs(x), abs(y)))


for name in ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod"):
    setattr(Series, f"__{name}__", each(getattr(operator, name)))
    setattr(Series, f"__r{name}__", each(lambda y, x, name=name: getattr(operator, name)(x, y)))
Series.__neg__, Series.__gt__ = each(operator.neg), each(above)
Series.__lt__, Series.__ge__ = (lambda x, y: each(above)(y, x)), (lambda x, y: 1 - (x < y))
Series.__le__ = lambda x, y: 1 - (x > y)
Series.__and__, Series.__or__, Series.__invert__ = each(np.minimum), each(np.maximum), (lambda x: 1 - x)


def held(moves, values, kinds, own=None):
    return Series(moves, np.append(nan, values)[np.cumsum(moves)], kinds, own)


def steps_of(*series):
    return np.any([x.moves for x in series], axis=0) & ~np.isnan(sum(x.values for x in series))


def scan(function, *series):
    """`function` takes all the values on which the series step, and gives a result for each."""
    series = on_own_clock(*series)
    steps = steps_of(*series)
    with np.errstate(all="ignore"):
        return held(steps, list(function(*(x.values[steps] for x in series))), kinds_of(series))


def smoothed(values, n, weight):
    mean = nan
    for count, value in enumerate(values, 1):
        mean = np.mean(values[:n]) if count == n else mean + weight * (value - mean)
        yield mean


def centred(values):
    return values - values[0] - np.mean(values - values[0])


def tick_rule(prices):
    side = 0
    for change in np.diff(prices, prepend=prices[:1]):
        yield (side := np.sign(change) or side)


def vpin_of(sides, sizes, bucket, n):
    """Share by share."""
    shares = np.repeat(sides, sizes.astype(int))
    buckets = abs(shares[: len(shares) // bucket * bucket].reshape(-1, bucket).sum(axis=1)) / bucket
    return [
        buckets[full - n : full].mean() if full >= n else nan
        for full in np.cumsum(sizes, dtype=int) // bucket
    ]


def steps_with_bars(events, bar_ns):
    for interval, members in groupby(events, lambda event: event["ts"] // bar_ns):
        trades = []
        for event in members:
            trades += [(*event["values"][:2], event["flags"])] * int(event["kind"] == TRADE)
            yield event["ts"], event["kind"], event["flags"], event["side"], *event["values"]
        if lasts := [price for price, _, flags in trades if flags & SETS_LAST]:
            prices = [price for price, _, flags in trades if flags & (SETS_LAST | SETS_HIGH_LOW)]
            volume = sum(size for _, size, flags in trades if flags & ADDS_VOLUME)
            yield (interval + 1) * bar_ns, 0, 0, 0, lasts[0], max(prices), min(prices), lasts[-1], volume


class Plain:
    def __init__(self, events, bar):
        ts, kinds, flags, sides, *values = map(
            np.array, zip(*steps_with_bars(events, duration_ns(bar)), strict=True)
        )
        self.ts = ts
        self.instants = ts - (kinds == 0)  # a bar's windows end just before it does
        self.rows = {"event": kinds != 0, "trade": kinds == TRADE, "quote": kinds == QUOTE, "bar": kinds == 0}

        def inputs(moves, kind, names, columns=values):
            return {
                name: held(moves, column[moves], {kind}, {kind: moves} if name in AMOUNTS else None)
                for name, column in zip(names.split(), columns, strict=False)
            }

        self.names = {
            **inputs(flags & ADDS_VOLUME != 0, "tick", "price size venue_side", [*values[:2], sides]),
            **inputs(flags & SETS_LAST != 0, "tick", "last"),
            **inputs(kinds == QUOTE, "tick", "bid bid_size ask ask_size"),
            **inputs(kinds == 0, "bar", "open high low close volume"),
        }
        functions = self._functions(**self.names)
        self.names |= {name: two_sided(x) if callable(x) else x for name, x in functions.items()}

    def column(self, formula, on):
        x = eval(formula, self.names)
        return (from_bar(x) if on == "bar" else x).values[self.rows[on]]

    def window(self, function, n, *series, empty=nan):
        if isinstance(n, int):
            return scan(
                lambda *xs: (
                    function(*(x[end - n : end] for x in xs)) if end >= n else nan
                    for end in range(1, len(xs[0]) + 1)
                ),
                *series,
            )
        series = on_own_clock(*series)
        steps = steps_of(*series)
        columns, ends = [x.values[steps] for x in series], np.cumsum(steps)
        starts = np.searchsorted(self.instants[steps], self.instants - duration_ns(n), "right")
        with np.errstate(all="ignore"):
            values = [
                function(*(column[start:end] for column in columns)) if start < end else empty if end else nan
                for start, end in zip(starts, ends, strict=True)
            ]
        return Series(steps, np.array(values), kinds_of(series))

    def lag(self, x, n=1):
        (x,) = on_own_clock(x)
        if isinstance(n, int):
            lagged = self.window(lambda xs: xs[0], n + 1, x)
            return Series(lagged.moves, lagged.values, x.kinds, x.own)
        steps = steps_of(x)
        places = np.searchsorted(self.instants[steps], self.instants - duration_ns(n), "right")
        return Series(steps, np.append(nan, x.values[steps])[places], x.kinds, x.own)

    def ema(self, x, n):
        (x,) = on_own_clock(x)
        if isinstance(n, int):
            return scan(lambda xs: smoothed(xs, n, 2 / (n + 1)), x)

        def decayed(values):
            mean, times = values[0], self.ts[steps_of(x)]
            for value, gap_ns in zip(values, np.diff(times, prepend=times[0]), strict=True):
                yield (mean := value + (mean - value) * np.exp(-gap_ns / duration_ns(n)))

        return scan(decayed, x)

    def _functions(
        self, price, size, venue_side, bid, ask, bid_size, ask_size, open, high, low, close, volume, last
    ):
        window, lag, ema = self.window, self.lag, self.ema
        mid = (bid + ask) / 2
        where = each(lambda condition, x, y: np.where(np.isnan(condition), nan, np.where(condition, x, y)))
        fill_null, ln = each(lambda x, y: np.where(np.isnan(x), y, x)), each(np.log)

        def over(function, **options):
            return lambda *arguments: window(function, arguments[-1], *arguments[:-1], **options)

        def sample(x, on):
            x = x if "tick" in on.kinds else from_bar(x)
            own = {
                kind: steps
                for kind, steps in x.own.items()
                if on.kinds == {kind} and (steps >= on.moves).all()
            }
            return held(on.moves, x.values[on.moves], on.kinds, own)

        def latest(x):
            return x if any(x is amount for amount in (price, size, volume)) else scan(list, x)

        def log_returns(x, n=1):
            return ln(latest(x) / lag(x, n))

        def outlier(x, n, k):
            error = latest(x) - lag(ema(x, n))
            return each(abs)(error) > k * lag(ema(error**2, n)) ** 0.5

        def flows(b, b_size, a, a_size):
            yield nan
            for now in range(1, len(b)):
                bought = b_size[now] - b_size[now - 1] if b[now] == b[now - 1] else b_size[now]
                sold = a_size[now] - a_size[now - 1] if a[now] == a[now - 1] else a_size[now]
                yield (bought if b[now] >= b[now - 1] else -b_size[now - 1]) - (
                    sold if a[now] <= a[now - 1] else -a_size[now - 1]
                )

        by_quote = sample(fill_null((price > mid) - (price < mid), 0), price)
        side = where(venue_side, venue_side, where(by_quote, by_quote, scan(tick_rule, price)))
        total, mean = over(np.sum, empty=0), over(lambda x: x[0] + np.mean(x - x[0]))
        beta = over(lambda x, y: centred(x) @ centred(y) / (centred(y) @ centred(y)))
        std = over(lambda x: np.mean(centred(x) ** 2) ** 0.5)
        return {
            "null": nan,
            "pi": np.pi,
            "mid": mid,
            "spread": ask - bid,
            "microprice": bid + (ask - bid) * bid_size / (bid_size + ask_size),
            "imbalance": 2 * bid_size / (bid_size + ask_size) - 1,
            "side": side,
            **{
                name: each(getattr(np, name))
                for name in ("abs", "floor", "ceil", "sqrt", "log", "exp", "sin", "cos")
            },
            **{name: each(getattr(np, name)) for name in ("tanh", "sign", "round", "clip")},
            "max": each(np.maximum),
            "min": each(np.minimum),
            "where": where,
            "fill_null": fill_null,
            "is_null": each(np.isnan),
            "when": each(lambda ready, x: x + 0 * ready),
            "sample": sample,
            "latest": latest,
            "lag": lag,
            "ema": ema,
            "smooth": lambda x, n, weight: scan(lambda xs: smoothed(xs, n, weight), x),
            "wilder": lambda x, n: scan(lambda xs: smoothed(xs, n, 1 / n), x),
            "counted": lambda x: scan(lambda xs: range(1, len(xs) + 1), x),
            "skip": lambda x, n: scan(lambda xs: [nan] * n + list(xs[n:]), x),
            "elapsed": lambda x: scan(lambda _: [nan, *np.diff(self.ts[steps_of(x)]) / 1e9], x),
            "accumulate": lambda x: scan(np.cumsum, x),
            "running_max": lambda x: scan(np.maximum.accumulate, x),
            "running_min": lambda x: scan(np.minimum.accumulate, x),
            "diff": lambda x, n=1: latest(x) - lag(x, n),
            "returns": lambda x, n=1: latest(x) / lag(x, n) - 1,
            "log_returns": log_returns,
            "cross_above": lambda x, y: window(lambda up: up[1] > up[0], 2, x > y),
            "cross_below": lambda x, y: window(lambda down: down[1] > down[0], 2, x < y),
            "rolling_sum": total,
            "rolling_count": over(len, empty=0),
            "rolling_max": over(np.max),
            "rolling_min": over(np.min),
            "sma": mean,
            "std": std,
            "variance": over(lambda x: np.mean(centred(x) ** 2)),
            "wma": over(lambda x: np.average(x, weights=np.arange(1, len(x) + 1))),
            "slope": over(lambda x: centred(x) @ (t := centred(np.arange(len(x)))) / (t @ t)),
            "cov": over(lambda x, y: np.mean(centred(x) * centred(y))),
            "corr": over(
                lambda x, y: centred(x) @ centred(y) / np.linalg.norm(centred(x)) / np.linalg.norm(centred(y))
            ),
            "beta": beta,
            "zscore": over(lambda x: centred(x)[-1] / np.mean(centred(x) ** 2) ** 0.5),
            "minmax": over(lambda x: (x[-1] - x.min()) / np.ptp(x)),
            "outlier": outlier,
            "filter_outliers": lambda x, n, k: where(fill_null(outlier(x, n, k), 0), lag(ema(x, n)), x),
            "vwap": lambda: scan(lambda p, s: np.cumsum(p * s) / np.cumsum(s), price, size),
            "rolling_vwap": lambda n: window(lambda p, s: np.average(p, weights=s), n, price, size),
            "ewma_volatility": lambda x, decay: (
                scan(lambda rs: smoothed(rs**2, 1, 1 - decay), log_returns(x)) ** 0.5
            ),
            "realised_volatility": lambda x, n: window(np.linalg.norm, n, log_returns(x), empty=0),
            "parkinson": lambda n: (mean(ln(high / low) ** 2, n) / log(16)) ** 0.5,
            "garman_klass": lambda n: (
                mean(ln(high / low) ** 2 / 2 - (log(4) - 1) * ln(close / open) ** 2, n) ** 0.5
            ),
            "order_flow_imbalance": lambda n: total(scan(flows, bid, bid_size, ask, ask_size), n),
            "effective_spread": lambda: sample(2 * each(abs)(price - mid), price),
            "trade_rate": lambda n: window(len, n, price, empty=0) * 1e9 / duration_ns(n),
            "kyle_lambda": lambda n: beta(price - lag(price), side * size, n),
            "amihud": lambda n: mean(each(abs)(close / lag(close) - 1) / close / volume, n),
            "vpin": lambda bucket, n: scan(lambda sides, sizes: vpin_of(sides, sizes, bucket, n), side, size),
        }
