import os

import numpy as np
import pytest

from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ROW
from warptape.stream import checkpoint
from warptape.stream.checkpoint import DamagedCheckpoint, read_checkpoint, write_checkpoint

ARRAYS = {
    "state/windows": np.arange(24.0).reshape(4, 6)[:, ::2],
    "columns": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "rows": np.ones(2, ROW),
    "names": np.array(["BRK.B", "é"]),
    "clock": np.array(7),
    "none": np.zeros((0, 3)),
}


def assert_is_whole(path):
    description, arrays = read_checkpoint(path)
    assert description == {"position": [1, 2]} and arrays.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


@pytest.fixture
def path(tmp_path):
    write_checkpoint(tmp_path / "a.npz", {"position": [1, 2]}, ARRAYS)
    return tmp_path / "a.npz"


def test_arrays_come_back_exactly_and_numpy_can_read_them(path):
    assert_is_whole(path)
    with np.load(path) as archive:
        assert archive["names"].tolist() == ["BRK.B", "é"]


def test_no_changed_byte_or_cut_goes_unnoticed(path):
    whole = path.read_bytes()
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1 << index % 8]) + whole[index + 1 :])
        try:
            assert_is_whole(path)  # some of a zip's bytes, such as dates, mean nothing
        except DamagedCheckpoint as error:
            assert str(path) in str(error)
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(DamagedCheckpoint):
            read_checkpoint(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        write_checkpoint(path, {}, {})
    assert list(path.parent.iterdir()) == [path]
    assert_is_whole(path)


def test_a_later_format_is_refused_and_not_called_damaged(path, monkeypatch):
    monkeypatch.setattr(checkpoint, "VERSION", 1)
    with pytest.raises(WarptapeError, match="has format version 2") as raised:
        read_checkpoint(path)
    assert not isinstance(raised.value, DamagedCheckpoint)
