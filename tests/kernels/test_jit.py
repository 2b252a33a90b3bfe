import os
import subprocess
import sys
from importlib import import_module

import pytest

from warptape.kernels.errors import WarptapeError

MODULE = """
from warptape.kernels.native.jit import kernel

@kernel
def one():
    return 1
"""
CALLER = """
from warptape.kernels.native.jit import kernel
from warptape_callee import value

@kernel
def answer():
    return value()
"""
CALLEE = """
from warptape.kernels.native.jit import subroutine

@subroutine
def value():
    return {}
"""


def test_having_nowhere_to_keep_kernels_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "homeless.py").write_text(MODULE)
    for folder in ("cache", "__pycache__"):  # a file in a folder's place stops even root
        (tmp_path / folder).touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WarptapeError, match="cache/warptape: set XDG_CACHE_HOME to a writable folder"):
        import_module("homeless")


@pytest.mark.parametrize("has_cache_folder", [True, False])
def test_a_changed_callee_is_compiled_again(tmp_path, has_cache_folder):
    (tmp_path / "caller.py").write_text(CALLER)
    if not has_cache_folder:
        (tmp_path / "cache").touch()
    command = [sys.executable, "-B", "-c", "import caller; print(caller.answer())"]
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    for value in (22, 333):
        (tmp_path / "warptape_callee.py").write_text(CALLEE.format(value))
        assert int(subprocess.check_output(command, cwd=tmp_path, env=variables)) == value
