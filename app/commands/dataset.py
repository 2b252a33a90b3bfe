"""`warptape dataset` and `warptape batch`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from warptape.commands.options import FEATURE_OPTIONS, FILE_OPTIONS, with_settings
from warptape.kernels.errors import WarptapeError

if TYPE_CHECKING:
    from warptape.settings import Settings

log = logging.getLogger(__name__)

Paths = Annotated[list[Path], Argument(metavar="PATH...", help="Files or folders that `replay` reads.")]
Ray = Annotated[str | None, Option(metavar="HOST:PORT|auto", help="Run on this Ray cluster.")]
_OPTIONS = (*(option for option in FEATURE_OPTIONS if option.name != "max_batch"), *FILE_OPTIONS)


@with_settings(*_OPTIONS)
def dataset(
    settings: "Settings",
    paths: Paths,
    out: Annotated[Path, Option(metavar="FILE.parquet", help="The file to write.")],
) -> None:
    """Write a training set: a replay's rows, with the forward-looking [labels] of the configuration."""
    from warptape.researching import open_dataset
    from warptape.settings.ignored import warn_of_ignored

    warn_of_ignored(settings, "dataset")
    check_parquet(out, paths)
    log.info("wrote %s rows to %s", f"{open_dataset(paths, settings).write(out):,}", out)


@with_settings(*_OPTIONS)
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


def check_parquet(out: Path, inputs: Sequence[Path]) -> None:
    if out.suffix.lower() != ".parquet":
        raise WarptapeError(f"--out is {out}: give a path that ends in .parquet")
    if any(out.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise WarptapeError(f"--out is {out}, which is an input or inside one: give another path")
