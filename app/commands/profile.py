"""`warptape profile`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warptape.commands.options import FEATURE_OPTIONS, FILE_OPTIONS, FORMAT_OPTION, with_settings

if TYPE_CHECKING:
    from warptape.settings import Settings


@with_settings(*FEATURE_OPTIONS, FORMAT_OPTION, *FILE_OPTIONS)
def profile(
    settings: "Settings",
    paths: Annotated[
        list[Path] | None, typer.Argument(metavar="[PATH...]", help="Files. [default: a simulated market]")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="The most time to measure.")] = 3,
) -> None:
    """Show where a configuration's time and memory go, and what to change."""
    from warptape.monitor.summary import plain_table, show
    from warptape.tools import profiling

    found = profiling.profile(settings, paths or [], seconds)
    total_s = sum(found.stage_s.values())
    typer.echo(
        f"{found.events:,} events of {found.instruments:,} instrument{'s' * (found.instruments != 1)} "
        f"from {found.source} made "
        f"{found.rows:,} rows on the {found.device.upper()}: "
        f"{found.events / total_s:,.0f} events/s on one thread"
    )
    table = plain_table("stage", "ns/event", "share")
    for stage, stage_s in found.stage_s.items():
        table.add_row(stage, f"{stage_s / found.events * 1e9:,.0f}", f"{stage_s / total_s:.0%}")
    show(table, sys.stdout)
    typer.echo(f"host memory: {found.host_memory_bytes >> 20:,} MB at most")
    if found.device == "gpu":
        busy_share = (found.stage_s["features"] + found.stage_s["models"]) / total_s
        typer.echo(
            f"GPU: in use for {busy_share:.0%} of the time, with {found.gpu_memory_bytes >> 20:,} MB reserved"
        )
    typer.echo(f"bottleneck: {found.bottleneck}\nto go faster: {profiling.advice(found, settings)}")
