"""Fixtures for the whole suite: real recordings and the GPU."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest_plugins = ["support.broker", "support.network"]

SHARED = Path(os.environ.get("TEST_SHARED_FOLDER", Path(__file__).parents[2] / "shared"))


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        cupy = pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU")
        if not cupy.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings, which may not be redistributed."""
    if not (SHARED / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the real recordings are not in {SHARED}")
    return SHARED / "data"


@pytest.fixture(scope="session")
def real_inputs(request, tmp_path_factory):
    """The real recordings, re-encoded in the formats that warptape reads."""
    if ready := os.environ.get("TEST_INPUTS_FOLDER"):
        return Path(ready)
    data, folder = request.getfixturevalue("real_data"), tmp_path_factory.mktemp("inputs")
    subprocess.run([sys.executable, SHARED / "tools/make_inputs.py", folder, data], check=True)
    return folder
