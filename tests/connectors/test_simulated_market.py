import json
from collections import Counter

import numpy as np
import pytest

from warptape.connectors.files.reading import blocks_of
from warptape.connectors.polygon.decoder import PolygonDecoder
from warptape.connectors.simulated_market.market import START_MS, SimulatedMarket
from warptape.connectors.simulated_market.schedule import Schedule
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ENDS_MESSAGE, LEVEL, QUOTE, STARTS_SNAPSHOT, TRADE
from warptape.stream.rejects import Rejects


def parsed(frames):
    return [event for frame in frames for event in json.loads(frame)]


def test_a_seed_gives_the_same_frames_however_they_are_asked_for():
    in_pieces = SimulatedMarket(100, seed=5)
    whole = SimulatedMarket(100, seed=5).frames(300)
    assert [frame for count in (1, 0, 99, 200) for frame in in_pieces.frames(count)] == whole
    assert SimulatedMarket(100, seed=6).frames(300) != whole
    assert {len(json.loads(frame)) for frame in whole} == {7}


@pytest.mark.parametrize("busiest_share", [0.04, 0.5])
def test_the_busiest_symbol_and_trades_have_their_shares(busiest_share):
    events = SimulatedMarket(busiest_share=busiest_share).events(400_000)
    counts = np.bincount(events["instrument"])
    assert counts.max() / len(events) == pytest.approx(busiest_share, rel=0.03)
    assert (events["kind"] == TRADE).mean() == pytest.approx(0.2, rel=0.02)
    for kind in (TRADE, QUOTE):
        assert len(np.unique(events["instrument"][events["kind"] == kind])) == 8000


def test_bursts_come_at_their_rate_in_the_middle_of_each_period():
    schedule = Schedule(rate=700, burst_rate=4900, period_s=4)
    seconds = SimulatedMarket(10, schedule=schedule).events(14_000)["ts"] // 10**9 - START_MS // 1000
    assert np.bincount(seconds).tolist() == [700, 700, 4900, 700] * 2


def test_stock_records_say_what_the_frames_say():
    market = SimulatedMarket(50)
    records, sent = market.events(14_000), parsed(SimulatedMarket(50).frames(2000))
    for record, event in zip(records, sent, strict=True):
        assert (market.symbols[record["instrument"]], record["ts"]) == (event["sym"], event["t"] * 10**6)
        if event["ev"] == "T":
            expected = [TRADE, event["p"], float(event.get("ds", event["s"])), 0, 0]
        else:
            expected = [QUOTE, *(event[key] or np.nan for key in ("bp", "bs", "ap", "as"))]
        assert np.array_equal([record["kind"], *record["values"][:4]], expected, equal_nan=True)


@pytest.mark.parametrize("name", ["stocks", "crypto"])
def test_records_are_what_the_decoder_makes_of_the_frames(name):
    market, rejects = SimulatedMarket(50, market=name), Rejects()
    records = market.events(7000)
    decoder = PolygonDecoder(market.instruments(), rejects)
    decoder.feed_lines(b"\n".join(SimulatedMarket(50, market=name).frames(1000)) + b"\n")
    decoded = np.concatenate([block.copy() for block in blocks_of(decoder)])
    assert rejects.counts() == {}
    for field in ("ts", "instrument", "kind", "side", "flags"):
        assert np.array_equal(records[field], decoded[field]), field
    is_used = np.arange(5) < np.where(records["kind"] == QUOTE, 4, 2)[:, None]
    assert np.array_equal(records["values"][is_used], decoded["values"][is_used], equal_nan=True)


def test_stocks_have_cent_quotes_and_the_vendors_quirks():
    events = parsed(SimulatedMarket(20).frames(3000))
    trades, quotes = ([event for event in events if event["ev"] == channel] for channel in "TQ")
    assert all(round(quote["ap"], 2) == quote["ap"] >= quote["bp"] for quote in quotes)
    assert any(quote["bp"] == quote["bs"] == 0 for quote in quotes)
    assert any(trade["s"] == 0 < float(trade["ds"]) for trade in trades)
    assert any(round(trade["p"], 2) != trade["p"] and trade["trfi"] for trade in trades)
    assert 0.4 < np.mean([37 in trade.get("c", []) for trade in trades]) < 0.7
    assert max(Counter((trade["sym"], trade["q"]) for trade in trades).values()) > 1
    assert len({trade["i"] for trade in trades}) == len(trades)


def test_crypto_books_are_snapshots_of_each_venue():
    market = SimulatedMarket(4, market="crypto")
    records, sent = market.events(700), parsed(SimulatedMarket(4, market="crypto").frames(100))
    assert {event["ev"] for event in sent} == {"XT", "XQ", "XL2"}
    books = [event for event in sent if event["ev"] == "XL2"]
    names = market.instruments().names
    for levels, book in zip(records[records["kind"] == LEVEL].reshape(-1, 20), books, strict=True):
        assert names[levels["instrument"][0]] == (book["pair"], str(book["x"]))
        assert levels["values"][levels["side"] == 1, :2].tolist() == book["b"]
        assert levels["values"][levels["side"] == -1, :2].tolist() == book["a"]
        assert levels["flags"][0] & STARTS_SNAPSHOT and levels["flags"][-1] & ENDS_MESSAGE


@pytest.mark.parametrize(
    "build",
    [
        lambda: SimulatedMarket(0),
        lambda: SimulatedMarket(market="bonds"),
        lambda: SimulatedMarket(busiest_share=2),
        lambda: Schedule(rate=float("nan")),
        lambda: Schedule(burst_s=10, period_s=5),
        lambda: Schedule(events_per_frame=0),
    ],
)
def test_settings_out_of_range_are_refused(build):
    with pytest.raises(WarptapeError):
        build()
