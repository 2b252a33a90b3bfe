"""Moves the row group that a Parquet footer describes. Arrow joins footers, but cannot change their offsets.

A footer is in Thrift's compact protocol, where a field is known by its number and those of its parents.
"""

_Path = tuple[int, ...]

_GROUP, _CHUNK = (4,), (4, 1)
_OFFSETS = {(*_GROUP, 5), (*_CHUNK, 2), (*_CHUNK, 3, 9), (*_CHUNK, 3, 11)}
"""Those of a group, of a column's chunk, and of that chunk's first page of data and its dictionary."""
_ORDINAL, _ORDINAL_MAX = (*_GROUP, 7), 2**15 - 1
_BOOLEANS, _INTEGERS, _LISTS = (1, 2), (4, 5, 6), (9, 10)
_DOUBLE, _BINARY = 7, 8


def moved(footer: bytes, by_bytes: int, ordinal: int) -> bytes:
    walk = _Walk(footer)
    walk.pass_struct(())
    parts, done = [], 0
    for path, start, stop, value in walk.found:
        value = (
            min(ordinal, _ORDINAL_MAX) if path == _ORDINAL else value and value + by_bytes
        )  # 0 is for none
        parts += [footer[done:start], _varint(value << 1)]
        done = stop
    return b"".join([*parts, footer[done:]])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


class _Walk:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0
        self.found: list[tuple[_Path, int, int, int]] = []

    def pass_struct(self, path: _Path) -> None:
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._unsigned() >> 1
            if head & 15 not in _BOOLEANS:  # whose type is their value
                self._pass_value((*path, number), head & 15)

    def _pass_value(self, path: _Path, kind: int) -> None:
        if kind in _INTEGERS:
            start, value = self._at, self._unsigned() >> 1
            if path in _OFFSETS or path == _ORDINAL:
                self.found.append((path, start, self._at, value))
        elif kind in _LISTS:
            head = self._byte()
            for _ in range(head >> 4 if head >> 4 < 15 else self._unsigned()):
                self._pass_value(path, head & 15)
        elif kind <= _BINARY:
            size_bytes = self._unsigned() if kind == _BINARY else 8 if kind == _DOUBLE else 1
            self._at += size_bytes
        else:
            self.pass_struct(path)

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _unsigned(self) -> int:
        low = self._byte()
        return low if low < 0x80 else low & 0x7F | self._unsigned() << 7
