import asyncio
import gzip
import json
import time

import numpy as np
import pyarrow as pa
import pytest

from support.feed_client import events_in, subscribed
from warptape.connectors.simulated_market.market import SimulatedMarket
from warptape.kernels.errors import WarptapeError
from warptape.tools.simulator.recording_feed import RecordingFeed
from warptape.tools.simulator.server import Simulator

T0 = 1_773_151_200_000


@pytest.fixture(scope="module")
def frames():
    return SimulatedMarket(12).frames(400)


def trade(symbol, time_ms):
    return {"ev": "T", "sym": symbol, "p": 10.5, "s": 100, "t": time_ms}


def saved(path, frames):
    path.write_bytes(
        b"\n".join(frame if isinstance(frame, bytes) else json.dumps(frame).encode() for frame in frames)
    )
    return path


def streamed(paths, *topics, market="stocks", **options):
    async def scenario():
        async with (
            Simulator(RecordingFeed(paths, **options)) as simulator,
            subscribed(simulator.url(market), *topics) as client,
        ):
            return await client.frames_until_finished(simulator)

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text,
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"),
        gzip.compress,
        lambda text: pa.compress(text, "zstd", asbytes=True),
        lambda text: b"[" + text.replace(b"\n", b",") + b"]",
    ],
    ids=["plain", "windows", "gzip", "zstd", "array of frames"],
)
def test_frames_are_sent_byte_for_byte_once_all_subscriptions_are_in(tmp_path, frames, encode):
    (tmp_path / "day").write_bytes(encode(b"\n".join(frames)))
    assert streamed([tmp_path / "day"], "T.*", "AM.*", "Q.*", market="any/path") == frames


def test_an_indented_array_of_events_is_sent_as_frames(tmp_path, frames):
    (tmp_path / "day.json").write_text(json.dumps(events_in(frames), indent=2))
    assert events_in(streamed([tmp_path / "day.json"], "T.*,Q.*")) == events_in(frames)


def test_subscriptions_choose_events_by_channel_and_symbol(tmp_path, frames):
    path = saved(tmp_path / "day.jsonl", [json.loads(frame) for frame in frames])
    wanted = [event for event in events_in(frames) if event["ev"] == "T" or event["sym"] == "BRK.B"]
    assert events_in(streamed([path], "T.*, Q.BRK.B,Q.spy")) == wanted


def test_damage_is_passed_on_and_recorded_statuses_are_not(tmp_path):
    good, status = trade("AAA", T0), {"ev": "status", "status": "max_connections"}
    lines = [[status], [good, {"ev": "ZZ"}, 5, trade("BBB", T0)], b'[{"ev":"T","sym":"A\xff', [good]]
    sent = streamed([saved(tmp_path / "day.jsonl", lines)], "T.AAA")
    assert [json.loads(sent[0]), json.loads(sent[2])] == [[good, {"ev": "ZZ"}, 5], [good]]
    assert sent[1].decode() == '[{"ev":"T","sym":"A\ufffd'


def test_files_are_merged_by_time(tmp_path):
    first = saved(tmp_path / "a.jsonl", [[trade("AAA", T0 + step)] for step in (0, 20, 30)])
    second = saved(tmp_path / "b.jsonl", [[trade("BBB", T0 + step)] for step in (10, 40)])
    assert [event["t"] - T0 for event in events_in(streamed([first, second], "T.*"))] == [0, 10, 20, 30, 40]


def test_a_speed_keeps_the_recordings_pace_past_a_wild_time(tmp_path):
    times_ms = [T0, T0 + 2000, T0 + 10**11, T0 + 2000, T0 + 1500, T0 + 6000]
    feed = RecordingFeed(
        [saved(tmp_path / "day.jsonl", [[trade("AAA", time_ms)] for time_ms in times_ms])], 10
    )
    due_s = np.array(asyncio.run(feed.read(frozenset())).due_s)
    assert due_s - due_s[0] == pytest.approx([0, 0.2, 0.2, 0.2, 0.2, 0.6], abs=1e-5)

    start_s = time.time()
    assert len(streamed([tmp_path / "day.jsonl"], "T.*", speed=10)) == 6
    assert time.time() - start_s > 0.6


def test_a_recording_waits_for_a_slow_client_and_is_sent_only_once(tmp_path, frames):
    async def scenario():
        async with Simulator(RecordingFeed([saved(tmp_path / "day.jsonl", frames * 60)])) as simulator:
            async with subscribed(simulator.url(), "T.*,Q.*", max_queue=4) as client:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(simulator.finished(), 1.5)
                first = await client.frames_until_finished(simulator)
            async with subscribed(simulator.url(), "T.*,Q.*") as client:
                await asyncio.sleep(0.5)
                return first, await client.frames_so_far()

    assert asyncio.run(scenario()) == (frames * 60, [])


def test_a_flat_file_is_written_as_frames(tmp_path):
    (tmp_path / "trades.csv").write_text(
        "ticker,conditions,correction,exchange,id,participant_timestamp,price,sequence_number,sip_timestamp,size\n"
        f'AAA,"12,37",0,4,7001,{T0}000000,50.125,1,{T0}000456,0.25\n'
        f"AAA,,0,11,7002,{T0 + 5}000000,50.13,2,{T0 + 5}000000,100\n"
    )
    events = events_in(streamed([tmp_path / "trades.csv"], "T.AAA"))
    assert [[event[key] for key in ("sym", "p", "s", "c", "t")] for event in events] == [
        ["AAA", 50.125, 0.25, [12, 37], T0],
        ["AAA", 50.13, 100, [], T0 + 5],
    ]


@pytest.mark.parametrize("content", [None, b"", gzip.compress(b'[{"ev":"T"}]\n' * 100, mtime=0)[:30]])
def test_a_file_that_cannot_be_read_is_refused_at_once(tmp_path, content):
    if content is not None:
        (tmp_path / "day.jsonl").write_bytes(content)
    with pytest.raises(WarptapeError, match=r"day\.jsonl"):
        RecordingFeed([tmp_path / "day.jsonl"])
