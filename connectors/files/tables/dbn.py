"""Databento's DBN, in any version. The vendor's library gives its records' layouts and their symbols."""

import io
import string
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain

import databento_dbn as dbn
import numpy as np
import orjson
import pyarrow as pa

from warptape.connectors.files.reading import Reading
from warptape.connectors.files.tables.cells import from_numpy, to_numpy
from warptape.connectors.files.tables.delimited import CsvTable
from warptape.connectors.files.tables.table import Chunk, Chunks, Table
from warptape.connectors.files.text import CHUNK_BYTES, LINE_BYTES_MAX, TextFile, printable
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.records import Records

_PREFIX_BYTES = 8  # a mark, the version, and the length of the metadata
_ORDER = np.dtype(dbn.MBOMsg._dtypes)
_ORDER_HEAD = _ORDER.itemsize // 4 | int(dbn.RType.MBO) << 8  # a record's length in words, and its type
_LETTERS = pa.array(["?", *string.ascii_uppercase, "?"])


def dbn_table(file: TextFile, reading: Reading) -> Table:
    with closing(_parts(file)) as parts:
        metadata, first = next(parts), next(parts, b"")
    table: Table
    if len(first) >= _ORDER.itemsize and _are_orders(
        np.frombuffer(first, _ORDER, len(first) // _ORDER.itemsize)
    ):
        table = _Orders(file, metadata)
    else:
        text = _Text(file)
        table = CsvTable(text, text.head(), reading)
        table.first_number = 1
    table.format, table.row_word = "DBN", "record"
    return table


class _Text(TextFile):
    """Any records, as CSV."""

    def __init__(self, file: TextFile) -> None:
        vars(self).update(vars(file))
        self._file = file

    def unpacked(self, chunk_bytes: int) -> Iterator[bytes]:
        transcoder = _Transcoder(self._file, "csv")
        for part in _parts(self._file, chunk_bytes // 2):
            self.progress = self._file.progress
            if text := transcoder.text_of(part):
                yield text
        transcoder.finish()


class _Orders(Table):
    """Nothing but MBO records, which are too many to be spelled out."""

    def __init__(self, file: TextFile, metadata: bytes) -> None:
        self.name, self.path, self._file = file.name, file.path, file
        self.column_names = [*(_ORDER.names or ())[1:], "symbol"]
        self._transcoder = _Transcoder(file, "json")
        self._transcoder.text_of(metadata)
        self._symbols: dict[int, str] = {}  # by instrument and day

    def chunks(self, names: list[str]) -> Chunks:
        rest, done = b"", 0
        with closing(_parts(self._file, CHUNK_BYTES * 2)) as parts:
            next(parts)
            for part in parts:
                data = rest + part
                orders = np.frombuffer(data, _ORDER, len(data) // _ORDER.itemsize)
                rest, done, self.progress = data[orders.nbytes :], done + len(orders), self._file.progress
                if not _are_orders(orders):
                    raise _unreadable(self._file, "it has other records among its orders")
                if len(orders):
                    columns = pa.record_batch([self._column(orders, name) for name in names], names)
                    yield Chunk(columns, np.arange(done - len(orders) + 1, done + 1))
        if rest:
            raise _unreadable(self._file, "it is truncated")

    def _column(self, orders: Records, name: str) -> pa.Array:
        if name == "symbol":
            return self._symbols_of(orders)
        if _ORDER[name].kind == "S":
            codes = from_numpy(
                orders[name].view(np.uint8).astype(np.int64).clip(ord("@"), ord("[")) - ord("@")
            )
            return pa.DictionaryArray.from_arrays(codes, _LETTERS, safe=False)
        return from_numpy(orders[name].astype(np.int64))

    def _symbols_of(self, orders: Records) -> pa.Array:
        days = (orders["ts_recv"] // np.uint64(DAY_NS)).view(np.int64)
        pairs = days << 32 | orders["instrument_id"]
        keys, places = [int(pairs[0])], np.zeros(len(pairs), np.int64)
        if (pairs != keys[0]).any():
            encoded = from_numpy(pairs).dictionary_encode()
            keys, places = encoded.dictionary.to_pylist(), to_numpy(encoded.indices).astype(np.int64)
        if not all(map(self._symbols.__contains__, keys)):
            examples = np.empty(len(keys), np.int64)
            examples[places] = np.arange(len(orders))
            lines = self._transcoder.text_of(orders[examples].tobytes()).splitlines()
            self._symbols = {
                key: orjson.loads(line)["symbol"] or "" for key, line in zip(keys, lines, strict=True)
            }
        symbols = pa.array([self._symbols[key] for key in keys])
        return pa.DictionaryArray.from_arrays(from_numpy(places), symbols, safe=False)


class _Transcoder:
    def __init__(self, file: TextFile, encoding: str) -> None:
        self._file, self._text = file, io.BytesIO()
        form = dbn.Encoding(encoding), dbn.Compression("none")
        self._transcoder = dbn.Transcoder(self._text, *form, pretty_ts=False, map_symbols=True)

    def text_of(self, data: bytes) -> bytes:
        self._text.seek(0)
        self._text.truncate()
        try:
            self._transcoder.write(data)
            self._transcoder.flush()
        except BaseException as error:
            # Some damage makes the library panic, with an exception that cannot be imported.
            if not isinstance(error, dbn.DBNError | ValueError) and type(error).__name__ != "PanicException":
                raise
            raise _unreadable(self._file, printable(str(error))) from None
        return self._text.getvalue()

    def finish(self) -> None:
        if self._transcoder.buffer():
            raise _unreadable(self._file, "it is truncated")


def _parts(file: TextFile, chunk_bytes: int = CHUNK_BYTES) -> Generator[bytes, None, None]:
    """The metadata, and then the records' bytes."""
    chunks, head = file.unpacked(chunk_bytes), b""
    for chunk in chunks:
        head += chunk
        if (size := _PREFIX_BYTES + int.from_bytes(head[4:_PREFIX_BYTES], "little")) > LINE_BYTES_MAX:
            raise _unreadable(file, f"its metadata is over the limit of {LINE_BYTES_MAX >> 20} MB")
        if len(head) >= size:
            yield from filter(None, chain([head[:size], head[size:]], chunks))
            return
    raise _unreadable(file, "it is truncated")


def _are_orders(orders: Records) -> bool:
    return bool((orders.view(np.uint16)[:: _ORDER.itemsize // 2] == _ORDER_HEAD).all())


def _unreadable(file: TextFile, cause: str) -> WarptapeError:
    return WarptapeError(f"{file.name}: the DBN file cannot be read ({cause})")
