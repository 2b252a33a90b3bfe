"""What kernels/native/ relies on inside Numba. A failure after an upgrade says what to mend."""

import re
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import cgutils
from numba.core.datamodel import default_manager
from numba.core.registry import cpu_target

from warptape.kernels.native import jit, stages
from warptape.kernels.native.addresses import longs_at

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "kernels/native"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """Numba cannot show the code of a kernel that it has loaded."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def changed(what):
    return f"Numba {numba.__version__} has changed {what}"


def code_of(compiled, *arguments):
    compiled(*arguments)
    return compiled.inspect_llvm(compiled.signatures[0])


def doubling(x):
    return 2 * x


@jit.subroutine
def often_run(address):
    return longs_at(address)[0]


@jit.rare_subroutine
def seldom_run(address):
    return longs_at(address)[1]


def calling_both(address):
    return often_run(address) + seldom_run(address)


def weighing(record, step_count):
    table, weight = record[0]
    longs_at(weight)[0] = table[1, 2] + table.shape[0] * table.shape[1] * step_count
    return stages.FINISHED


def test_every_helper_that_intrinsics_call_is_there():
    owners = {"cgutils": cgutils, "context": cpu_target.target_context}
    missing = [
        f"{path.name}: {owner}.{name}"
        for path in NATIVE.glob("*.py")
        for owner, name in re.findall(r"\b(cgutils|context)\.(\w+)", path.read_text())
        if not hasattr(owners[owner], name)
    ]
    assert not missing, changed("its helpers for writing LLVM")


def test_an_array_is_laid_out_as_a_stage_writes_it():
    members = default_manager[numba.float64[:, ::1]]._fields
    expected = ("meminfo", "parent", "nitems", "itemsize", "data", "shape", "strides")
    assert members == expected, changed("the layout of arrays: see `_words_of` in stages.py")


def test_a_kernel_can_be_called_by_its_address():
    result = np.zeros(1, np.int64)
    stage = stages.stage_over(jit.kernel(weighing), (np.arange(6).reshape(2, 3), result.ctypes.data))
    stage.run(10)
    assert result[0] == 65, changed("how kernels are called: see `entry_of` in jit.py")


def test_a_kernel_is_cached_where_it_is_told(tmp_path):
    compiled = jit.kernel(doubling)
    compiled(1)
    is_there = jit.is_cached(compiled) and Path(compiled.stats.cache_path).is_relative_to(tmp_path)
    assert is_there, changed("how it finds its cache: see `_cache_for` in jit.py")


def test_options_can_be_set_after_a_kernel_is_declared():
    message = changed("`targetoptions` or `_nrt`: see `lean_kernel` and `brief_kernel` in jit.py")
    assert "PyEval_SaveThread" not in code_of(jit.brief_kernel(doubling), 1), message
    lean = jit.lean_kernel(doubling)
    assert "PyEval_SaveThread" in code_of(lean, 1.0), message
    assert not lean.overloads[lean.signatures[0]].target_context.enable_nrt, message


def test_subroutines_are_inlined_or_called_as_declared():
    words = np.array([3, 4])
    code = code_of(jit.kernel(calling_both), words.ctypes.data)
    calls = re.findall(r"call .*(often_run|seldom_run)", code)
    assert set(calls) == {"seldom_run"}, changed("how it links functions: see linking.py")


def test_private_options_are_used_only_in_native():
    """Ruff bans the private modules elsewhere, but cannot see these."""
    private = re.compile(r"\b(_nrt|targetoptions|pipeline_class|no_c\w+_wrapper|CACHE_DIR)\b|\.overloads\b")
    folders = ("app", "research", "connectors", "stream", "kernels")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert {path.parent for path in sources if private.search(path.read_text())} == {NATIVE}
