"""A table gives the same events whatever holds it, and nothing that holds it can unpack without end."""

import bz2
import gzip
import io
import json
import lzma
import os
import threading
import zipfile

import databento_dbn as dbn
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather

from support.files import T0, T0_MS, dbn_file, read, write
from warptape.connectors.files import finding, text
from warptape.connectors.files.tables import delimited
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ENDS_MESSAGE, LEVEL, STARTS_SNAPSHOT, TRADE

ROWS = [["symbol", "time", "price", "size"], *(["Ä", T0_MS + n, 10.5 + n, n] for n in range(300))]
TEXT = "".join(",".join(map(str, row)) + "\n" for row in ROWS)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def arrow(table, **options):
    feather.write_feather(table, data := io.BytesIO(), **options)
    return data.getvalue()


PACKERS = {
    "zip": lambda data: zipped({"a.csv": data, "__MACOSX/._a.csv": "x"}),
    "xz": lambda data: lzma.compress(data, preset=0),
    "bzip2": lambda data: bz2.compress(data, 1),
    "gzip in a zip": lambda data: zipped({"a.csv.gz": gzip.compress(data)}),
}
FORMS = {name: pack(TEXT.encode()) for name, pack in PACKERS.items()} | {
    "utf-16": TEXT.encode("utf-16"),
    "big-endian utf-16 in gzip": gzip.compress(f"\ufeff{TEXT}".encode("utf-16-be")),
    "arrow": arrow(pa.table([*zip(*ROWS[1:], strict=True)], ROWS[0]), chunksize=70),
    "excel": workbook(Notes=[["Made today"]], Trades=[["Title"], [], [*ROWS[0], "note"], *ROWS[1:]]),
}


def saved(tmp_path, content, name="a"):
    (path := tmp_path / name).write_bytes(content)
    return path


@pytest.mark.parametrize("form", FORMS)
def test_any_container_gives_the_events_of_the_plain_file_or_of_a_pipe(tmp_path, form):
    plain = read(saved(tmp_path, TEXT.encode(), "plain"))
    assert (result := read(saved(tmp_path, FORMS[form]))).same_as(plain) and not result.rejected
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[FORMS[form]]).start()
    assert read(pipe).same_as(plain)


@pytest.mark.parametrize("form", [*PACKERS, "arrow", "excel"])
def test_a_truncated_container_is_named(tmp_path, form):
    with pytest.raises(WarptapeError, match=r"/a: the \w+ \w+ is truncated or damaged"):
        read(saved(tmp_path, FORMS[form][:-30]))


@pytest.mark.parametrize("form", PACKERS)
def test_the_limits_hold_in_any_archive(tmp_path, monkeypatch, form):
    with pytest.raises(WarptapeError, match="flood of blank"):
        read(saved(tmp_path, PACKERS[form](TEXT.encode() + b"\n" * 4_000_000)))
    monkeypatch.setattr(text, "LINE_BYTES_MAX", 1 << 20)
    with pytest.raises(WarptapeError, match="a line is longer than the limit"):
        read(saved(tmp_path, PACKERS[form](TEXT.encode() + b"x" * (2 << 20))))


def test_archives_within_archives_may_not_multiply_their_growth(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LINE_BYTES_MAX", 1 << 20)
    blank_lines = pa.compress(b" " * 999_999 + b"\n", "zstd", asbytes=True) * 100
    content = pa.compress(b"sym,t,p,s\nA,1773151200,1,1\n", "zstd", asbytes=True) + blank_lines
    with pytest.raises(WarptapeError, match="flood of blank"):
        read(saved(tmp_path, zipped({"a.zst": content})))


def test_a_zips_members_share_its_limits(tmp_path, monkeypatch):
    members = {f"{n}.csv": TEXT + "\n" * 1_000_000 for n in range(4)}
    with pytest.raises(WarptapeError, match="flood of blank"):
        read(saved(tmp_path, zipped(members)))
    with pytest.raises(WarptapeError, match="is not deflated: unpack it"):
        read(saved(tmp_path, zipped({"a.csv": TEXT}, zipfile.ZIP_BZIP2)))
    monkeypatch.setattr(finding, "MEMBERS_MAX", 3)
    with pytest.raises(WarptapeError, match="has over 3 files"):
        read(saved(tmp_path, zipped(members)))


def test_a_small_workbook_or_arrow_file_that_is_huge_inside_is_refused(tmp_path):
    content = zipped({"xl/workbook.xml": "", "xl/worksheets/sheet1.xml": " " * (20 << 20)})
    with pytest.raises(WarptapeError, match="unpacks to too much"):
        read(saved(tmp_path, content))
    table = pa.table(dict.fromkeys(["t", "p", "s"], np.ones(3_000_000, np.int8)))
    with pytest.raises(WarptapeError, match="flood of blank or repeated"):
        read(saved(tmp_path, arrow(table, compression="zstd")))


def test_an_arrow_file_with_a_huge_cell_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("warptape.connectors.files.tables.table.LINE_BYTES_MAX", 0)
    rows = pa.table({"t": [T0], "p": [1], "s": [1]})
    assert read(saved(tmp_path, arrow(rows, compression="zstd"))).values() == [1]
    with pytest.raises(WarptapeError, match="/a: the Arrow file unpacks to too much"):
        read(saved(tmp_path, arrow(rows.append_column("sym", [["A" * (8 << 20)]]), compression="zstd")))


def test_a_zip_is_read_as_a_folder(tmp_path, caplog):
    rows = f"time,price,size\n{T0},1,1\n"
    result = read(saved(tmp_path, zipped({"x/BBB.csv": rows, "AAA.csv": rows, "notes\x1b.txt": "Hello"})))
    assert (result.symbols, result.rejected) == (["AAA", "BBB"], {"unusable_file": 1})
    assert r"a/notes\x1b.txt" in caplog.text


@pytest.mark.parametrize(
    ("download", "form", "table", "count"),
    [
        ("b.csv.xz", "xz", "b.csv", 300),
        ("b.xlsx", "excel", "b.csv", 300),
        ("all.zip", "zip", "a.csv", 300),
        ("all.zip", "zip", "all/a.csv", 300),
        ("all.zip", "zip", "b.csv", 600),
    ],
)
def test_a_download_beside_its_table_is_read_once(tmp_path, caplog, download, form, table, count):
    saved(tmp_path, FORMS[form], download)
    write(tmp_path / table, TEXT.rstrip())
    assert len(read(tmp_path).events) == count
    assert ("seems to be made from it" in caplog.text) == (count == 300)


def test_a_workbook_names_the_sheets_that_are_left_out_and_the_row_of_a_fault(tmp_path, caplog):
    result = read(saved(tmp_path, workbook(A=[*ROWS[:2], [], ["A", T0_MS, "two\nlines", 1]], B=ROWS)))
    assert result.rejected == {"bad_price": 1}
    assert "only the sheet 'A' is read, and not ['B']" in caplog.text and "/a row 4 (price" in caplog.text


@pytest.mark.parametrize("chunk_bytes", [37, 50, 1 << 20])
def test_a_quoted_cell_may_hold_line_breaks_wherever_a_block_ends(tmp_path, monkeypatch, caplog, chunk_bytes):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", chunk_bytes)
    rows = [f'{T0},{n},1,"one, ""two""\n\nthree"' for n in range(1, 21)]
    result = read(write(tmp_path / "a", 'time,price,size,"a\nnote"', *rows, f'{T0},1,1,"open', f"{T0},21,1,"))
    assert (result.values(), result.rejected) == ([*range(1, 22)], {"malformed_row": 1})
    assert "line 63 (not the 4 cells" in caplog.text


def test_two_stray_quotes_spoil_only_their_own_lines(tmp_path, caplog):
    rows = [f"{T0},1,1", f'{T0},"2,1', f"{T0},3,1", f'{T0},4,1"', f"{T0},5,1"]
    result = read(write(tmp_path / "a", "time,price,size", *rows))
    assert (result.values(), result.rejected) == ([1, 3, 5], {"malformed_row": 1, "bad_size": 1})
    assert "line 3 (not the 3 cells" in caplog.text and "line 5 (size" in caplog.text


def test_two_stray_quotes_in_one_column_do_not_hide_the_rows_between(tmp_path):
    rows = [f"{T0},1,1", f'{T0},"2,1', f"{T0},3,1", f'{T0},4",1', f'{T0},"5\n",1']
    result = read(write(tmp_path / "a", "time,price,size", *rows))
    assert (result.values(), result.rejected) == ([1, 3, 5], {"malformed_row": 1, "bad_price": 1})


def test_quotes_that_never_close_do_not_gather_long_lines(tmp_path, monkeypatch):
    sizes, lines = [], delimited._lines
    monkeypatch.setattr(
        delimited, "_lines", lambda text, *more: sizes.append(len(text)) or lines(text, *more)
    )
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 1 << 16)
    endless = ['1,"', *['",' + "a," * 100_000 + '"'] * 50]
    result = read(write(tmp_path / "a", "time,price,size", f"{T0},1,1", *endless, f"{T0},2,1"))
    assert (result.values(), result.rejected) == ([1, 2], {"malformed_row": 51})
    assert max(sizes) < 1 << 20


def test_a_long_header_is_read_whole_or_refused(tmp_path):
    def wide(count):
        names = "".join(f"feature_{n}," for n in range(count))
        return write(tmp_path / "a", f"time,price,size,{names}side", f"{T0},1,1,{',' * count}sell")

    assert read(wide(10_000)).events["side"].tolist() == [-1]
    with pytest.raises(WarptapeError, match="its header is over the limit of 256 kB"):
        read(wide(30_000))


def test_json_lists_of_cells_are_a_table_with_no_header(tmp_path):
    candles = [[T0_MS + n * 60_000, 2, 3, 1, 2.5, n] for n in range(3)]
    result = read(write(tmp_path / "AAA_USDT-1m.json", json.dumps(candles)))
    assert (result.names, result.seconds, result.values(4)) == (
        [("AAA-USDT", None)],
        [60, 120, 180],
        [0, 1, 2],
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_dbn_books_have_their_levels_trades_and_symbols_of_the_day(tmp_path, version):
    def record(ts, action, *bids):
        levels = [dbn.BidAskPair(bid_px=bid, bid_sz=5) for bid in bids]
        levels += [dbn.BidAskPair() for _ in range(10 - len(bids))]
        order = {"price": -250_000_000, "size": 2, "action": action, "side": dbn.Side.ASK, "depth": 0}
        return dbn.MBP10Msg(
            publisher_id=1, instrument_id=7, ts_event=ts, ts_recv=ts + 9, levels=levels, **order
        )

    records = [
        record(T0, dbn.Action.TRADE, 10**9, 0, -(10**9)),
        record(T0 + 86_400 * 10**9, dbn.Action.CLEAR),
    ]
    result = read(saved(tmp_path, content := dbn_file(dbn.Schema.MBP_10, records, version)))
    assert result.symbols == ["ZZH6"] * 4 + ["ZZM6"]
    assert result.events[["kind", "side"]].tolist() == [*[(LEVEL, 1)] * 3, (TRADE, -1), (LEVEL, 0)]
    assert result.values()[:4] == [1, 0, -1, -0.25]
    both = STARTS_SNAPSHOT | ENDS_MESSAGE
    assert (result.events["flags"] & both).tolist() == [STARTS_SNAPSHOT, 0, ENDS_MESSAGE, 0, both]
    with pytest.raises(WarptapeError, match="/a: the DBN file cannot be read"):
        read(saved(tmp_path, dbn_file(dbn.Schema.MBP_10, records, version, ts_out=True)))
    for cut in (-5, 40):
        with pytest.raises(WarptapeError, match=r"/a: the DBN file cannot be read \(it is truncated"):
            read(saved(tmp_path, content[:cut]))
