import asyncio
import time
from collections import defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from polygon import RESTClient, WebSocketClient
from polygon.exceptions import BadResponse
from polygon.websocket.models import EquityQuote, EquityTrade

from support.feed_client import events_in, subscribed
from warptape.connectors.simulated_market.market import SimulatedMarket
from warptape.connectors.simulated_market.schedule import Schedule
from warptape.kernels.errors import WarptapeError
from warptape.tools.simulator.faults import Faults
from warptape.tools.simulator.market_feed import MarketFeed
from warptape.tools.simulator.server import Simulator


def small_market(market="stocks"):
    return SimulatedMarket(12, market=market, schedule=Schedule(rate=2800))


def simulator_of(seconds, market="stocks", key=None, **faults):
    feed = MarketFeed(small_market(market), seconds=seconds, faults=Faults(**faults))
    return Simulator(feed, key=key, faults=Faults(**faults))


def timeless(events):
    return [{key: event[key] for key in event.keys() - {"t", "pt", "trft"}} for event in events]


async def streamed(simulator, topics):
    async with subscribed(simulator.url(), topics) as client:
        return events_in(await client.frames_until_finished(simulator))


async def fetched(simulator, fetch, key="any"):
    client = RESTClient(key, base=simulator.rest_url, retries=0)
    return await asyncio.to_thread(lambda: list(fetch(client)))


def test_the_official_client_streams_the_seeded_market():
    async def scenario():
        async with simulator_of(seconds=0.5) as simulator:
            client = WebSocketClient(
                "any", f"127.0.0.1:{simulator.port}", secure=False, subscriptions=["T.*", "Q.*"]
            )
            messages = []

            async def handle(batch):
                messages.extend(batch)
                if len(messages) == 1400:
                    await client.close()

            await asyncio.wait_for(client.connect(handle), 60)
            return messages

    for message, event in zip(asyncio.run(scenario()), events_in(small_market().frames(200)), strict=True):
        assert (type(message), message.symbol) == (
            {"T": EquityTrade, "Q": EquityQuote}[event["ev"]],
            event["sym"],
        )
        assert (message.price if event["ev"] == "T" else message.ask_price) == event.get("p", event.get("ap"))


def test_only_what_is_subscribed_is_sent_and_never_before_its_time():
    async def scenario():
        async with simulator_of(seconds=1) as simulator:
            return await streamed(simulator, "T.*,Q.BRK.B,Q.NOSUCH"), time.time()

    events, now_s = asyncio.run(scenario())
    whole = events_in(small_market().frames(400))
    assert timeless(events) == timeless(
        event for event in whole if event["ev"] == "T" or event["sym"] == "BRK.B"
    )
    assert 900 < events[-1]["t"] - events[0]["t"] < 1000
    assert events[-1]["t"] <= now_s * 1000


def test_each_market_has_its_path():
    async def scenario():
        crypto = MarketFeed(small_market("crypto"), seconds=0.2)
        async with (
            Simulator(MarketFeed(small_market()), crypto=crypto) as simulator,
            subscribed(simulator.url("crypto"), "XT.*,XL2.X:BTC-USD") as client,
        ):
            return events_in(await client.frames_until_finished(simulator))

    events = asyncio.run(scenario())
    assert {event["ev"] for event in events} == {"XT", "XL2"}
    assert {event["pair"] for event in events if event["ev"] == "XL2"} == {"BTC-USD"}


def test_streamed_and_fetched_bars_are_those_of_the_streamed_trades():
    async def scenario():
        async with simulator_of(seconds=4.1) as simulator:
            events = await streamed(simulator, "T.*,A.*")
            span = (events[0]["t"] - 5000, int(time.time() * 1000))
            return events, await fetched(
                simulator, lambda rest: rest.list_aggs("SPY", 1, "second", *span, limit=2)
            )

    events, fetched_bars = asyncio.run(scenario())
    trades = defaultdict(list)
    for trade in (event for event in events if event["ev"] == "T"):
        trades[trade["sym"], trade["t"] // 1000 * 1000].append(trade)
    bars = [event for event in events if event["ev"] == "A"]
    whole_bars = [bar for bar in bars if bar["s"] > min(start for _, start in trades)]
    assert len(whole_bars) >= 12
    for bar in whole_bars:
        own = trades[bar["sym"], bar["s"]]
        ranging = [trade for trade in own if 37 not in trade.get("c", [])]
        prices = [trade["p"] for trade in ranging]
        lasts = [trade["p"] for trade in ranging if 32 not in trade.get("c", [])]
        assert [bar[key] for key in "ohlc"] == [lasts[0], max(prices), min(prices), lasts[-1]]
        assert float(bar["dv"]) == pytest.approx(sum(float(trade.get("ds", trade["s"])) for trade in own))

    by_start = {bar.timestamp: (bar.open, bar.high, bar.low, bar.close, bar.volume) for bar in fetched_bars}
    assert list(by_start) == list(range(min(by_start), max(by_start) + 1, 1000))
    for bar in (bar for bar in bars if bar["sym"] == "SPY"):
        assert by_start[bar["s"]] == (*(bar[key] for key in "ohlc"), float(bar["dv"]))


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_rest_pages_hold_the_ticks_that_were_streamed(order):
    async def scenario():
        async with simulator_of(seconds=1, page_size=9) as simulator:
            events = await streamed(simulator, "T.SPY,Q.SPY")
            asked = {
                "timestamp_gte": events[0]["t"] * 10**6,
                "timestamp_lte": events[-1]["t"] * 10**6,
                "order": order,
            }
            trades = await fetched(simulator, lambda rest: rest.list_trades("SPY", **asked))
            return events, trades, await fetched(simulator, lambda rest: rest.list_quotes("SPY", **asked))

    events, trades, quotes = asyncio.run(scenario())
    events = events if order == "asc" else events[::-1]
    assert len(trades) > 20
    assert [(t.id, t.exchange, t.trf_id, t.price, t.size, t.conditions, t.sip_timestamp) for t in trades] == [
        (e["i"], e["x"], e.get("trfi"), e["p"], e["s"], e.get("c"), e["t"] * 10**6)
        for e in events
        if e["ev"] == "T"
    ]
    assert [(q.bid_price, q.bid_size, q.ask_price, q.ask_size) for q in quotes] == [
        (e["bp"], e["bs"], e["ap"], e["as"]) for e in events if e["ev"] == "Q"
    ]


def test_history_reaches_back_for_warm_up_newest_first():
    async def scenario():
        async with simulator_of(seconds=1, market="crypto", page_size=7) as simulator:
            now_ms = int(time.time() * 1000)
            span = (now_ms - 30 * 60_000, now_ms)
            known = await fetched(
                simulator, lambda rest: rest.list_aggs("X:BTCUSD", 1, "minute", *span, sort="desc")
            )
            return known, await fetched(simulator, lambda rest: rest.list_aggs("X:NOUSD", 1, "minute", *span))

    bars, unknown = asyncio.run(scenario())
    assert [bar.timestamp for bar in bars] == [bars[0].timestamp - 60_000 * back for back in range(len(bars))]
    assert len(bars) >= 30
    assert unknown == []


def test_unadjusted_bars_from_before_a_split_are_on_the_old_scale():
    def bars(adjusted):
        span = (0, int(time.time() * 1000))
        return lambda rest: rest.list_aggs("AAPL", 1, "hour", *span, adjusted=adjusted)

    async def scenario():
        faults = Faults(split=("AAPL",))
        feed = MarketFeed(SimulatedMarket(12, schedule=Schedule(rate=20, period_s=3600)), seconds=0)
        async with Simulator(feed, faults=faults) as simulator:
            fetches = (bars(True), bars(False), lambda rest: rest.list_splits())
            return [await fetched(simulator, fetch) for fetch in fetches]

    adjusted, unadjusted, (split,) = asyncio.run(scenario())
    assert (split.ticker, split.split_from, split.split_to) == ("AAPL", 1, 4)
    midnight = datetime.fromisoformat(split.execution_date).replace(tzinfo=ZoneInfo("America/New_York"))
    ratios = [4 if bar.timestamp < midnight.timestamp() * 1000 else 1 for bar in adjusted]
    assert len(ratios) >= 24
    assert [old.close / new.close for old, new in zip(unadjusted, adjusted, strict=True)] == ratios


def test_rest_refuses_a_wrong_key_a_bad_request_and_too_many_requests():
    def latest(rest):
        return [next(rest.list_trades("SPY", limit=1))]

    async def scenario():
        async with simulator_of(seconds=1, key="right", rest_limit=2, rest_window=3600) as simulator:
            with pytest.raises(BadResponse, match="Unknown API Key"):
                await fetched(simulator, latest, key="wrong")
            with pytest.raises(BadResponse, match="Could not use the request"):
                await fetched(simulator, lambda rest: rest.list_trades("SPY", timestamp="soon"), key="right")
            assert await fetched(simulator, latest, key="right")
            with pytest.raises(Exception, match="429"):
                await fetched(simulator, latest, key="right")

    asyncio.run(scenario())


def test_a_delayed_and_lagging_market_is_behind_the_clock():
    async def scenario():
        async with simulator_of(seconds=0.5, delay=900, lag=0.5) as simulator:
            return time.time(), await streamed(simulator, "Q.*"), time.time()

    before_s, events, after_s = asyncio.run(scenario())
    assert before_s <= events[0]["t"] / 1000 + 900 <= after_s - 0.95


def test_the_market_goes_on_while_a_client_is_away():
    async def scenario():
        async with simulator_of(seconds=600, strikes={"drop": 100}) as simulator:
            visits = []
            for _ in range(2):
                async with subscribed(simulator.url(), "Q.*") as client:
                    visits.append(events_in(await client.frames_until_closed()))
                await asyncio.sleep(1)
            return visits

    first, second = asyncio.run(scenario())
    assert second[0]["t"] - first[-1]["t"] > 200


def test_a_port_that_is_taken_is_named():
    async def scenario():
        async with simulator_of(1) as first, Simulator(MarketFeed(small_market()), port=first.port):
            pass

    with pytest.raises(WarptapeError, match=r"cannot listen on 127.0.0.1:\d+: Address already in use"):
        asyncio.run(scenario())
