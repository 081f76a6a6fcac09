"""Draws several servers' results under one load, from the files that `sfi bench load --json` wrote."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.chart import ACCENT, INK, save
from loadtest.console import Json

PANELS: dict[str, Callable[[Json], float]] = {
    "Turns/s": lambda run: run["turns_per_s"],
    "First token, p90 seconds": lambda run: run["all_turns"]["ttft_ms"]["p90"] / 1e3,
    "Whole turn, p90 seconds": lambda run: run["all_turns"]["e2el_ms"]["p90"] / 1e3,
}


def figure_of(runs: dict[str, Json], title: str) -> Figure:
    """The last server is drawn in colour."""
    figure = Figure(figsize=(7.2, 1.1 + 0.4 * len(runs)), layout="constrained")
    figure.suptitle(title, color=INK, x=0.01, ha="left", fontsize=11)
    colours = [INK] * (len(runs) - 1) + [ACCENT]
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (name, figure_in) in zip(panels, PANELS.items(), strict=True):
        bars = axes.barh(list(runs), [figure_in(run) for run in runs.values()], 0.7, color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3, color=INK, fontweight="bold", fontsize=9)
        axes.set_title(name, color=INK, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.tick_params(colors=INK, length=0, pad=6)
        axes.spines[:].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load_chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="each file's name, without its extension, is its label")
    parser.add_argument("--title", required=True)
    parser.add_argument("--out", type=Path, required=True, help="the picture to write")
    options = parser.parse_args()
    runs = {path.stem: json.loads(path.read_text())["results"][0] for path in options.results}
    if idle := [name for name, run in runs.items() if not run["all_turns"]["count"]]:
        parser.error(f"no turn ended in the run of {', '.join(idle)}")
    save(figure_of(runs, options.title), options.out)


if __name__ == "__main__":
    main()
