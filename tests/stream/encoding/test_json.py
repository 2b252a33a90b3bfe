import json
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pytest

from support.rows import as_dicts, batches_of, make_rows, make_schema
from warptape.stream.encoding.json import JsonEncoder


def encoded(rows, separator=b""):
    data, starts = JsonEncoder(rows.schema, separator).encode(rows)
    assert starts[-1] == len(data)
    return [data[start:end].tobytes() for start, end in pairwise(starts)]


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize(
    "schema", [make_schema(0), make_schema(40, on_bars=True), make_schema(("x" * 100, 'q"é', "y" * 28))]
)
def test_each_text_is_its_row_with_keys_in_order(count, schema):
    rows = make_rows(count, schema)
    assert [list(json.loads(text).items()) for text in encoded(rows)] == [
        list(row.items()) for row in as_dicts(rows)
    ]


def test_a_row_is_compact_and_ends_with_the_separator():
    rows = make_rows(1, make_schema(("a", "b")), names=[("SPY", None)])
    rows.header[0] = (5, 0, 0, 5, 5, 0, 0, 2)
    rows.values[0] = (0.1, np.nan)
    assert encoded(rows, b"\n") == [
        b'{"symbol":"SPY","venue":null,"ts":5,"received_ts":null,"seq":0,"flags":2,"a":0.1,"b":null}\n'
    ]


def test_any_double_is_written_as_the_shortest_text_that_reads_back():
    rows = make_rows(5000, make_schema(1))
    rows.values.view(np.uint64)[:] = np.random.default_rng(1).integers(2**64, size=(5000, 1), dtype=np.uint64)
    rows.values[:4, 0] = -2.2250738585072014e-308, 5e-324, -0.000012345678901234567, 1.7976931348623157e308
    rows.values[~np.isfinite(rows.values)] = 0
    written = [json.loads(text, parse_float=Decimal)["f0"] for text in encoded(rows)]
    assert written == [Decimal(repr(value)) for value in rows.values[:, 0].tolist()]


def test_float32_values_read_back_as_the_same_float32():
    rows = make_rows(200, make_schema(1, dtype="float32"))
    written = np.array([json.loads(text)["f0"] for text in encoded(rows)], np.float32)
    np.testing.assert_array_equal(written, rows.values[:, 0])


def test_integers_of_every_length_are_exact():
    numbers = [10**power + step for power in range(19) for step in (-1, 0)] + [2**63 - 1]
    rows = make_rows(len(numbers))
    rows.header["seq"] = numbers
    assert [json.loads(text)["seq"] for text in encoded(rows)] == numbers


def test_one_encoder_follows_larger_batches_and_longer_names():
    rows = make_rows(600, names=[("A", None)])
    encoder = JsonEncoder(rows.schema, b"\n")
    for size in (1, 7, 2, 600, 3, 600):
        rows.header["instrument"] = rows.instruments.slot("\n" * len(rows.instruments) * 10, "venue")
        batch = next(batches_of(rows, size))
        assert [json.loads(line) for line in bytes(encoder.joined(batch)).splitlines()] == as_dicts(batch)
