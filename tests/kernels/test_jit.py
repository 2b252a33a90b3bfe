from importlib import import_module

import pytest

from warptape.kernels.errors import WarptapeError

MODULE = """
from warptape.kernels.jit import kernel

@kernel
def one():
    return 1
"""


def test_having_nowhere_to_keep_kernels_names_the_setting(tmp_path, monkeypatch):
    (tmp_path / "homeless.py").write_text(MODULE)
    for folder in ("cache", "__pycache__"):  # a file in a folder's place stops even root
        (tmp_path / folder).touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(WarptapeError, match="cache/warptape: set XDG_CACHE_HOME to a writable folder"):
        import_module("homeless")
