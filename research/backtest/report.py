"""One HTML page that needs no network: the parameter heat map, equity and drawdown."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
import pyarrow as pa
import pyarrow.compute as pc
from plotly.offline import get_plotlyjs

from warptape.kernels.array_types import Ints
from warptape.kernels.features.spec import OutputSpec, duration_ns
from warptape.research.backtest.portfolio import Backtest
from warptape.research.grid import Measure, best_of_folds, ranked
from warptape.research.strategy import COSTS, RULES, Strategy

_CELLS_MAX, _STRETCHES_MAX = 200, 1500
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
td, th { padding: .3em .8em; text-align: right; border-bottom: 1px solid #ddd }
.facts td, .facts th { text-align: left; vertical-align: top; white-space: pre-wrap }"""


def report_page(
    backtests: Sequence[Backtest],
    strategy: Strategy,
    output: OutputSpec,
    results: pa.Table | None,
    by: Measure,
) -> str:
    parameters = list(backtests[0].parameters)
    sections = {
        "What was tested": _facts(backtests[0], strategy, output),
        "Backtests": _table([each.parameters | each.summary for each in backtests]),
    }
    if results is not None and parameters:
        if folds := best_of_folds(results, parameters, by):
            sections["Walk-forward: each fold's best set in sample, and out of sample (oos)"] = _table(folds)
        title = f"The sweep's best {by}{', in sample in the last fold' if folds else ''}"
        sections[title] = _chart(_heat_map(ranked(results, parameters, by), parameters, by))
    sections["Equity"] = _chart(go.Figure([_curve(each, "equity", 1) for each in backtests]))
    sections["Drawdown"] = _chart(go.Figure([_curve(each, "drawdown", -1) for each in backtests]))
    body = "".join(f"<h2>{escape(title)}</h2>\n{content}\n" for title, content in sections.items())
    head = f'<meta charset="utf-8"><title>Backtest</title><style>{_STYLE}</style>'
    head += f"<script>{get_plotlyjs()}</script>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}</body></html>\n'


def _facts(backtest: Backtest, strategy: Strategy, output: OutputSpec) -> str:
    def listed(values: Mapping[str, Any]) -> str:
        return "\n".join(f"{key} = {value}" for key, value in values.items())

    first, last = backtest.equity["ts"].to_numpy()[[0, -1]].astype("M8[ns]").astype("M8[s]")
    on, is_quoted = strategy.decides_on(output), strategy.fills == "quotes"
    facts = {
        "Symbols": listed(strategy.legs) or ", ".join(backtest.markets),
        "Bars": f"{output.bar_text}, closing from {first} to {last} UTC" * (on == "bar"),
        "Decisions": f"at each {on}, from {first} to {last} UTC" * (on != "bar"),
        "Fills": f"at the bid or the ask, {strategy.delay / 1e6:g} ms after each decision" * is_quoted,
        "Strategy": listed(strategy.model_dump(include=set(RULES), exclude_none=True)),
        "Features": listed(output.features),
        "Costs": listed(strategy.model_dump(include=set(COSTS), exclude_defaults=True)) or "none",
        "Execution": listed(strategy.backtest.model_dump(exclude_none=True)),
    }
    rows = (f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in facts.items() if text)
    return f"<table class=facts>{''.join(rows)}</table>"


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    def cells(tag: str, values: Any) -> str:
        texts = ("" if x is None else f"{x:,.10g}" if isinstance(x, float) else str(x) for x in values)
        return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"

    return f"<table>{cells('th', rows[0])}{''.join(cells('td', row.values()) for row in rows)}</table>"


def _heat_map(sets: pa.Table, parameters: list[str], by: Measure) -> go.Figure:
    """Over the two parameters with the most values. A cell has the best of the sets that fall in it.

    The sets come best first.
    """
    names = sorted(parameters, key=lambda name: -len(sets[name].unique()))[:2]
    labels = [[""], [""]]
    places = [np.zeros(len(sets), int)] * 2
    for side, name in enumerate(names):
        labels[side], places[side] = _axis(sets[name])
    cells = np.full((len(labels[1]), len(labels[0])), np.nan)
    np.fmax.at(cells, (places[1], places[0]), sets[by].to_numpy())
    figure = go.Figure(go.Heatmap(z=cells, x=labels[0], y=labels[1], colorscale="RdBu", zmid=0))
    if sets[by][0].is_valid:
        best = ", ".join(f"{name}={sets[name][0]}" for name in parameters)
        figure.add_annotation(
            x=int(places[0][0]),
            y=int(places[1][0]),
            text=escape(f"best: {best}"),
            bgcolor="white",
            arrowhead=2,
        )
    titles = [*names, ""]
    figure.update_xaxes(title=titles[0], type="category")
    return figure.update_yaxes(title=titles[1], type="category")


def _axis(parameter: pa.ChunkedArray) -> tuple[list[str], Ints]:
    """The labels of its cells, in rising order, and each set's cell."""
    values = sorted(parameter.unique().to_pylist(), key=lambda x: duration_ns(x) if isinstance(x, str) else x)
    step = -(-len(values) // _CELLS_MAX)
    cells = (values[first : first + step] for first in range(0, len(values), step))
    labels = [escape(f"{cell[0]} to {cell[-1]}" if cell[1:] else str(cell[0])) for cell in cells]
    return labels, pc.index_in(parameter, pa.array(values, parameter.type)).to_numpy() // step


def _curve(backtest: Backtest, column: str, sign: int) -> go.Scatter:
    """Thinned to the lowest and highest point of each stretch, so that no extreme is lost."""
    values = sign * backtest.equity[column].to_numpy()
    kept = {0, len(backtest.equity) - 1}
    for stretch in np.array_split(np.arange(len(values)), min(len(values), _STRETCHES_MAX)):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    points = sorted(kept)
    name = ", ".join(f"{key}={value}" for key, value in backtest.parameters.items())
    times = backtest.equity["ts"].to_numpy()[points].astype("M8[ns]").astype("M8[s]")
    return go.Scatter(x=times, y=values[points], name=escape(name), mode="lines")


def _chart(figure: go.Figure) -> str:
    figure.update_layout(template="plotly_white", margin={"t": 10})
    return str(figure.to_html(full_html=False, include_plotlyjs=False, default_height=420))
