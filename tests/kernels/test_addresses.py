import numpy as np
import pytest

from warptape.kernels.native.addresses import address_of
from warptape.kernels.records import EVENT


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(0),
        np.zeros(9, EVENT)[3:],
        np.zeros(9, EVENT)["instrument"],
        np.zeros((4, 5))[1:, 2:],
        np.zeros(9, EVENT).view(np.recarray),
        np.frombuffer(b"read only", np.uint8, offset=3),
    ],
)
def test_an_arrays_address_is_the_one_that_numpy_gives(array):
    assert address_of(array) == array.ctypes.data


@pytest.mark.parametrize("other", [None, bytearray(64), memoryview(b"text"), np.zeros(1, EVENT)[0]])
def test_only_an_array_has_an_address(other):
    with pytest.raises(TypeError, match="NumPy array"):
        address_of(other)
