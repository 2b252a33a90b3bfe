"""`warptape features`, and the page that it writes."""

from pathlib import Path

from support.command import warptape


def test_the_manuals_page_is_current():
    page = (Path(__file__).parents[2] / "docs/functions.md").read_text(encoding="utf-8")
    assert warptape("features", "--markdown").stdout == page, (
        "run: warptape features --markdown > docs/functions.md"
    )


def test_an_entry_is_found_by_any_of_its_names_or_by_a_word():
    text = warptape("features", "STDDEV").stdout
    assert all(part in text for part in ("std(x, n)", "sqrt(variance(x, n))", "n values", "std(last, 20)"))
    assert "sma(" not in text
    assert "parkinson(" in warptape("features", "volatility").stdout
    assert "did you mean 'bollinger'?" in warptape("features", "bolinger", status=1).stderr
