"""The chart of decode throughput against context."""

from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.cases import CHART_MODEL, baseline_tokens_per_s, length_name, measured
from loadtest.console import Json

# The background is transparent, and these mid-tones show on light and dark pages alike.
INK, ACCENT, SECOND, THIRD = "#7a828c", "#2f81f7", "#d9822b", "#3fa66b"


class Point(NamedTuple):
    context: int
    rows: int
    fast: float
    dense: float | None
    exact: float | None
    baseline: float


def points_of(results: Json) -> list[Point]:
    """For each context, the case with the most rows that has a baseline."""
    others = [measured(results, policy) for policy in ("dense", "exact")]
    points = {}
    for case, entry in sorted(measured(results, "fast").items()):
        if case.model == CHART_MODEL and (baseline := baseline_tokens_per_s(results, case)):
            dense, exact = (entries.get(case, {}).get("tokens_per_s") for entries in others)
            points[case.context] = Point(case.context, case.rows, entry["tokens_per_s"], dense, exact, baseline)
    return sorted(points.values())


def figure_of(points: list[Point], device: str) -> Figure:
    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    series = [("Dense baseline (cuBLAS, cuDNN)", INK, [point.baseline for point in points])]
    if all(point.dense for point in points):
        series.append(("sfi, dense", SECOND, [point.dense or 0 for point in points]))
    if all(point.exact for point in points):
        series.append(("sfi, exact, if nine drafts in ten stand", ACCENT, [point.exact or 0 for point in points]))
    series.append(("sfi, fast, which approximates", THIRD, [point.fast for point in points]))
    width = 0.78 / len(series)
    for index, (name, colour, rates) in enumerate(series):
        places = [place + (index - (len(series) - 1) / 2) * width for place in range(len(points))]
        bars = axes.bar(places, rates, 0.9 * width, color=colour, label=name)
        if colour in (ACCENT, THIRD):
            ratios = [f"{rate / point.baseline:.1f}×" for rate, point in zip(rates, points, strict=True)]
            axes.bar_label(bars, ratios, padding=3, color=colour, fontweight="bold", fontsize=9)

    names = [f"{length_name(point.context)} context\n{point.rows} at once" for point in points]
    axes.set_xticks(range(len(points)), names)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.margins(y=0.12)
    axes.tick_params(colors=INK, length=0, pad=6)
    axes.spines[:].set_visible(False)
    axes.grid(axis="y", color=INK, alpha=0.25, linewidth=0.6)
    axes.set_axisbelow(True)
    axes.set_title(f"Decode tokens/s: {CHART_MODEL} in bf16 on one {device}", color=INK, loc="left", fontsize=11)
    axes.legend(frameon=False, labelcolor=INK, loc="upper right")
    return figure


def draw(points: list[Point], device: str, path: Path) -> None:
    save(figure_of(points, device), path)


def save(figure: Figure, path: Path) -> None:
    # Text stays text, and equal results give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sfi"}):
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(path, transparent=True, metadata=metadata)
