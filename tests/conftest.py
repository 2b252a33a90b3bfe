"""For the whole suite: which tests run, real recordings and the GPU."""

import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest_plugins = ["support.broker", "support.network"]

SLOW_FIXTURES = {"own_broker", "real_inputs"}


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Plain `pytest` runs the quick tests on two cores. In `addopts` this would hide tests that are named."""
    option = config.option
    if config.args_source == config.ArgsSource.ARGS or option.markexpr or option.keyword or option.lf:
        return
    option.markexpr = "not slow"
    if option.numprocesses is None and not option.usepdb and not hasattr(config, "workerinput"):
        option.numprocesses = 2


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(item.fixturenames) or "emulated" in item.name:  # which waits for g++
        item.add_marker("slow")


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        cupy = pytest.importorskip("cupy", reason="needs CuPy and an NVIDIA GPU")
        if not cupy.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def hdrh():
    """HdrHistogram's own library, to check ours against."""
    if platform.machine() != "x86_64":
        pytest.skip("hdrhistogram is installed only on x86-64")
    import hdrh.log

    return hdrh


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings, which may not be redistributed.

    They are expected where TEST_SHARED_FOLDER says, or else in ../shared if there is such a folder.
    """
    beside = Path(__file__).parents[2] / "shared"
    shared = os.environ.get("TEST_SHARED_FOLDER", beside if beside.exists() else "")
    if not shared:
        pytest.skip("needs real recordings, which may not be redistributed: see TEST_SHARED_FOLDER")
    if not (data := Path(shared, "data")).is_dir():
        pytest.fail(f"the real recordings are not in {data}; to go without, set TEST_SHARED_FOLDER to ''")
    return data


@pytest.fixture(scope="session")
def real_inputs(request, tmp_path_factory):
    """The real recordings, re-encoded in the formats that warptape reads."""
    if ready := os.environ.get("TEST_INPUTS_FOLDER"):
        return Path(ready)
    data, folder = request.getfixturevalue("real_data"), tmp_path_factory.mktemp("inputs")
    subprocess.run([sys.executable, data.parent / "tools/make_inputs.py", folder, data], check=True)
    return folder
