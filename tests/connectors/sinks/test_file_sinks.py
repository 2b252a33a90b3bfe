import asyncio
import csv
import json
import os
import sys
from itertools import islice

import pyarrow.csv
import pyarrow.parquet
import pytest

from support.rows import as_dicts, batches_of, make_rows, make_schema
from warptape.connectors.sinks import destination, formats, open_file_sink
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ROW
from warptape.stream.encoding.arrow import arrow_schema

SUFFIXES = [".parquet", ".csv", ".jsonl"]


def write(target, schema, batches, timeout_s=60, threads=1):
    async def run():
        sink = open_file_sink(str(target), schema, threads=threads)
        await sink.start()
        for rows in batches:
            await sink.send(rows)
        return await sink.close(timeout_s)

    return asyncio.run(run())


def read(path, schema):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    if path.suffix == ".csv":
        types = pyarrow.csv.ConvertOptions(column_types=arrow_schema(schema), strings_can_be_null=True)
        table = pyarrow.csv.read_csv(path, convert_options=types)
    else:
        table = pyarrow.parquet.read_table(path)
    assert table.schema == arrow_schema(schema)
    return table.to_pylist()


@pytest.fixture(params=["opened anew", "polled"])
def stdout_pipe(monkeypatch, request):
    """Call it to make standard output a pipe; it gives the reading end."""
    if request.param == "polled":
        monkeypatch.setattr(destination, "_open_unblocked", lambda _: None)
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as stdout, os.fdopen(reading, "rb") as reader:
        yield lambda: (monkeypatch.setattr(sys, "stdout", stdout), reader)[1]
        monkeypatch.undo()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("count", [0, 500])
def test_a_file_reads_back_exactly(tmp_path, suffix, count):
    rows, path = make_rows(count, make_schema(on_bars=True)), tmp_path / f"rows{suffix}"
    assert write(path, rows.schema, batches_of(rows, 37)) == 0
    assert read(path, rows.schema) == as_dicts(rows)


def test_row_groups_have_one_size_whatever_the_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "ROW_GROUP_BYTES", 100 * (ROW.itemsize + 3 * 8))
    rows, path = make_rows(450), tmp_path / "rows.parquet"
    for size in (7, 450):
        write(path, rows.schema, batches_of(rows, size))
        metadata = pyarrow.parquet.read_metadata(path)
        assert [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)] == [100] * 4 + [50]
        assert read(path, rows.schema) == as_dicts(rows)


def test_threads_change_no_byte_and_the_joined_file_is_as_arrow_would_write_it(tmp_path, monkeypatch):
    polars = pytest.importorskip("polars")
    monkeypatch.setattr(formats, "ROW_GROUP_BYTES", 100 * (ROW.itemsize + 3 * 8))
    rows, ours, theirs = make_rows(4321), tmp_path / "ours.parquet", tmp_path / "theirs.parquet"
    write(theirs, rows.schema, batches_of(rows, 1000))
    write(ours, rows.schema, batches_of(rows, 333), threads=5)
    assert ours.read_bytes() == theirs.read_bytes()
    assert polars.read_parquet(ours).to_dicts() == as_dicts(rows)
    table, labels = pyarrow.parquet.read_table(ours), ["symbol", "venue", "flags"]
    pyarrow.parquet.write_table(table, theirs, row_group_size=100, use_dictionary=labels)
    groups = (pyarrow.parquet.read_metadata(path).to_dict()["row_groups"] for path in (ours, theirs))
    assert next(groups) == next(groups)


def test_names_that_look_like_formulas_stay_text_in_csv(tmp_path):
    rows = make_rows(30, make_schema(("-x",)), names=[("=1+1", "@v"), ("+A", None), ("A-B", None)])
    rows.values[:] = -1.5
    write(tmp_path / "rows.csv", rows.schema, [rows])
    with (tmp_path / "rows.csv").open() as file:
        cells = {(row["symbol"], row["venue"], row["'-x"]) for row in csv.DictReader(file)}
    assert cells == {("'=1+1", "'@v", "-1.5"), ("'+A", "", "-1.5"), ("A-B", "", "-1.5")}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_existing_file_is_kept_until_something_is_sent(tmp_path, suffix):
    rows, path = make_rows(0), tmp_path / f"rows{suffix}"
    path.write_text("precious")
    write(path, rows.schema, [])
    assert path.read_text() == "precious"
    write(path, rows.schema, [rows])
    assert read(path, rows.schema) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rows.xlsx", r"ends in \.parquet, \.csv, \.jsonl"),
        ("missing/rows.csv", "rows.csv: its folder does not exist"),
        ("folder.csv", "folder.csv: it is a folder"),
        ("x" * 300 + ".csv", "file name too long"),
    ],
)
def test_a_bad_path_is_explained_at_the_start(tmp_path, name, message):
    (tmp_path / "folder.csv").mkdir()
    with pytest.raises(WarptapeError, match=message):
        asyncio.run(open_file_sink(str(tmp_path / name), make_schema()).start())


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_is_explained(tmp_path, suffix):
    rows, path = make_rows(10), tmp_path / f"rows{suffix}"
    path.symlink_to("/dev/full")
    with pytest.raises(WarptapeError, match=f"rows{suffix}: no space left on device"):
        write(path, rows.schema, [rows])


def test_a_dash_is_json_lines_on_standard_output(capfdbinary):
    rows = make_rows(20)
    write("-", rows.schema, [rows])
    assert [json.loads(line) for line in capfdbinary.readouterr().out.splitlines()] == as_dicts(rows)


def test_a_closed_pipe_is_explained(stdout_pipe):
    stdout_pipe().close()
    with pytest.raises(WarptapeError, match="standard output: its reader has closed the pipe"):
        write("-", make_schema(), [make_rows(10)])


def test_a_pipe_that_is_closed_later_is_explained(stdout_pipe):
    reader, rows = stdout_pipe(), make_rows(10)

    def batches():
        yield rows
        reader.close()
        yield rows

    with pytest.raises(WarptapeError, match="standard output: its reader has closed the pipe"):
        write("-", rows.schema, batches())


def test_lines_leave_at_once_until_the_pipe_is_full_and_none_is_lost_or_cut(stdout_pipe):
    reader, rows = stdout_pipe(), make_rows(20_000)

    async def run():
        sink = open_file_sink("-", rows.schema)
        await sink.start()
        *early, last = batches_of(rows, 50)
        waits = [sink.send_now(batch) for batch in early]
        assert waits[0] is None
        assert not sink.is_ready
        assert os.get_blocking(sys.stdout.fileno())
        lines = asyncio.get_running_loop().run_in_executor(None, list, islice(reader, len(rows)))
        await waits[-1]
        assert sink.is_ready
        sink.send_now(last)
        assert await sink.close(60) == 0
        return await lines

    assert [json.loads(line) for line in asyncio.run(run())] == as_dicts(rows)


def test_closing_gives_up_on_a_stalled_reader_and_counts_the_rows(stdout_pipe):
    stdout_pipe()
    assert write("-", make_schema(), [make_rows(20_000)], timeout_s=0.2) == 20_000


def test_none_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write("none", make_schema(), [make_rows(10)]) == 0
    assert not list(tmp_path.iterdir())
