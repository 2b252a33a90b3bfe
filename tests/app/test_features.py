"""`warptape features`, and the page that it writes."""

import json
import re
from pathlib import Path

from support.command import warptape
from warptape.kernels.features.catalogue import catalogue
from warptape.kernels.features.parser import parse
from warptape.research.labels.entries import LABEL_ENTRIES


def test_the_manuals_page_is_current():
    page = (Path(__file__).parents[2] / "docs/functions.md").read_text(encoding="utf-8")
    assert warptape("features", "--markdown").stdout == page, (
        "run: warptape features --markdown > docs/functions.md"
    )


def test_an_entry_is_found_by_any_of_its_names_or_by_a_word():
    text = warptape("features", "STDDEV").stdout
    assert all(
        part in text for part in ("std(x, n, ddof=0", "sqrt(variance(x, n, ddof", "n values", "std(last, 20)")
    )
    assert "sma(" not in text
    assert "parkinson(" in warptape("features", "volatility").stdout
    assert "did you mean 'bollinger'?" in warptape("features", "bolinger", status=1).stderr


def test_a_search_lists_the_entries_that_have_all_of_its_words():
    found = re.findall(r"^  (\w+)", warptape("features", "Adaptive", "kaufman").stdout, re.MULTILINE)
    assert found == ["KAMA"]
    assert all(part in warptape("features", "max").stdout for part in ("max(*series)", "MAX(real"))


def test_a_search_finds_labels_and_the_longer_names_that_end_in_its_word():
    assert "triple_barrier(x" in warptape("features", "triple", "barrier").stdout
    assert "only a label" in warptape("features", "forward_return").stdout
    assert "See also rolling_median" in warptape("features", "median").stdout


def test_an_editor_is_given_a_snippet_of_each_entry():
    snippets = json.loads(warptape("features", "--snippets").stdout)
    assert set(snippets) == {
        entry.name for entry in (*catalogue(), *LABEL_ENTRIES) if not entry.name.startswith("_")
    }
    assert snippets["KAMA"]["body"] == "KAMA(${1:real}, timeperiod=${2:30})"
    assert [snippets[name]["body"] for name in ("atr", "vwap", "mid")] == ["atr(n=${1:14})", "vwap()", "mid"]
    for snippet in snippets.values():
        parse(re.sub(r"\$\{\d+:(.*?)\}", r"\1", snippet["body"]))
