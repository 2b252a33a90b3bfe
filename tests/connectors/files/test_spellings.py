"""Tables as people save them give the right values, or a message. Never a wrong value."""

import random

import pytest

from support.files import SECOND, T0, read, write
from warptape.connectors.files.tables import delimited
from warptape.kernels.errors import WarptapeError

CLEAN = "symbol,time,price,size\nAAA,2026-03-10 14:00:00,1050.25,1200\nNA,2026-03-13 14:00:00,20.5,7\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes and spaces": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "a space before a first quote": CLEAN.replace("AAA", ' "AAA"'),
    "spaces before a quote": CLEAN.replace("20.5", '  "20.5"'),
    "a quoted title": f'"Trades, symbol, time, price, size, side"\n{CLEAN}',
    "a block of empty rows": CLEAN.replace("\nAAA", f"\n{' ' * 999}" * 2200 + "\nAAA"),
    "capitals": CLEAN.replace("symbol,time,price", "<TICKER>,Date Time,PRICE"),
    "titles": f"sep=;\nTrades, by time\n\n{SEMICOLONS}",
    "empty rows": CLEAN.replace("\nNA", "\n\n  \n,,,\nNA") + ",,,\n\n",
    "trailing separators": CLEAN.replace("0\n", "0,\n"),
    "unnamed columns": "," + CLEAN.replace("\n", ",\n,")[:-1],
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1050", "1.050").replace("1200", "1.200"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1050", "1\xa0050"),
    "thousands commas": CLEAN.replace("1050.25", '"$1,050.25"').replace("1200", '"1,200"'),
    "exponents": CLEAN.replace("1200", "1.2E+03"),
    "day first": CLEAN.replace("2026-03-10", "10/03/2026").replace("2026-03-13", "13/03/2026"),
    "month first": CLEAN.replace("2026-03-10", "3/10/2026").replace("2026-03-13", "3/13/2026"),
    "grouped epochs": SEMICOLONS.replace("2026-03-10 14:00:00", "1,773,151,200,000").replace(
        "2026-03-13 14:00:00", "1.773.410.400"
    ),
    "date and time apart": CLEAN.replace("time", "date,time").replace(" 14", ",14"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_saved_another_way_gives_the_same_events(tmp_path, way):
    (path := tmp_path / "a.csv").write_bytes(SAVED[way].encode())
    result = read(path)
    assert (result.symbols, result.seconds) == (["AAA", "NA"], [0, 3 * 86_400])
    assert (result.values(0), result.values(1), result.rejected) == ([1050.25, 20.5], [1200, 7], {})


def read_times(tmp_path, *times, **options):
    return read(
        write(tmp_path / "a", "symbol;time;price;size", *(f"A;{time};1;1" for time in times)), **options
    )


@pytest.mark.parametrize(
    ("written", "after_t0_ns"),
    [
        ("1773151200", 0),
        ("1773151200123", 123_000_000),
        ("1773151200123456", 123_456_000),
        ("1773151200123456789", 123_456_789),
        ("1773151200.123456789", 123_456_789),
        ("1773151200123.0", 123_000_000),
        ("1.773151200123e12", 123_000_000),
        ("2026-03-10T14:00:00.123456789Z", 123_456_789),
        ("2026-03-10 10:00:00-04:00", 0),
        ("2026-03-10 19:30:00.5 +0530", 500_000_000),
        ("2026-03-10 09:03:58-04:56:02", 0),
        ("2026/3/10 14:00 UTC", 0),
        ("10.03.2026 14:00:00,25", 250_000_000),
        ("10 Mar 2026 2:00 PM", 0),
        ("2026-03-10 0200PM", 0),
        ("2026-03-10 00:30 PM", -90 * 60 * SECOND),
        ("2026-03-10 0:30:01.5 pm", -90 * 60 * SECOND + 1_500_000_000),
        ("2026-03-10 00:30 AM", -810 * 60 * SECOND),
        ("2026-Mar-10Z", -14 * 3600 * SECOND),
        ("20260310140001.5", 1_500_000_000),
        ("2026-03-10 93000", -270 * 60 * SECOND),
        ("2026-03-10Z", -14 * 3600 * SECOND),
        ("March 10, 2026 12:00:00 am", -14 * 3600 * SECOND),
        ("3/13/2026 2:00:00.123456789 PM", 3 * 86_400 * SECOND + 123_456_789),
        ("10.03.2026 22:00:00.000 GMT+0800", 0),
        ("20260310-14:00:01", SECOND),
        ("20260310 140001", SECOND),
        ("202603101401", 60 * SECOND),
        ("20260310", -14 * 3600 * SECOND),
    ],
)
def test_times_are_read_exactly_alone_and_beside_bad_ones(tmp_path, written, after_t0_ns):
    assert read_times(tmp_path, written).events["ts"].tolist() == [T0 + after_t0_ns]
    bad = [
        "",
        "soon",
        "2026-02-30 10:00",
        "2026-03-10 25:00",
        "2026-03-10 14:00.5",
        "2026-03-10 14:00 EST",
        "20260310 250000123",
        "2026-03",
        "2026-03-111:59",
        "10.03.26",
        "9999-01-01",
        "46091.58",
        "1.77315E+12",
        "9" * 25,
    ]
    result = read_times(tmp_path, written, *bad)
    assert (result.events["ts"].tolist(), result.rejected) == ([T0 + after_t0_ns], {"bad_time": len(bad)})


def test_times_without_a_zone_are_utc_and_the_run_says_so(tmp_path, caplog):
    assert read_times(tmp_path, "2026-03-10 10:00", timezone="America/New_York").seconds == [0]
    assert read_times(tmp_path, "2026-03-10 14:00Z", timezone="Asia/Tokyo").seconds == [0]
    assert not caplog.text
    assert read_times(tmp_path, "2026-03-10 14:00").seconds == [0]
    assert "read as UTC" in caplog.text
    with pytest.raises(WarptapeError, match="unknown time zone 'New York'"):
        read_times(tmp_path, "2026-03-10 14:00", timezone="New York")


@pytest.mark.parametrize("written", ["2026-03-10-10:00:00", "2026-03-10-100000", "10.03.2026-10:00:00.0"])
def test_a_clock_after_a_dash_is_no_offset(tmp_path, written):
    assert read_times(tmp_path, written, timezone="America/New_York").seconds == [0]


def test_local_times_that_daylight_saving_repeats_or_skips_are_counted(tmp_path):
    times = ["2026-03-08 02:30", "2026-03-10 10:00", "2026-11-01 01:00", "2026-11-01 01:59"]
    result = read_times(tmp_path, *times, timezone="America/New_York")
    assert result.seconds == [0]
    assert result.rejected == {"skipped_local_time": 1, "ambiguous_local_time": 2}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("A;01/02/2026;1;1", "line 2: '01/02/2026' may have its day or its month first"),
        ("A;2026-03-10;1,234;1", "line 2: '1,234' may hold a decimal comma or a thousands comma"),
        ("A;2026-03-10;1;5.000\nA;2026-03-10;1;3", "line 2: '5.000' may hold a decimal or a thousands point"),
        ("A;46091.58;1;1", "line 2: time '46091.58' is not a usable time"),
    ],
)
def test_what_cannot_be_told_stops_the_run_with_the_line_and_value(tmp_path, row, message):
    with pytest.raises(WarptapeError, match=message):
        read(write(tmp_path / "a", "symbol;time;price;size", row))


def test_each_bad_row_is_counted_once_with_its_true_line(tmp_path, caplog):
    rows = ["A,T,1,1", "", '"A,T,2,1', "A,T,3", "A,T,inf,-1", "A,T,4,", ",T,5,1", "\xe9,T,6,1", "A,T,7,1"]
    text = "\n".join(["Title", "symbol,time,price,size", *rows]).replace(",T,", f",{T0},")
    (path := tmp_path / "a.csv").write_bytes(text.encode("latin-1"))
    result = read(path)
    assert result.values() == [1, 7]
    assert result.rejected == {"malformed_row": 2, "bad_price": 1, "bad_size": 1, "bad_symbol": 2}
    for place in ("line 5 (not the 4 cells", "line 7 (price 'inf')", "line 8 (size '')", "line 9 (symbol"):
        assert f"a.csv {place}" in caplog.text


def test_doubled_returns_count_as_lines_in_every_block(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 200)
    rows = ["time,price,size", *[f"{T0},1,1"] * 50, f"{T0},x,1"]
    (path := tmp_path / "a").write_bytes("".join(f"{row}\r\r\n" for row in rows).encode())
    assert read(path).rejected == {"bad_price": 1}
    assert "line 103 (price 'x')" in caplog.text


def test_damage_spoils_only_its_rows_whatever_the_types_and_threads(tmp_path, monkeypatch):
    rng = random.Random(3)

    def row(number):
        price = f"{rng.uniform(1, 10 ** rng.randint(1, 7)):.{rng.randint(0, 8)}f}"
        symbol = rng.choice(["A", "A", "LONG.SYMBOL.1", "LONG.SYMBOL.2", '"B,C"'])
        conditions = rng.choice(["", "2", '"12,37"'])
        return (
            f"{symbol},{conditions},x,{T0 + number},{rng.choice([price, price, '', '-1', '.5'])},{number},7"
        )

    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 2000)
    monkeypatch.setattr(delimited, "_THREAD_BYTES", 300)
    for line_end in ("\n", "\r\n"):
        lines = [row(number) for number in range(3000)]
        whole = read(write(tmp_path / "a", "sym,c,note,t,p,id,s", *lines))
        for number in (damaged := rng.sample(range(50, 3000), 60)):
            at, damage = (
                rng.randrange(len(lines[number])),
                rng.choice(['"', ",", " ", "\r", "é", ".", "9" * 20]),
            )
            lines[number] = lines[number][:at] + damage + lines[number][at + rng.randint(0, 1) :]
        (path := tmp_path / "a").write_bytes(line_end.join(["sym,c,note,t,p,id,s", *lines]).encode())
        results = []
        for typed_bytes_min, threads in (10**9, 1), (0, 1), (0, 2):
            monkeypatch.setattr(delimited, "_TYPED_BYTES_MIN", typed_bytes_min)
            results.append(result := read(path, threads=threads))
            assert result.same_as(results[0]) and result.rejected == results[0].rejected
        spared = set(whole.events["ts"].tolist()) - {T0 + number for number in damaged}
        assert spared <= set(result.events["ts"].tolist())
