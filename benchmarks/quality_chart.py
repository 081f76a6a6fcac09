"""Prints the answers that each policy keeps as a Markdown table, from the file that `sfi eval --json` wrote.

With the file of `sfi bench --json` for the same policies and length, it also draws those answers against speed.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from benchmarks.cases import length_name
from benchmarks.chart import ACCENT, INK, SECOND, THIRD, save
from loadtest.console import Json

DENSE, NOISE_FLOOR, ALL_TASKS = "dense", "noise floor", "all"
COLOURS = [ACCENT, SECOND, THIRD, "#a371f7", "#db61a2"]
MARKERS = "osD^vP"


class Point(NamedTuple):
    policy: str
    speedup: float  # over dense
    kept: float
    interval: tuple[float, float]


def rows_by_task(quality: Json) -> dict[str, dict[str, Json]]:
    """Each policy's row in the tasks that have answers. The last task covers all cases."""
    tasks: dict[str, dict[str, Json]] = {}
    for row in quality["results"]:
        if row["right"]:
            tasks.setdefault(row["task"], {})[row["policy"]] = row
    if not tasks or not [*tasks.values()][-1][DENSE]["kept"]:
        raise ValueError("dense has no answer right, so there is none to keep")
    return tasks


def with_interval(estimate: Json | None, scale: int, digits: int) -> str:
    if not estimate:
        return ""
    value, *bounds = (f"{scale * number:.{digits}f}" for number in [estimate["value"], *(estimate["interval"] or [])])
    return f"{value} [{', '.join(bounds)}]" if bounds else value


def table_of(quality: Json) -> str:
    tasks = rows_by_task(quality)
    total = [*tasks.values()][-1]
    policies = list(quality["policies"])
    columns = [NOISE_FLOOR, *policies]
    lines = [["Task", "Dense right", "Kept: noise floor", *(f"`{name}`" for name in policies)]]
    for task, rows in tasks.items():
        right = rows[DENSE]["right"]
        kept = [str(rows[name]["kept"]["count"]) if right["count"] else "" for name in columns]
        lines.append(["All" if task == ALL_TASKS else f"`{task}`", f"{right['count']} of {right['of']}", *kept])
    lines.append(["Kept, %", "", *(with_interval(total[name]["kept"], 100, 0) for name in columns)])
    ratios = [with_interval(total[name]["loss_ratio"], 1, 2) for name in columns]
    if any(ratios):
        lines.append([f"Times `{policies[0]}`'s loss", "", *ratios])
    reads = [total[name]["fast_step_tokens"] for name in policies]
    lines.append(["Fast reads", "", "", *(f"{tokens:,.0f}" if tokens else "" for tokens in reads)])
    header, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])


def timed_batch(quality: Json, speed: Json) -> dict[str, Json]:
    """Each policy's result in the largest batch that dense ran at the length of the evaluation."""
    if quality["settings"]["budget"]:
        raise ValueError("--budget resized the policies of sfi eval, so they are not those that sfi bench timed")
    length = quality["settings"]["length"]
    timed = [entry for entry in speed.get("results", []) if entry["context"] == length and "tokens_per_s" in entry]
    batches = [entry["rows"] for entry in timed if entry["policy"] == DENSE]
    if not batches:
        raise ValueError(f"sfi bench did not time dense at a context of {length}")
    return {entry["policy"]: entry for entry in timed if entry["rows"] == max(batches)}


def points_of(quality: Json, batch: dict[str, Json]) -> list[Point]:
    """The policies that are in both."""
    total = [*rows_by_task(quality).values()][-1]
    points = []
    for name in quality["policies"]:
        if name in batch:
            kept = total[name]["kept"]
            low, high = kept["interval"] or [kept["value"]] * 2
            speedup = batch[name]["tokens_per_s"] / batch[DENSE]["tokens_per_s"]
            points.append(Point(name, speedup, kept["value"], (low, high)))
    if not points:
        raise ValueError(f"sfi bench timed none of {', '.join(quality['policies'])}")
    return points


def series_of(quality: Json, points: list[Point]) -> list[list[Point]]:
    """Policies that differ only in `selected` form one line, from the smallest up."""
    series: dict[str, list[Point]] = {}
    for point in points:
        series.setdefault(json.dumps(quality["policies"][point.policy] | {"selected": 0}), []).append(point)
    return [sorted(line, key=lambda point: quality["policies"][point.policy]["selected"]) for line in series.values()]


def figure_of(quality: Json, speed: Json) -> Figure:
    batch = timed_batch(quality, speed)
    figure = Figure(figsize=(7.2, 4.2), layout="constrained")
    axes = figure.subplots()
    floor = [*rows_by_task(quality).values()][-1][NOISE_FLOOR]["kept"]["value"]
    axes.plot([1], [1], "*", color=INK, markersize=10, label=DENSE)
    axes.axhline(floor, color=INK, linestyle=":", linewidth=1, label=NOISE_FLOOR)
    points = points_of(quality, batch)
    for index, line in enumerate(series_of(quality, points)):
        colour = COLOURS[index % len(COLOURS)]
        names, speedups, kept, intervals = zip(*line, strict=True)
        axes.vlines(speedups, *zip(*intervals, strict=True), color=colour, alpha=0.3, linewidth=1)
        # Names beside the points would cover each other, so a point shows only its `selected`.
        label = "\n".join(names)
        axes.plot(speedups, kept, color=colour, marker=MARKERS[index % len(MARKERS)], label=label)
        for point in line if len(line) > 1 else []:
            size = f"{quality['policies'][point.policy]['selected']:,}"
            place = (point.speedup, point.kept)
            axes.annotate(
                size,
                place,
                xytext=(4, 4 if index % 2 == 0 else -11),
                textcoords="offset points",
                color=colour,
                fontsize=8,
            )

    model = Path(quality["model"]).name
    size = f"{batch[DENSE]['rows']} × {length_name(batch[DENSE]['context'])}"
    axes.set_title(f"Dense's answers that are kept, by tokens selected: {model}", color=INK, loc="left", fontsize=11)
    axes.set_xlabel(f"Decode speed over dense: {Path(speed['model']).name}, {size}, {speed['device_name']}", color=INK)
    axes.margins(x=0.08)
    axes.set_ylim(min(point.interval[0] for point in points) - 0.03, 1.03)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(colors=INK, length=0, pad=6)
    axes.spines[:].set_visible(False)
    axes.grid(color=INK, alpha=0.25, linewidth=0.6)
    figure.legend(frameon=False, labelcolor=INK, loc="outside right center", fontsize=9, labelspacing=0.9)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality_chart", description=__doc__)
    parser.add_argument("quality", type=Path, help="from sfi eval --json")
    parser.add_argument("--speed", type=Path, help="from sfi bench --json")
    parser.add_argument("--out", type=Path, help="the picture to write")
    options = parser.parse_args()
    if bool(options.speed) != bool(options.out):
        parser.error("--speed and --out go together")
    try:
        quality = json.loads(options.quality.read_text())
        print(table_of(quality))
        if options.speed:
            save(figure_of(quality, json.loads(options.speed.read_text())), options.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except KeyError as error:
        parser.error(f"{error} is missing: give the file of sfi eval first, and that of sfi bench as --speed")


if __name__ == "__main__":
    main()
