"""Files of single orders, from their rows to the books that they make."""

import shutil

import databento_dbn as dbn
import numpy as np
import pandas as pd
import pytest
import zstandard

import warptape
from support.events import DEVICES, collect, feature_set, new_engine
from support.files import T0, dbn_file, read, write
from warptape.connectors.files.layouts import Layout
from warptape.connectors.files.tables import delimited, paired_books
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import AFTER_GAP, CROSSED, STALE_BOOK, TRADE

HEADER = "ts_recv,ts_event,instrument_id,action,side,price,size,order_id,flags,symbol"
TOP = {"best": "book_price(BID, 1)", "all": "depth(BID, 9)"}
FLOWS = {
    f"{flow}_{side}": f"size_{flow}({side})"
    for flow in ("added", "cancelled", "executed")
    for side in ("BID", "ASK")
}


def books(path, features, device="cpu", **options):
    result = read(path, **options)
    engine = new_engine(feature_set(features, on="book"), [name for name, _ in result.names], device=device)
    rows = pd.DataFrame(collect(engine, result.events))
    return rows, result.rejected | engine.rejects.counts()


def mbo(tmp_path, *rows):
    lines = (f"{T0 + n},{T0 + n},1,{row}" for n, row in enumerate(rows))
    return write(tmp_path / "orders.csv", HEADER, *lines)


@pytest.mark.parametrize("device", DEVICES)
def test_the_book_of_real_orders_equals_the_vendors_ten_levels_at_the_end_of_each_event(real_data, device):
    names = {"px": "price", "sz": "size", "ct": "orders"}
    features = {
        f"{side.lower()}_{theirs}_{level:02}": f"book_{ours}({side}, {level + 1})"
        for side in ("BID", "ASK")
        for theirs, ours in names.items()
        for level in range(10)
    }
    rows, rejected = books(real_data / "databento/ARL_mbo.csv.gz", features, device)
    levels = pd.read_csv(real_data / "databento/ARL_mbp.csv.gz")
    levels["ts"] = pd.to_datetime(levels.ts_event).astype("int64")
    expected = pd.merge_asof(rows[["ts"]], levels, on="ts")[[*features]].replace(0, np.nan)
    np.testing.assert_array_equal(rows[[*features]], expected)
    orders = pd.read_csv(real_data / "databento/ARL_mbo.csv.gz").query("action in ('A', 'C')")
    assert len(rows) == (orders["flags"] >= 128).sum() > 4000
    assert not rejected and not rows["flags"].any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_futures_book_never_crosses_after_its_first_trade_and_its_flows_add_up(real_data, device):
    path = real_data / "vendors/esh4-glbx-mdp3-20231225.mbo.dbn.zst"
    features = (
        FLOWS | {"gap": "ask - bid"} | {f"all_{side}": f"depth({side}, 100000)" for side in ("BID", "ASK")}
    )
    rows, rejected = books(path, features, device)
    decoder = dbn.DBNDecoder()
    with zstandard.open(path) as file:
        decoder.write(file.read())
    records = decoder.decode()[1:]
    is_open = rows.ts >= next(each.ts_event for each in records if each.action == "T")
    assert is_open.sum() > 46_000 and (rows.gap[is_open] > 0).all() and not rows["flags"][is_open].any()
    assert (rows["flags"][~is_open] & CROSSED).any() and not rejected
    for side in ("BID", "ASK"):
        net = rows[f"added_{side}"] - rows[f"cancelled_{side}"] - rows[f"executed_{side}"]
        assert rows[f"all_{side}"].diff()[1:].tolist() == net[1:].tolist()
    live, filled = set(), 0
    for each in records:
        filled += each.size * (each.action == "F" and each.order_id in live)
        if each.action in ("A", "C"):
            live ^= {each.order_id}
    assert (rows.executed_BID + rows.executed_ASK).sum() == filled


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [None, "lobster-orders"])
def test_lobsters_flows_are_those_of_its_messages_and_its_book_is_that_of_its_other_file(
    real_data, layout, device
):
    top = {"BestAsk": "ask", "BestAskVolume": "ask_size", "BestBid": "bid", "BestBidVolume": "bid_size"}
    path = next(real_data.glob("lobster/*message*"))
    rows, rejected = books(path, FLOWS | top, device, layout=layout)
    table = (
        pd.read_csv(path).join(pd.read_csv(next(real_data.glob("lobster/*orderbook*")))).query("Type <= 4")
    )
    assert len(rows) == table.Time.nunique()
    for side, direction in ("BID", 1), ("ASK", -1):
        sizes = table.Size * (table.Direction == direction)
        assert (
            rows[f"executed_{side}"].tolist()
            == (sizes * (table.Type == 4)).groupby(table.Time).sum().tolist()
        )
        assert (
            rows[f"added_{side}"].tolist() == (sizes * (table.Type == 1)).groupby(table.Time).sum().tolist()
        )
        assert rows[f"cancelled_{side}"].sum() == sizes[table.Type.isin([2, 3])].sum()
    if layout:
        assert (rows["flags"] & STALE_BOOK).all()
        assert rejected["unknown_order"] >= (~table.OrderId.isin(table.OrderId[table.Type == 1])).sum() > 0
    else:
        np.testing.assert_array_equal(rows[[*top]], table.groupby("Time")[[*top]].last() / [1e4, 1, 1e4, 1])
        assert not rejected and not rows["flags"].any()


LOBSTER = {  # a message, and the two levels that it leaves
    "34200.1,1,11,100,500000,1": "501000,7,500000,100,502000,9,499000,5",
    "34200.2,5,0,3,500500,1": "501000,7,500000,100,502000,9,499000,5",
    "34200.3,4,2,7,501000,-1": "502000,9,500000,100,503000,4,499000,5",
    "34200.3,4,3,9,502000,-1": "503000,4,500000,100,9999999999,0,499000,5",
    "34200.4,2,11": "503000,4,500000,80,9999999999,0,499000,5",
    "34200.5,3,11,80,500000,1": "503000,4,499000,5,9999999999,0,-9999999999,0",
}


def lobster(folder, day=10, **others):
    parts = {"message": LOBSTER, "orderbook": LOBSTER.values()} | others
    return [write(folder / f"Z_2026-03-{day}_1_2_{part}_2.csv", *rows) for part, rows in parts.items()]


@pytest.mark.parametrize("given", ["messages", "both", "folder", "zip", "small blocks"])
def test_lobsters_two_files_are_read_together_however_they_are_given(tmp_path, monkeypatch, given):
    paths = lobster(folder := tmp_path / "day")
    if given == "small blocks":
        monkeypatch.setattr(delimited, "_CHUNK_BYTES", 30)
        monkeypatch.setattr(paired_books, "CHUNK_BYTES", 50)
    ways = {
        "both": paths[::-1],
        "folder": folder,
        "zip": shutil.make_archive(tmp_path / "all", "zip", folder),
    }
    features = TOP | {"asks": "book_levels(ASK)", "offer": "ask", "queue": "book_orders(BID, 1)"} | FLOWS
    rows, rejected = books(ways.get(given, paths[0]), features)
    assert rows[
        ["best", "all", "asks", "offer", "added_BID", "executed_ASK", "cancelled_BID"]
    ].to_numpy().tolist() == [
        [50, 105, 2, 50.1, 100, 0, 0],
        [50, 105, 1, 50.3, 0, 16, 0],
        [49.9, 5, 1, 50.3, 0, 0, 80],
    ]
    assert rows.queue.isna().all() and not rows["flags"].any() and rejected == {"malformed_row": 1}


def test_a_day_of_lobsters_without_its_book_is_stale_and_spoils_no_other(tmp_path, caplog):
    for day in (10, 11, 12):
        lobster(tmp_path, day)
    next(tmp_path.glob("*-11_*orderbook*")).unlink()
    rows, _ = books(tmp_path, TOP)
    assert (rows["flags"] & STALE_BOOK != 0).tolist() == [False] * 3 + [True] * 3 + [False] * 3
    assert rows["all"].fillna(0).tolist() == [105, 105, 5, 100, 100, 0, 105, 105, 5]
    assert "2026-03-11_1_2_message_2.csv: its `orderbook` file is not beside it" in caplog.text


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"orderbook": [*LOBSTER.values()][1:]}, "one row for each message"),
        ({"message": [*LOBSTER][1:]}, "one row for each message"),
        ({"orderbook": []}, "one row for each message"),
        ({"orderbook": ["50.1,7,50,100"] * 6}, "not whole numbers"),
        ({"orderbook": ["nan,7,500000,100"] * 6}, "not whole numbers"),
        ({"orderbook": ["x1,7,500000,100"] * 7}, "could not convert string 'x1'"),
        ({"orderbook": ["0,501000,7,500000,100"] * 6}, "not levels of an ask"),
        ({"message": [*LOBSTER][2:] + [*LOBSTER][:2]}, "not in order of time"),
    ],
)
def test_a_book_file_that_does_not_fit_its_messages_is_refused(tmp_path, files, cause):
    with pytest.raises(WarptapeError, match=f"orderbook_2.csv: .*{cause}"):
        read(lobster(tmp_path, **files))


@pytest.mark.parametrize("formula", ["size_added(BID)", "rolling_sum(size_added(BID), '1s')"])
def test_flows_that_the_input_cannot_move_are_said_to_need_orders(caplog, formula):
    quotes = pd.DataFrame({"symbol": "A", "time": [T0], "bid": 1.0, "ask": 2.0})
    warptape.replay(quotes, {"added": formula})
    assert caplog.messages == ["the input has no orders, so it can never move: added"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_dbn_orders_have_their_symbols_of_the_day_and_each_snapshot_replaces_the_book(tmp_path, version):
    def record(day, action, order_id, price, flags, ts_event=None):
        ts = T0 + day * 86_400 * 10**9
        order = {"order_id": order_id, "price": price * 10**9, "size": 2, "side": dbn.Side.BID}
        return dbn.MBOMsg(1, 7, ts_event or ts, action=action, ts_recv=ts, flags=flags, **order)

    add, old = dbn.Action.ADD, T0 - 10**15
    records = [
        *(record(0, add, 2**64 - 2, 9, 32, old), record(0, add, 2, 8, 32 | 128, old - 1)),
        *(record(0, dbn.Action.MODIFY, 2**64 - 2, 10, 0), record(0, dbn.Action.NONE, 0, 0, 128)),
        *(record(0, add, 2, 7, 32 | 128, old), record(1, dbn.Action.CLEAR, 0, 0, 128)),
    ]
    (path := tmp_path / "a").write_bytes(content := dbn_file(dbn.Schema.MBO, records, version))
    rows = warptape.frame(path, TOP, on="book", device="cpu")
    np.testing.assert_array_equal(
        rows[["best", "all", "flags"]], [[9, 4, 0], [10, 4, 0], [7, 2, 0], [np.nan, np.nan, 0]]
    )
    assert rows.symbol.nunique() == 2 and rows.ts[0].value == T0
    path.write_bytes(content[:-3])
    with pytest.raises(WarptapeError, match="it is truncated"):
        read(path)
    beat = dbn.SystemMsg(T0, "Heartbeat")
    path.write_bytes(content + bytes(records[0]) * 50_000 + bytes(beat))
    with pytest.raises(WarptapeError, match="other records among its orders"):
        read(path)


def test_a_row_comes_only_when_an_event_that_has_changed_the_book_ends(tmp_path):
    path = mbo(
        tmp_path,
        *("R,N,,0,0,8,A", "A,B,10.5,5,1,0,A", "R,N,,0,0,128,B", "A,B,9.5,5,2,128,A"),
        *("T,A,10.5,2,0,128,A", "F,B,10.5,2,1,128,A", "C,B,10.5,2,1,0,A", "T,N,10.5,1,0,128,A"),
    )
    rows, rejected = books(path, TOP | FLOWS)
    assert rows.instrument.tolist() == [1, 0, 0] and not rejected
    assert rows[["all", "executed_BID", "cancelled_BID"]][1:].to_numpy().tolist() == [[10, 0, 0], [8, 2, 0]]
    pd.read_csv(path).to_parquet(copy := tmp_path / "orders.parquet")
    assert read(copy).same_as(read(path))


@pytest.mark.parametrize(
    ("fault", "reason", "spoils_all"),
    [
        ("A,B,,5,2,128,A", "bad_price", False),
        ("A,N,9.5,5,2,128,A", "bad_side", False),
        ("C,B,9.5,x,2,128,A", "bad_size", False),
        ("A,B,9.5,5,,128,A", "bad_order_id", False),
        ("Z,B,9.5,5,2,128,A", "bad_action", False),
        ("N,N,,0,0,4,A", None, False),
        ("A,B,9.5,5,2,128,", "bad_symbol", True),
        ("A,B,9.5", "malformed_row", True),
    ],
)
def test_a_row_that_is_lost_leaves_its_book_stale(tmp_path, fault, reason, spoils_all):
    starts = (f"A,B,10.5,5,1,160,{symbol}" for symbol in "AB")
    later = (f"A,B,10.5,5,3,128,{symbol}" for symbol in "AB")
    rows, rejected = books(mbo(tmp_path, *starts, fault, *later), TOP)
    assert rows["flags"].tolist() == [0, 0, STALE_BOOK | AFTER_GAP, (STALE_BOOK | AFTER_GAP) * spoils_all]
    assert rejected == ({reason: 1} if reason else {})


def test_a_layout_of_ones_own_may_have_words_for_ids_and_no_flags(tmp_path):
    rows = [
        "0,reset,,,,",
        "0,open,a-1,buy,10,0.3",
        "1,cut,a-1,buy,10,0.1",
        "1,open,a-2,buy,9,1",
        "2,cut,a-1,buy,10,0.2",
    ]
    path = write(tmp_path / "ZZ.csv", "time,what,ref,side,price,size", *(f"177315120{row}" for row in rows))
    actions = {"reset": "clear", "open": "add", "cut": "cancel"}
    layout = Layout(columns={"action": "what", "order_id": "ref"}, order_actions=actions)
    rows, rejected = books(path, TOP, layouts={"own": layout})
    np.testing.assert_allclose(rows[["best", "all", "flags"]], [[10, 0.3, 0], [10, 1.2, 0], [9, 1, 0]])
    assert not rejected


def test_a_snapshot_or_an_event_may_be_cut_between_files(tmp_path):
    snapshot = "A,B,10.5,5,1,32,A", "A,B,9.5,5,2,160,A"
    table = pd.read_csv(mbo(tmp_path, *snapshot, "C,B,10.5,2,1,0,A", "N,N,,0,0,128,A", "N,N,,0,0,128,A"))
    rows, _ = books([table[:1], table[1:3], table[3:]], TOP)
    assert rows[["all", "flags"]].to_numpy().tolist() == [[10, 0], [8, 0]]


def test_lobsters_orders_do_not_outlast_their_day(tmp_path):
    days = {"10": "34200.1,1,11,100,500000,1", "11": "34200.1,1,11,30,490000,1"}
    paths = [write(tmp_path / f"Z_2026-03-{day}_1_2_message_1.csv", row) for day, row in days.items()]
    rows, rejected = books(paths, TOP | FLOWS)
    assert rows[["all", "added_BID", "cancelled_BID"]].to_numpy().tolist() == [[100, 100, 0], [30, 30, 0]]
    assert (rows["flags"] & STALE_BOOK).all() and not rejected


@pytest.mark.parametrize(
    "names",
    [
        ["vendors/es_trades.dbn.zst", "vendors/es_mbp-1.dbn.zst"],
        ["vendors/es_mbp-1_pretty.csv", "vendors/es_trades.dbn.zst"],
        ["databento/ARL_mbo.csv.gz", "databento/ARL_mbp.csv.gz"],
    ],
)
def test_a_trade_that_two_of_databentos_schemas_hold_counts_once(real_data, names):
    alone = read(real_data / names[0]).events
    sizes = alone["values"][alone["kind"] == TRADE, 1].tolist()
    rows = warptape.replay([real_data / name for name in names], {"traded": "size"}, on="trade")
    assert rows["traded"].to_pylist() == sizes and len(sizes) > 40


@pytest.mark.parametrize("copies", [1, 2])
def test_equal_trades_of_one_message_all_count(tmp_path, monkeypatch, copies):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", 100)
    times = [T0, T0, T0 + 1, T0, T0, T0 + 1, T0 + 2, T0]
    lines = [f"{T0 + 9},{ts},T,B,0,10.5,5,77,A" for ts in times]
    header = "ts_recv,ts_event,action,side,depth,price,size,sequence,symbol"
    paths = [write(tmp_path / f"{copy}.csv", header, *lines) for copy in range(copies)]
    assert len(warptape.replay(paths, {"traded": "size"}, on="trade")) == len(times)


def test_rows_that_are_not_a_log_of_orders_are_refused(tmp_path):
    with pytest.raises(WarptapeError, match="whole levels, and not single orders"):
        read(mbo(tmp_path, "A,B,10.5,5,0,192,A"))
    path = mbo(tmp_path, "A,B,10.5,5,1,128,A", "C,B,10.5,5,1,128,A")
    with pytest.raises(WarptapeError, match="newest first"):
        read(pd.read_csv(path)[::-1])
