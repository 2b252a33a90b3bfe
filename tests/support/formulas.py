"""Random formulas, from a seeded generator."""

BY_SECTOR = "group('sector')"


def random_formula(rng, depth, smooth_only):
    """Rounding cannot tip a smooth formula, so it can be compared with other implementations."""

    def x():
        return random_formula(rng, depth - rng.choice([1, 1, 2]), smooth_only)

    source = rng.choice(["price", "size", "last", "bid", "ask", "mid", "bid_size", "close", "volume", "side"])
    if depth <= 0:
        return source
    count = rng.choice([1, 2, 3, 5, 40] if smooth_only else [1, 2, 5, 40, [2, 6], [3, 33]])
    n = rng.choice([count, count, "'500ms'", "'5s'"])
    forms = [
        lambda: f"({x()} {rng.choice('+-')} {x()})",
        lambda: f"({x()} / ask_size * 100)",
        lambda: f"where({source} > {rng.choice([0, 50, 300])}, {x()}, {rng.choice([x(), 'null', 1])})",
        lambda: f"fill_null({x()}, {rng.choice([x(), 0])})",
        lambda: f"max({x()}, {x()})",
        lambda: f"sample({x()}, {source})",
        lambda: f"latest({x()})",
        lambda: f"ema({x()}, {count})",
        lambda: f"{rng.choice(['sma', 'lag', 'rolling_sum', 'rolling_max'])}({x()}, {n})",
        lambda: f"{rng.choice(['sma', 'lag', 'rolling_sum', 'rolling_min'])}({x()}, {n})",
    ]
    if not smooth_only:
        forms += [
            lambda: f"{rng.choice(['zscore', 'wma', 'minmax', 'returns'])}({x()}, {n})",
            lambda: f"rsi({x()}, {count})",  # a timed one uses exp, whose last bit a z-score can magnify
            lambda: f"{rng.choice(['corr', 'beta'])}({x()}, {x()}, {n})",
            lambda: f"rolling_{rng.choice(['median', 'rank', 'argmax'])}({x()}, {rng.choice([n, 130])})",
            lambda: f"rolling_skew({source}, {rng.choice([5, 40, repr('5s')])})",
            lambda: f"{rng.choice(['std', 'rolling_max'])}({x()}, {n}, min_periods=1)",
            lambda: f"weighted_sum({x()}, [1, -2, 3]) + decayed_mean({x()}, {n})",
            lambda: f"cross_above({x()}, {x()})",
            lambda: f"{rng.choice(['rank', 'cross_zscore'])}(sample({x()}, close))",
            lambda: f"sample({x()}, close)['BBB']",
            lambda: f"({x()} - {rng.choice(['mid', 'size', f'sma(last, {n})'])}['{rng.choice('AB') * 3}'])",
            lambda: f"cross_mean(sample({x()}, close), by={rng.choice(['volume > 900', BY_SECTOR])})",
            lambda: f"({x()} * depth(BID, {count}) + time_of_day())",
            lambda: f"previous({x()}, {x()}, {rng.choice([1, 3])})",
            lambda: f"accumulate({x()}, counted(close))",
        ]
    return rng.choice(forms)()
