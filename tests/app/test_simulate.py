import asyncio
from contextlib import contextmanager

import pytest

from support.command import running, warptape
from support.feed_client import events_in, subscribed

SIMULATE = ["simulate", "--port", "0"]


@contextmanager
def simulating(*arguments):
    with running(*SIMULATE, *arguments) as process:
        yield f"ws://127.0.0.1:{int(process.stdout.readline())}"
        process.terminate()
        assert process.wait(60) == 0


async def first_events(url, topics):
    async with subscribed(url, topics) as client:
        assert set(await client.statuses()) == {"success"}
        return events_in([await client.frame()])


def test_it_prints_its_port_serves_both_markets_and_stops_cleanly():
    with simulating("--symbols", "5", "--rate", "500") as url:
        assert asyncio.run(first_events(f"{url}/stocks", "T.SPY"))[0]["sym"] == "SPY"
        assert asyncio.run(first_events(f"{url}/crypto", "XQ.BTC-USD"))[0]["pair"] == "BTC-USD"


def test_it_serves_a_recording(tmp_path):
    (tmp_path / "day.jsonl").write_text('[{"ev":"T","sym":"AAA","p":1.5,"s":1,"t":1773151200000}]\n')
    with simulating(tmp_path / "day.jsonl", "--speed", "2") as url:
        assert asyncio.run(first_events(f"{url}/stocks", "T.*"))[0]["p"] == 1.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["absent.jsonl"], "absent.jsonl"), (["--fault", "meteor"], "half-open"), (["--rate", "0"], "rate")],
)
def test_a_mistake_gets_one_message(arguments, cause):
    result = warptape(*SIMULATE, *arguments, status=1)
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1
