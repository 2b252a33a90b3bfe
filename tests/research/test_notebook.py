import json
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

NOTEBOOK = Path(__file__).parents[2] / "examples/research.ipynb"


def test_the_notebook_goes_from_history_to_a_live_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert not cell["outputs"]
            exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
    assert names["swept"]["trades"] > 50
    assert "position" in tomllib.loads((tmp_path / "live.toml").read_text())["features"]
