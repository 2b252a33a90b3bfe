"""Arrow columns as NumPy arrays. Clean columns take paths that do not make Arrow import pandas."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from warptape.kernels.records import Records

UNREADABLE = np.inf
"""Stands for a cell that is neither empty, which is NaN, nor a finite number."""

_EMPTY = r"(?i)^(|nan|na|n/a|null|none)$"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
SPACES = r" '\x{a0}\x{202f}\x{2019}"
_GROUPED = {
    ".": rf"^[-+]?[1-9]\d{{0,2}}([,{SPACES}]\d{{3}})+(\.\d*)?$",
    ",": rf"^[-+]?[1-9]\d{{0,2}}([.{SPACES}]\d{{3}})+(,\d*)?$",
}


class AmbiguousCell(Exception):
    """A cell that can be read in two ways, with nothing in its table to say which."""

    def __init__(self, column: pa.Array, mask: Records, advice: str) -> None:
        self.index = int(mask.argmax())
        super().__init__(f"{column[self.index].as_py()!r} {advice}")


def to_numpy(column: pa.Array, null: float = 0) -> Records:
    """A column of numbers, with `null` in place of nulls."""
    if not len(column):
        return np.empty(0, column.type.to_pandas_dtype())
    buffers = [None, column.buffers()[1]]
    without_nulls = pa.Array.from_buffers(column.type, len(column), buffers, 0, column.offset)
    values = np.from_dlpack(without_nulls)
    return np.where(to_mask(column.is_valid()), values, null) if column.null_count else values


def from_numpy(integers: Records) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(integers))]
    return pa.Array.from_buffers(pa.int64(), len(integers), buffers)


def to_mask(column: pa.Array) -> Records:
    return to_numpy(column.cast(pa.uint8())) != 0


def matches(text: pa.Array, pattern: str) -> Records:
    return to_mask(pc.match_substring_regex(text, pattern))


def is_text(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def is_filled(column: pa.Array) -> Records:
    if is_text(column):
        return ~matches(tidy(column), _EMPTY)
    return to_mask(pc.invert(pc.is_null(column, nan_is_null=True)))


def to_text(column: pa.Array) -> pa.Array:
    """Any column as strings. Lists are joined with commas."""
    if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), ",")
    return column.cast(pa.string())


def tidy(column: pa.Array) -> pa.Array:
    text = pc.utf8_trim_whitespace(to_text(column))
    return text.fill_null("") if text.null_count else text  # filling imports pandas


def labels(column: pa.Array) -> tuple[list[str], Records]:
    """A column's distinct values as trimmed text, and each row's index. Nulls are empty text."""
    dictionary, indices = encoded(column)
    return label_texts(dictionary), indices.astype(np.int64, copy=False)


def encoded(column: pa.Array) -> tuple[pa.Array, Records]:
    """Its distinct values, and each row's index among them. That of a null is the one after the last."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        column = to_text(column)
    if not pa.types.is_dictionary(column.type):
        if not column.null_count and column[1:].equals(column[:-1]):  # far quicker than hashing each cell
            return column[:1], np.zeros(len(column), np.int32)
        column = column.dictionary_encode()
    indices = column.indices if column.type.index_type == pa.int64() else column.indices.cast(pa.int32())
    return column.dictionary, to_numpy(indices, null=len(column.dictionary))


def label_texts(dictionary: pa.Array) -> list[str]:
    return [*tidy(dictionary).to_pylist(), ""]


def translate(column: pa.Array, meaning: Callable[[str], Any], dtype: Any) -> Records:
    """Each cell's meaning, which is worked out once for each distinct value."""
    distinct, indices = labels(column)
    return np.array([meaning(text) for text in distinct], dtype).take(indices)


def numbers(column: pa.Array, decimal_mark: str | None) -> Records:
    """Correctly rounded floats. With no known decimal mark, a comma before three digits is ambiguous."""
    if pa.types.is_decimal(column.type) or pa.types.is_float32(column.type):
        column = to_text(column)  # by way of their digits, so that 0.1 is the usual 0.1
        decimal_mark = "."
    if not is_text(column):
        return to_numpy(column.cast(pa.float64(), safe=False), np.nan)
    if decimal_mark != ",":
        try:
            return to_numpy(to_text(column).cast(pa.float64()), np.nan)
        except pa.ArrowInvalid:
            pass
    text = pc.replace_substring(tidy(column), "\N{MINUS SIGN}", "-")
    return _written_numbers(pc.utf8_ltrim(text, "$"), decimal_mark)


def _written_numbers(text: pa.Array, decimal_mark: str | None) -> Records:
    if decimal_mark is None and (doubtful := matches(text, r"^[-+]?[1-9]\d{0,2},\d{3}$")).any():
        raise AmbiguousCell(
            text, doubtful, "may hold a decimal comma or a thousands comma: save plain numbers"
        )
    mark = decimal_mark or "."
    ungrouped = pc.replace_substring_regex(text, rf"[^-\d{mark}]", "")
    text = pc.if_else(pc.match_substring_regex(text, _GROUPED[mark]), ungrouped, text)
    if mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
    readable = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, str(UNREADABLE))
    return np.where(matches(text, _EMPTY), np.nan, to_numpy(readable.cast(pa.float64())))


def refuse_thousands_points(column: pa.Array) -> None:
    """No program writes `5.000` beside `3` unless the point groups thousands."""
    text = tidy(column)
    if (doubtful := matches(text, r"^[1-9]\d{0,2}\.\d\d0$")).any() and matches(text, r"^[1-9]\d{0,2}$").any():
        raise AmbiguousCell(text, doubtful, "may hold a decimal or a thousands point: save plain numbers")


def find_decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """The mark that a fair share of these cells can only be using, if any."""
    votes = {".": 0, ",": 0}
    marked = 0
    for text in map(tidy, filter(is_text, columns)):
        marked += matches(text, "[.,]").sum()
        for mark, other in (".", ","), (",", "."):
            has_mark = matches(text, rf"^[-+$\d{other}{SPACES}]*[{mark}]\d+([eE][-+]?\d+)?$")
            votes[mark] += (has_mark & ~matches(text, _GROUPED[other])).sum()
    likeliest = max(votes, key=votes.__getitem__)
    return likeliest if 10 * votes[likeliest] > marked else None
