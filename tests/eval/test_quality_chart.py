"""The table and the plot of benchmarks/quality_chart.py, from made-up results."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import quality_chart

POLICIES = {
    "wide": {"selected": 4096, "max_gap": 64},
    "fast": {"selected": 1536, "max_gap": 64},
    "keen": {"selected": 1536, "max_gap": 8},
}


def share(count, of):
    return {"value": count / of, "interval": [count / of / 2, 1], "count": count, "of": of} if of else None


def rows(task, asked, *kept):
    return [
        {
            "task": task,
            "policy": policy,
            "right": share(count, asked),
            "kept": share(count, kept[0]),
            "loss_ratio": {"value": 3, "interval": [2, 4]} if policy == "fast" else None,
            "fast_step_tokens": 2300 if policy in POLICIES else None,
        }
        for policy, count in zip(["dense", "noise floor", *POLICIES], kept, strict=True)
    ]


@pytest.fixture
def quality():
    results = rows("code", 12, 10, 10, 8, 4, 6) + rows("hard", 8, *[0] * 5) + rows("continue", 0, *[0] * 5)
    results += rows("all", 20, 10, 10, 8, 4, 6)
    return {"model": "a/b", "settings": {"length": 1024, "budget": None}, "policies": POLICIES, "results": results}


@pytest.fixture
def speed():
    timed = [(1, 1024, "dense", 50), (4, 1024, "dense", 100), (8, 2048, "dense", 70), (1, 1024, "keen", 60)]
    timed += [(4, 1024, "fast", 400), (4, 1024, "wide", 300), (8, 2048, "fast", 900)]
    results = [dict(zip(["rows", "context", "policy", "tokens_per_s"], entry, strict=True)) for entry in timed]
    results.append({"rows": 9, "context": 1024, "policy": "dense", "skipped": "no room"})
    return {"model": "b", "device_name": "a card", "results": results}


@pytest.fixture
def chart(pytestconfig, tmp_path):
    def run(quality, speed):
        for name, results in {"quality": quality, "speed": speed}.items():
            (tmp_path / name).write_text(json.dumps(results))
        command = [sys.executable, "-m", "benchmarks.quality_chart", tmp_path / "quality"]
        command += ["--speed", tmp_path / "speed", "--out", tmp_path / "plot.svg"]
        return subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)

    return run


def test_the_table_has_a_row_for_each_task_with_answers(quality):
    assert quality_chart.table_of(quality).splitlines() == [
        "| Task | Dense right | Kept: noise floor | `wide` | `fast` | `keen` |",
        "|---|---|---|---|---|---|",
        "| `code` | 10 of 12 | 10 | 8 | 4 | 6 |",
        "| `hard` | 0 of 8 |  |  |  |  |",
        "| All | 10 of 20 | 10 | 8 | 4 | 6 |",
        "| Kept, % |  | 100 [50, 100] | 80 [40, 100] | 40 [20, 100] | 60 [30, 100] |",
        "| Times `wide`'s loss |  |  |  | 3.00 [2.00, 4.00] |  |",
        "| Fast reads |  |  | 2,300 | 2,300 | 2,300 |",
    ]


def test_speed_is_of_the_largest_batch_at_the_same_length(quality, speed):
    points = quality_chart.points_of(quality, quality_chart.timed_batch(quality, speed))
    assert points == [("wide", 3, 0.8, (0.4, 1)), ("fast", 4, 0.4, (0.2, 1))]


def test_a_line_joins_the_budgets_of_one_gap(quality):
    points = [quality_chart.Point(name, 1, 1, (1, 1)) for name in POLICIES]
    lines = quality_chart.series_of(quality, points)
    assert [[point.policy for point in line] for line in lines] == [["fast", "wide"], ["keen"]]


def test_the_picture_names_what_it_shows(chart, quality, speed, tmp_path):
    assert chart(quality, speed).stdout.startswith("| Task |")
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()}
    assert {"fast", "wide", "4,096", "Decode speed over dense: b, 4 × 1K, a card"} <= texts


def test_files_in_the_wrong_order_are_refused(chart, quality, speed):
    assert "give the file of sfi eval first" in chart(speed, quality).stderr


@pytest.mark.parametrize(("settings", "cause"), [({"budget": 500}, "--budget"), ({"length": 512}, "context of 512")])
def test_results_that_do_not_belong_together_are_refused(quality, speed, settings, cause):
    quality["settings"] |= settings
    with pytest.raises(ValueError, match=cause):
        quality_chart.figure_of(quality, speed)
