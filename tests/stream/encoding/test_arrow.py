import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from support.rows import as_dicts, make_rows, make_schema
from warptape.stream.encoding.arrow import arrow_schema, to_arrow


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 128, 129, 1000])
@pytest.mark.parametrize(
    "schema",
    [make_schema(0), make_schema(3), make_schema(40, on_bars=True), make_schema(5, dtype="float32")],
)
def test_a_batch_holds_the_rows_with_real_nulls(count, schema):
    rows = make_rows(count, schema)
    batch = to_arrow(rows)
    batch.validate(full=True)
    assert batch.to_pylist() == as_dicts(rows)


def test_the_row_is_flat_with_plain_types():
    schema = arrow_schema(make_schema(("rsi",), on_bars=True))
    assert schema.names == ["symbol", "venue", "ts", "received_ts", "seq", "flags", "bar_start", "rsi"]
    assert schema.types == [pa.string()] * 2 + [pa.int64()] * 5 + [pa.float64()]


def test_a_batch_outlives_the_ring_memory_it_came_from():
    rows = make_rows(50)
    batch, expected = to_arrow(rows), as_dicts(rows)
    rows.header[:], rows.values[:] = 0, 0
    assert batch.to_pylist() == expected


def test_instruments_that_appear_later_are_named():
    rows = make_rows(1)
    for number in range(300):
        rows.header["instrument"] = rows.instruments.slot("S" * (number % 60) + str(number), str(number))
        assert to_arrow(rows).to_pylist() == as_dicts(rows)


def test_pandas_is_not_imported():
    program = (
        "import sys; from support.rows import make_rows; from warptape.stream.encoding.arrow import to_arrow;"
        "to_arrow(make_rows(5)); sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
