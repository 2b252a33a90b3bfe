"""`warptape dataset`, `batch`, `sweep`, `backtest` and `promote`."""

import logging
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from warptape.commands.options import FEATURE_OPTIONS, FILE_OPTIONS, PERIOD_OPTIONS, option, with_settings
from warptape.kernels.errors import WarptapeError

if TYPE_CHECKING:
    from warptape.settings import Settings

log = logging.getLogger(__name__)

Paths = Annotated[list[Path], Argument(metavar="PATH...", help="Files or folders that `replay` reads.")]
Ray = Annotated[str | None, Option(metavar="HOST:PORT|auto", help="Run on this Ray cluster.")]
Results = Annotated[
    Path | None, Option(metavar="FILE.parquet", help="A sweep's results, to take the best of.")
]
Fixed = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="A parameter; repeatable.")]
By = Annotated[Literal["sharpe", "pnl"], Option(help="What makes a set the best.")]
_OPTION = {each.name: each for each in FEATURE_OPTIONS}
_BAR_OPTIONS = (_OPTION["bar"], _OPTION["bar_origin"], _OPTION["empty_bars"])
_INPUT_OPTIONS = (*FILE_OPTIONS, *PERIOD_OPTIONS)
_DATASET_OPTIONS = (
    *(each for each in FEATURE_OPTIONS if each.name != "max_batch"),
    *_INPUT_OPTIONS,
    option("label_end", bool, None, "Add the column label_end_ts, which purged splits need.", "--label-end"),
)


@with_settings(*_DATASET_OPTIONS)
def dataset(
    settings: "Settings",
    paths: Paths,
    out: Annotated[Path, Option(metavar="FILE.parquet", help="The file to write.")],
) -> None:
    """Write a training set: a replay's rows, with the forward-looking [labels] of the configuration."""
    from warptape.researching import open_dataset
    from warptape.settings.ignored import warn_of_ignored
    from warptape.stream.pipeline import tune_interpreter

    warn_of_ignored(settings, "dataset")
    _check_parquet(out, paths)
    tune_interpreter()
    log.info("wrote %s rows to %s", f"{open_dataset(paths, settings).write(out):,}", out)


@with_settings(*_DATASET_OPTIONS)
def batch(
    settings: "Settings",
    paths: Paths,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, for a Parquet file from each task.")],
    shards: Annotated[
        int, Option(min=1, max=1024, metavar="N", help="Tasks that share each path's symbols.")
    ] = 1,
    ray: Ray = None,
) -> None:
    """Replay many days or symbols as separate tasks, here or on Ray. Each path starts with fresh state."""
    from warptape.researching import run_batch

    log.info("wrote %s rows to %s", f"{run_batch(paths, settings, out, shards, ray):,}", out)


@with_settings(*_BAR_OPTIONS, _OPTION["device"], _OPTION["threads"], *_INPUT_OPTIONS)
def sweep(
    settings: "Settings",
    paths: Paths,
    out: Annotated[Path, Option(metavar="FILE.parquet", help="The file to write.")] = Path("results.parquet"),
    by: By = "sharpe",
    ray: Ray = None,
) -> None:
    """Run every parameter set of the configuration's [strategy], and write a row of results for each."""
    import pyarrow.parquet as pq

    from warptape.connectors.replacing import replacing
    from warptape.research.grid import best_of_folds, ranked
    from warptape.researching import run_sweep

    _check_parquet(out, paths)
    with replacing(out) as unfinished:
        pq.write_table(results := run_sweep(paths, settings, ray), unfinished)
    log.info("wrote %s rows to %s", f"{len(results):,}", out)
    parameters = list(settings.strategy.grid)
    subject = f"{by}, as means over the symbols" if "symbol" in results.column_names else by
    for row in best_of_folds(results, parameters, by) or ranked(results, parameters, by)[:1].to_pylist():
        log.info("best by %s: %s", subject, _described(row))


@with_settings(*_BAR_OPTIONS, *_INPUT_OPTIONS)
def backtest(
    settings: "Settings",
    paths: Paths,
    results: Results = None,
    top: Annotated[int, Option(min=1, max=100, metavar="N", help="How many of the best sets.")] = 3,
    fixed: Fixed = None,
    by: By = "sharpe",
    out: Annotated[Path, Option(metavar="DIR", help="For the report, trades and equity.")] = Path("backtest"),
) -> None:
    """Run a few sets in detail, with orders, sizing and limits, and write an HTML report."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from warptape.research.backtest.portfolio import run_backtest
    from warptape.research.backtest.report import report_page
    from warptape.researching import choose_sets, open_recorded_data, read_results
    from warptape.settings.ignored import warn_of_ignored

    warn_of_ignored(settings, "backtest")
    _check_parquet(out / "trades.parquet", paths)
    table = read_results(results)
    data = open_recorded_data(paths, settings)
    backtests = []
    sets = choose_sets(settings, table, _values(fixed), by, top)
    out.mkdir(parents=True, exist_ok=True)
    for chosen in sets:
        backtests.append(run_backtest(data, settings.strategy, chosen))
        log.info("%s", _described(chosen | backtests[-1].summary))
    for name in ("trades", "equity"):
        parts = [getattr(each, name) for each in backtests]
        ranks = [part.add_column(0, "rank", pa.repeat(rank, len(part))) for rank, part in enumerate(parts, 1)]
        pq.write_table(pa.concat_tables(ranks), out / f"{name}.parquet")
    page = report_page(backtests, settings.strategy, data.output, table, by)
    (out / "report.html").write_text(page, encoding="utf-8")
    log.info("wrote report.html, trades.parquet and equity.parquet to %s", out)


def promote(
    config: Annotated[Path, Option("-c", "--config", metavar="FILE", help="The strategy.")],
    results: Results = None,
    fixed: Fixed = None,
    by: By = "sharpe",
    bar: Annotated[str | None, Option(metavar="LENGTH", help="The sweep's, if it was given one.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE.toml", help="[default: stdout]")] = None,
) -> None:
    """Turn one parameter set into a live configuration, whose column `position` is the sweep's signal."""
    from warptape.api import research

    inputs = [path for path in (config, results) if path and path.exists()]
    if out and out.exists() and any(map(out.samefile, inputs)):
        raise WarptapeError(f"--out is {out}, which is an input: give another path")
    text = research.promote(config, results=results, parameters=_values(fixed), by=by, bar=bar)
    if out:
        out.write_text(text, encoding="utf-8")
    else:
        typer.echo(text, nl=False)


def _check_parquet(out: Path, inputs: Sequence[Path]) -> None:
    if out.suffix.lower() != ".parquet":
        raise WarptapeError(f"--out is {out}: give a path that ends in .parquet")
    if any(out.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise WarptapeError(f"--out is {out}, which is an input or inside one: give another path")


def _values(definitions: list[str] | None) -> dict[str, Any]:
    values = {}
    for definition in ",".join(definitions).split(",") if definitions else []:
        name, equals, text = (part.strip() for part in definition.partition("="))
        if not equals:
            raise WarptapeError(f"--set {definition!r}: write NAME=VALUE, as in --set fast=10")
        try:
            values[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[name] = text  # a duration
    return values


def _described(row: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value:.10g}" if isinstance(value, float) else f"{key}={value}" for key, value in row.items()
    )
