"""The examples and tables in the README and in the pages on configuration and Python."""

import re
from pathlib import Path

import pytest

import warptape
from warptape.settings import Settings
from warptape.settings.kafka import KafkaSection
from warptape.settings.outputs import ModelSection
from warptape.settings.root import HealthSection, LimitsSection

ROOT = Path(__file__).parents[2]


def examples(page, language):
    found = re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


@pytest.fixture(autouse=True)
def folder_with_trades(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trades.csv").write_text("timestamp,price,size\n1773151200,10,100\n1773151201,12,100\n")


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page):
    exec("\n".join(examples(page, "python")), {})


@pytest.mark.parametrize("page", ["README.md", "docs/configuration.md"])
def test_the_configurations_give_rows(page):
    for text in examples(page, "toml"):
        Path("my.toml").write_text(text)
        assert warptape.replay("trades.csv", config="my.toml")["flow"].to_pylist() == [0, 100]


def test_every_key_is_documented():
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("configuration", "deployment"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", pages))))
    for section in (Settings, ModelSection, KafkaSection, LimitsSection, HealthSection):
        assert section.model_fields.keys() <= words
