"""Draws the comparisons in `results/` as PNG files beside them."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS

CHARTED = ("job_f", "kafka", "throughput", "small_batch", "indicators", "depth", "crossover")
OURS, PEERS = "#1f6feb", "#9aa4b1"
Rows = list[dict[str, str]]


def bars(rows: Rows) -> Figure:
    """A panel for each measure on which subjects are compared."""
    measures = defaultdict(list)
    for row in rows:
        measures[row["measure"], row["unit"]].append(row)
    panels = {key: found for key, found in measures.items() if len(found) > 1 and ", stage" not in key[0]}
    heights = [len(found) + 1.5 for found in panels.values()]
    figure = Figure((8, 0.25 * sum(heights) + 0.5), layout="constrained")
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
    for (axes,), ((measure, unit), found) in zip(grid, panels.items(), strict=True):
        subjects = [row["subject"] for row in found]
        colours = [
            OURS if re.match("warptape|[CG]PU|one core|all cores", name) else PEERS for name in subjects
        ]
        drawn = axes.barh(subjects, [float(row["value"]) for row in found], color=colours)
        axes.bar_label(
            drawn, fmt=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}", padding=3
        )
        axes.set(xticks=[], xmargin=0.15, frame_on=False)
        axes.set_title(f"{measure} ({unit})", loc="left", fontsize=10)
        axes.invert_yaxis()
    return figure


def crossover(rows: Rows) -> Figure:
    lines = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        features, size = row["measure"].split(", batch of ")
        lines[features][row["subject"]][int(size)] = float(row["value"])
    figure = Figure((10, 3.2), layout="constrained")
    for axes, (features, devices) in zip(
        figure.subplots(1, len(lines), sharey=True), lines.items(), strict=True
    ):
        for (device, times_us), colour in zip(devices.items(), (PEERS, OURS), strict=False):
            axes.loglog(list(times_us), list(times_us.values()), ".-", color=colour, label=device)
        axes.set(title=features, xlabel="events in a batch")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("µs for the batch")
    figure.axes[0].legend()
    return figure


def draw(path: Path) -> None:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    figure = crossover(rows) if path.stem == "crossover" else bars(rows)
    figure.supxlabel(rows[0]["hardware"], fontsize=8)
    figure.savefig(path.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    for path in sorted(RESULTS.glob("*.csv")):
        if path.stem in CHARTED:
            draw(path)
